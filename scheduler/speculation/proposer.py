"""The interface between the step loop and the sources of guesses."""

from collections.abc import Awaitable, Iterable
from typing import Protocol

from ...core.requests import PastAnswer
from ..plan import Plan, Proposals, Reservation, ScheduledSequence
from ..sequence import Sequence


class Proposer(Protocol):
    """Each step calls `reserve`, `propose` and `observe`. A proposer reads the plan, and changes nothing in it."""

    def reserve(self, plan: Plan) -> dict[ScheduledSequence, Reservation]:
        """Returns the room that it wants for the plan's decoding sequences. The scheduler may grant less."""

    async def propose(self, plan: Plan) -> Proposals:
        """Returns the proposals, within the room granted. By now the plan also holds its prefill chunks."""

    def observe(self, plan: Plan, committed: Iterable[ScheduledSequence]) -> None:
        """Learns from the tokens that the step has added to these sequences."""

    def wants_draft_prefill(self, sequence: Sequence, batch_size: int) -> bool:
        """True if the draft should read the prompt of a sequence that is about to join a batch of that size."""

    def wants_microbatches(self, running: Iterable[Sequence]) -> bool:
        """True if the batch should be split, so that one half is drafted while the other is verified."""

    def overlap(self, plan: Plan, proposals: Proposals) -> Awaitable[Proposals] | None:
        """Returns any work for the draft to do while the target verifies. Its result differs only in `draft_read`."""

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        """Makes any memory across requests hold these answers alone."""


class NoProposer:
    """The method "none", which is plain decoding."""

    def reserve(self, plan: Plan) -> dict[ScheduledSequence, Reservation]:
        return {}

    async def propose(self, plan: Plan) -> Proposals:
        return {}

    def observe(self, plan: Plan, committed: Iterable[ScheduledSequence]) -> None:
        pass

    def wants_draft_prefill(self, sequence: Sequence, batch_size: int) -> bool:
        return False

    def wants_microbatches(self, running: Iterable[Sequence]) -> bool:
        return False

    def overlap(self, plan: Plan, proposals: Proposals) -> None:
        return None

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        pass
