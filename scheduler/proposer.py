"""What the scheduler asks of a source of guesses. This base class guesses nothing, which is the method "none"."""

from .sequence import Entry, Plan


class Proposer:
    def reserve(self, entry: Entry, limit: int) -> int:
        """While a step is planned: for how many proposed tokens, up to `limit`, the target should keep room."""
        return 0

    async def propose(self, plan: Plan) -> None:
        """Sets each live entry's proposal, within the room reserved for it."""

    def observe(self, entry: Entry, num_accepted: int) -> None:
        """Called once the entry's verdict has been committed to its sequence."""
