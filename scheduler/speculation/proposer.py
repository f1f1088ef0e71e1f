"""What the scheduler asks of a source of guesses. This base class guesses nothing, which is the method "none"."""

from collections.abc import Awaitable, Iterable

from ...core.messages import StateRows
from ...core.requests import PastAnswer, Request
from ..kv import BlockPool, BlockTable
from ..sequence import Plan, ScheduledSequence, Sequence


class Proposer:
    def wants_halves(self, running: Iterable[Sequence]) -> bool:
        """Whether two plans should be in flight, so that one is drafted while the other is verified."""
        return False

    def draft_table(self, pool: BlockPool, request: Request, token_ids: list[int]) -> BlockTable | None:
        """For a new sequence, if there is a draft with a cache."""
        return None

    def open(self, sequence: Sequence, load: int) -> bool:
        """Takes the blocks of a sequence that is being admitted, if they fit. `load` sequences will soon be running."""
        return sequence.target.open(sequence.max_cached)

    def prepare(self, plan: Plan) -> None:
        """Called for each step, once the plan holds its decoding sequences."""

    def reserve(self, plan: Plan, entry: ScheduledSequence, limit: int) -> int:
        """While a step is planned: for how many proposed tokens, up to `limit`, the target should keep room."""
        return 0

    async def propose(self, plan: Plan) -> None:
        """Sets each live entry's proposal, within the room reserved for it."""

    def beside(self, plan: Plan) -> Awaitable[object] | None:
        """Any work to do while the target verifies. The plan lands when both are done."""
        return None

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        """Called once the entry's verdict has been committed to its sequence."""

    def set_drafting(self, has_draft: bool) -> None:
        """Called with no plan in flight, when the draft is lost and when another has taken its place."""

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        """For benchmarks: any memory across requests then holds these answers alone."""
