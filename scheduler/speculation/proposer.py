"""The interface between the step loop and the sources of guesses."""

from collections.abc import Awaitable, Iterable
from typing import NamedTuple, Protocol

from ...core.config import SchedulerConfig
from ...core.requests import PastAnswer
from ..plan import Plan, Proposals, Reservation, ScheduledSequence
from ..sequence import Sequence


class DraftGains(NamedTuple):
    """What the drafts should save in a decoding step of some sequences. All amounts are in seconds."""

    # Each sequence that has an own draft has two savings here: the shared draft's for it, and then its own draft's.
    # A draft that does not pay has a negative one, and a missing shared draft has minus infinity.
    by_sequence: dict[Sequence, tuple[float, float]]
    step_s: float  # The step takes this long without speculation.
    pass_s: float  # This and the next are what a draft's pass costs, and a token that it reads.
    row_s: float
    speedup: float
    is_measured: bool  # False while the draft actor has no draft, so that the draft's costs are only first guesses


class Proposer(Protocol):
    """Each step calls `reserve`, `propose` and `observe`. A proposer reads the plan, and changes nothing in it."""

    def reserve(self, plan: Plan) -> dict[ScheduledSequence, Reservation]:
        """Returns the room that it wants for the plan's decoding sequences. The scheduler may grant less."""

    async def propose(self, plan: Plan) -> Proposals:
        """Returns the proposals, within the room granted. By now the plan also holds its prefill chunks."""

    def observe(self, plan: Plan, committed: Iterable[ScheduledSequence]) -> None:
        """Learns from the tokens that the step has added to these sequences."""

    def savings(self, running: list[Sequence]) -> float:
        """Returns the seconds that speculation should save in a step of these sequences. It takes little time."""

    def wants_draft_prefill(self, sequence: Sequence, batch_size: int) -> bool:
        """True if the draft should read the prompt of a sequence that is about to join a batch of that size."""

    def wants_microbatches(self, running: Iterable[Sequence]) -> bool:
        """True if the batch should be split, so that one half is drafted while the other is verified."""

    def overlap(self, plan: Plan, proposals: Proposals) -> Awaitable[Proposals] | None:
        """Returns any work for the draft to do while the target verifies. Its result differs only in `draft_read`."""

    def draft_gains(self, sequences: list[Sequence], size: int) -> DraftGains:
        """Returns what the drafts should save, were these sequences to decode together in a batch of that size."""

    def set_draft_pool(self, config: SchedulerConfig) -> None:
        """Takes in the traits of the first own draft, in an engine without a shared draft."""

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

    def savings(self, running: list[Sequence]) -> float:
        return 0.0

    def wants_draft_prefill(self, sequence: Sequence, batch_size: int) -> bool:
        return False

    def wants_microbatches(self, running: Iterable[Sequence]) -> bool:
        return False

    def overlap(self, plan: Plan, proposals: Proposals) -> None:
        return None

    def draft_gains(self, sequences: list[Sequence], size: int) -> DraftGains:
        return DraftGains({}, 0.0, 0.0, 0.0, 1.0, is_measured=False)

    def set_draft_pool(self, config: SchedulerConfig) -> None:
        pass

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        pass
