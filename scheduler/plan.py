"""The plan of one step, which only the scheduler writes, and the values that a proposer returns for it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.messages import Sibling, StepTag, VerifyItem
from .sequence import Sequence


class Reservation(NamedTuple):
    """The room that a proposer asks the scheduler to keep for one sequence, past its committed tokens."""

    num_tokens: int = 0  # The target may have to verify this many proposed tokens.
    num_draft_tokens: int = 0  # The draft may read or guess this many positions.


class Proposal(NamedTuple):
    """A proposer's result for one sequence."""

    token_ids: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()  # The counters credit each token, and then each sibling, to its source.
    draft_read: tuple[int, ...] | None = None  # If the draft ran, it read these tokens from its cursor on.
    siblings: tuple[Sibling, ...] = ()

    def sources_along(self, accepted: tuple[int, ...]) -> tuple[str, ...]:
        """Returns a source for each position. An accepted sibling takes the place of the token beside it."""
        sources = list(self.sources[: len(self.token_ids)])
        if accepted and (last := Sibling(len(accepted) - 1, accepted[-1])) in self.siblings:
            sources[last.index] = self.sources[len(self.token_ids) + self.siblings.index(last)]
        return tuple(sources)


NO_PROPOSAL = Proposal()


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """One sequence's part in a step. The target computes its committed tokens from `start` to `end`.

    In a step that is planned ahead, that may be the one token that the step before it is about to commit.
    """

    sequence: Sequence
    step_id: int
    start: int
    end: int
    max_proposal: int = 0  # The step's token budget and the target's blocks have room for this many proposed tokens.
    max_draft_tokens: int = 0  # The draft's blocks have room for this many guesses.
    shares_states: bool = False  # True if the draft needs the target's hidden states from this step.

    @property
    def is_live(self) -> bool:
        """False once the sequence has been cancelled or preempted, which voids its proposal and its verdict."""
        return self.sequence.in_flight == self.step_id or self.sequence.earlier_in_flight == self.step_id

    def verify_item(self, proposed: tuple[int, ...] = (), siblings: tuple[Sibling, ...] = ()) -> VerifyItem:
        sequence = self.sequence
        adapter_start = sequence.target.scope.adapter_start
        if self.start == len(sequence.token_ids):  # The step before this one is still choosing the token to read.
            return VerifyItem(
                chunk=sequence.target.chunk((0,), self.start, sequence.sequence_id),
                metadata=sequence.sampling_metadata(num_awaited=1),
                adapter_slot=sequence.adapter_slot,
                returns_states=sequence.request.returns_states,
                follows=True,
                num_unadapted=int(adapter_start > self.start),
            )
        samples = self.end == len(sequence.token_ids)  # A prefill chunk yields a token only if it is the last.
        token_ids = (*sequence.token_ids[self.start : self.end], *proposed)
        return VerifyItem(
            chunk=sequence.target.chunk(token_ids, self.start, sequence.sequence_id),
            num_proposed=len(proposed),
            metadata=sequence.sampling_metadata() if samples else None,
            adapter_slot=sequence.adapter_slot,
            scoring=sequence.scoring(self.end),
            shares_states=self.shares_states,
            returns_states=sequence.request.returns_states,
            masks=sequence.grammar.masks(proposed) if samples and sequence.grammar else (),
            num_unadapted=min(adapter_start - self.start, len(token_ids)) if adapter_start > self.start else 0,
            siblings=siblings,
        )


@dataclass(eq=False, slots=True)
class Plan:
    """The sequences that run in one step. It is in flight from when it is made until it is committed."""

    tag: StepTag
    is_microbatch: bool  # True if it holds half of the batch, while another plan may hold the other half.
    has_draft: bool  # False if the engine has no draft or has lost it, or if the plan is ahead.
    is_ahead: bool = False  # True if it has no proposals, and may go on from where a plan in flight ends.
    batch_size: int = 1  # A step like this one holds this many sequences, once all that are running decode.
    only_decodes: bool = True  # False if the step reads a prompt, or recomputes a sequence.
    scheduled: list[ScheduledSequence] = field(default_factory=list)

    def live(self) -> list[ScheduledSequence]:
        return [scheduled for scheduled in self.scheduled if scheduled.is_live]


Proposals = dict[ScheduledSequence, Proposal]
