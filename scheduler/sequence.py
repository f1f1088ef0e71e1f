"""One sample of one request, and its part in a step."""

import time
from dataclasses import dataclass, field

from ..core.messages import Chunk, DraftItem, PromptScoring, SamplingMetadata, StateRows, StepTag, Verdict, VerifyItem
from ..core.requests import Request, Update
from ..core.stats import SpeculationStats
from .grammar_matcher import GrammarMatcher
from .kv import BlockTable
from .speculation.chain import Link
from .speculation.opinion import Lookup
from .speculation.prices import Offer, Prices
from .stops import StopChecker


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    sequence_id: int
    request: Request
    sample_index: int
    order: tuple[int, int, int]  # priority, arrival, sample: the lowest runs first and is preempted last
    token_ids: list[int]  # committed tokens only: a proposal never enters this list
    ending: StopChecker
    target: BlockTable
    draft: BlockTable | None
    guide: GrammarMatcher | None = None

    adapter_slot: int | None = None
    flight: "ScheduledSequence | None" = None  # its part in a plan that has not been committed
    num_cached_tokens: int | None = None  # the prefix hit when it was first admitted
    admitted_at: float = 0.0
    num_scored: int = 0  # prompt log-probabilities already sent
    passed_over_at: int | None = None  # the step at which it first found every adapter slot taken
    states: list[StateRows] = field(default_factory=list)  # the target's, which a speculator has yet to read
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    strikes: int = 0  # steps of its own that the target was lost in, since it last got past one
    struck_at: int = 0  # how many tokens the latest of them reached

    @property
    def num_output(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.target.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_uncomputed == 1 and self.num_output > 0

    @property
    def max_proposal(self) -> int:
        return self.max_proposal_after(0)

    def max_proposal_after(self, num_tokens: int) -> int:
        """The request's own limit, within what could then still be emitted beside the target's own token."""
        left, own = self.request.stopping.max_tokens - self.num_output - num_tokens - 1, self.request.max_proposal
        return left if own is None else min(left, own)

    @property
    def max_cached(self) -> int:
        """How many of its tokens may come from the prefix cache."""
        return 0 if self.wants_scoring else len(self.token_ids) - 1

    @property
    def num_drafted(self) -> int:
        return self.draft.num_computed if self.draft else 0

    @property
    def wants_scoring(self) -> bool:
        request = self.request
        asked = request.prompt_logprobs is not None and self.sample_index == 0
        return asked and self.num_scored < len(request.prompt_ids) - 1

    def sampling_metadata(self) -> SamplingMetadata:
        sampling, prompt_ids = self.request.sampling, self.request.prompt_ids
        output_ids = tuple(self.token_ids[len(prompt_ids) :]) if sampling.reads_output else ()
        return SamplingMetadata(
            sampling, self.sample_index, self.num_output, prompt_ids if sampling.reads_prompt else (), output_ids
        )

    def piece(self, table: BlockTable, token_ids: tuple[int, ...], start: int) -> Chunk:
        return Chunk(token_ids, start, tuple(table.blocks), self.sequence_id)

    def chunk(self, table: BlockTable, end: int, guesses: tuple[int, ...] = ()) -> Chunk:
        """From the table's cursor on."""
        return self.piece(table, (*self.token_ids[table.num_computed : end], *guesses), table.num_computed)

    def scoring(self, end: int) -> PromptScoring | None:
        """The prompt tokens that rows before `end` predict, less those scored before a preemption."""
        if not self.wants_scoring or end <= self.num_scored:
            return None
        assert self.request.prompt_logprobs is not None
        token_ids = self.request.prompt_ids[self.num_scored + 1 : end + 1]
        return PromptScoring(self.num_scored - self.target.num_computed, token_ids, self.request.prompt_logprobs)

    def extend(self, verdict: Verdict) -> int:
        """Takes the verdict's tokens up to the first stop, and returns how many that was."""
        self.num_scored += len(verdict.prompt_logprobs)
        before = len(self.token_ids)
        for token_id in verdict.token_ids:
            self.token_ids.append(token_id)
            self.ending.add(token_id, self.guide is not None and self.guide.add(token_id))
            if self.ending.finish:
                break
        return len(self.token_ids) - before

    def update(self, verdict: Verdict, num_emitted: int) -> Update:
        finish = self.ending.finish
        return Update(
            self.request.request_id,
            self.sample_index,
            token_ids=verdict.token_ids[:num_emitted],
            text=self.ending.take_text(),
            logprobs=verdict.logprobs[:num_emitted],
            prompt_logprobs=verdict.prompt_logprobs,
            states=verdict.states[:num_emitted],
            num_cached_tokens=self.num_cached_tokens or 0,
            running_s=time.monotonic() - self.admitted_at,
            finish=finish,
            speculation=self.speculation if finish else None,
        )


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """A sequence's part in one plan."""

    sequence: Sequence
    start: int
    end: int  # the committed tokens before this position will have been through the target
    may_propose: bool = False
    offer: Offer | None = None  # if the draft may run for it
    max_proposal: int = 0  # how many proposed tokens the target has room for
    chain: list[Link] = field(default_factory=list)  # the guesses; the proposal is their first few
    proposal: tuple[int, ...] = ()
    draft_read: tuple[int, ...] | None = None  # from the draft's cursor on, if it ran
    ahead: Lookup | None = None  # what the draft guessed past the proposal, during its verification
    shares_states: bool = False

    @property
    def is_live(self) -> bool:
        """False once the sequence has been cancelled or preempted, which voids its proposal and its verdict."""
        return self.sequence.flight is self

    @property
    def sources(self) -> tuple[str, ...]:
        """Of each proposed token."""
        return tuple(link.ruling.source for link in self.chain[: len(self.proposal)])

    def note_read(self, chunk: Chunk, guesses: tuple[int, ...]) -> None:
        """A second call in a step overwrites the first one's reading from its own start on."""
        kept = (self.draft_read or ())[: chunk.start - self.sequence.num_drafted]
        self.draft_read = kept + chunk.token_ids + guesses

    def verify_item(self) -> VerifyItem:
        sequence = self.sequence
        draws = self.end == len(sequence.token_ids)
        return VerifyItem(
            chunk=sequence.chunk(sequence.target, self.end, self.proposal),
            num_proposed=len(self.proposal),
            metadata=sequence.sampling_metadata() if draws else None,
            adapter_slot=sequence.adapter_slot,
            scoring=sequence.scoring(self.end),
            shares_states=self.shares_states,
            returns_states=sequence.request.returns_states,
            masks=sequence.guide.masks(self.proposal) if draws and sequence.guide else (),
        )


@dataclass(eq=False, slots=True)
class Plan:
    tag: StepTag
    is_half: bool = False  # of the batch, in flight beside a plan for the other half
    prices: Prices | None = None
    load: int = 1  # how many sequences such a step holds, once they all decode
    entries: list[ScheduledSequence] = field(default_factory=list)
    readings: dict[ScheduledSequence, DraftItem] = field(
        default_factory=dict
    )  # the draft's, put off until the target computes
    states: object = None  # a reference to those that the target shared

    def live_entries(self) -> list[ScheduledSequence]:
        return [entry for entry in self.entries if entry.is_live]
