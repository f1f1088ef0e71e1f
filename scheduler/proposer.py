"""What the scheduler asks of a source of guesses. This base class guesses nothing, which is the method "none"."""

from collections.abc import Iterable

from ..core.messages import StateRows
from ..core.requests import Answered
from .sequence import Entry, Plan, Sequence


class Proposer:
    def open(self, sequence: Sequence, load: int) -> bool:
        """Takes the blocks of a sequence that is being admitted, if they fit. `load` sequences will soon be running."""
        return sequence.target.open(sequence.max_cached)

    def prepare(self, plan: Plan, load: int) -> None:
        """Called for each step, once the plan holds its decoding sequences. `load` sequences are running."""

    def reserve(self, entry: Entry, limit: int) -> int:
        """While a step is planned: for how many proposed tokens, up to `limit`, the target should keep room."""
        return 0

    async def propose(self, plan: Plan) -> None:
        """Sets each live entry's proposal, within the room reserved for it."""

    def observe(self, entry: Entry, states: StateRows | None) -> None:
        """Called once the entry's verdict has been committed to its sequence."""

    def reset_memory(self, answers: Iterable[Answered]) -> None:
        """For benchmarks: any memory across requests then holds these answers alone."""
