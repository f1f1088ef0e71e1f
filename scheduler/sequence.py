"""The state of one sample of one request."""

import time
from dataclasses import dataclass, field

from ..core.messages import Chunk, PromptScoring, SamplingMetadata, StateRows, Verdict
from ..core.requests import DraftRef, Request, Update
from ..core.stats import SpeculationStats
from .grammar_matcher import GrammarMatcher
from .kv import BlockTable
from .stops import StopChecker


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """A request with n samples has n sequences. Each has its committed tokens, and a block table in each KV pool."""

    sequence_id: int
    request: Request
    sample_index: int
    order: tuple[int, int, int]  # By (priority, arrival, sample), the lowest runs first and is preempted last.
    token_ids: list[int]  # These are committed tokens only: a proposal never enters this list.
    stop_checker: StopChecker
    target: BlockTable
    draft: BlockTable | None  # This is None unless the sequence has a draft with a KV cache.
    grammar: GrammarMatcher | None = None
    own_draft: DraftRef | None = None  # This starts as the request's, and changes if the fine-tune gets a new one.
    draft_id: str | None = None  # The sequence uses this draft now, and `draft` is its table. None stands for no draft.
    is_draft_loaded: bool = False  # True if that draft is on the draft actor
    prefers_own_draft: bool = True  # False while the policy expects more of the shared draft
    awaits_own_draft: bool = False  # True while its own draft is being loaded, so that no other need read the prompt
    draft_error: str | None = None  # The next update tells the caller that its own draft is given up, for this cause.

    adapter_slot: int | None = None
    in_flight: int | None = None  # This is the id of the newest uncommitted step that holds the sequence, if any.
    earlier_in_flight: int | None = None  # If that step was planned ahead, this one is still to be committed first.
    planned_end: int = 0  # The steps in flight compute the sequence's committed tokens, or its next one, up to here.
    num_cached_tokens: int | None = None  # This is the prefix cache's hit at first admission, and None before that.
    admitted_at: float = 0.0
    num_scored: int = 0  # This many of the prompt's log-probabilities have been sent.
    passed_over_at: int | None = None  # At this step, the sequence first found every adapter slot taken.
    states: list[StateRows] = field(default_factory=list)  # The draft has yet to read these states of the target.
    speculation: SpeculationStats = field(default_factory=SpeculationStats)

    @property
    def num_output(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_tokens_left(self) -> int:
        return self.request.stopping.max_tokens - self.num_output

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.target.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_uncomputed == 1 and self.num_output > 0

    @property
    def next_position(self) -> int:
        """Where the next step starts, if the one in flight has no proposal. Its token may not be known yet."""
        return self.target.num_computed if self.in_flight is None else self.planned_end

    @property
    def awaits_token(self) -> bool:
        """True if a step in flight chooses the sequence's next token."""
        return self.in_flight is not None and self.planned_end >= len(self.token_ids)

    @property
    def max_proposal(self) -> int:
        return self.max_proposal_after(0)

    def max_proposal_after(self, num_tokens: int) -> int:
        """Returns the longest proposal that the request allows, once it has that many more tokens.

        One token of max_tokens is left for the target's own.
        """
        left = self.num_tokens_left - num_tokens - 1
        return left if self.request.max_proposal is None else min(left, self.request.max_proposal)

    @property
    def max_cached(self) -> int:
        """The most tokens that may come from the prefix cache. Prompt log-probabilities need every row computed."""
        return 0 if self.wants_scoring else len(self.token_ids) - 1

    @property
    def num_draft_computed(self) -> int:
        return self.draft.num_computed if self.draft else 0

    @property
    def wants_scoring(self) -> bool:
        """True while some of the prompt's log-probabilities are owed. The first sample computes them for all."""
        request = self.request
        asked = request.prompt_logprobs is not None and self.sample_index == 0
        return asked and self.num_scored < len(request.prompt_ids) - 1

    def sampling_metadata(self, num_awaited: int = 0) -> SamplingMetadata:
        """Returns the metadata of the next output position, after that many tokens that are yet to be committed."""
        sampling = self.request.sampling
        prompt_ids = self.request.prompt_ids
        output_ids = tuple(self.token_ids[len(prompt_ids) :]) if sampling.reads_output else ()
        position = len(self.token_ids) - len(prompt_ids) + num_awaited
        return SamplingMetadata(
            sampling, self.sample_index, position, prompt_ids if sampling.reads_prompt else (), output_ids
        )

    def chunk(self, table: BlockTable, end: int, guesses: tuple[int, ...] = ()) -> Chunk:
        """Returns the committed tokens from the table's cursor up to `end`, followed by the guesses."""
        token_ids = (*self.token_ids[table.num_computed : end], *guesses)
        return table.chunk(token_ids, table.num_computed, self.sequence_id)

    def scoring(self, end: int) -> PromptScoring | None:
        """Returns the prompt tokens that the rows before `end` predict, less those scored before a preemption."""
        if not self.wants_scoring or end <= self.num_scored:
            return None
        assert self.request.prompt_logprobs is not None
        token_ids = self.request.prompt_ids[self.num_scored + 1 : end + 1]
        return PromptScoring(self.num_scored - self.target.num_computed, token_ids, self.request.prompt_logprobs)

    def extend(self, verdict: Verdict) -> int:
        """Appends the verdict's tokens up to the first stop, and returns how many that was."""
        self.num_scored += len(verdict.prompt_logprobs)
        before = len(self.token_ids)
        for token_id in verdict.token_ids:
            self.token_ids.append(token_id)
            self.stop_checker.add(token_id, self.grammar is not None and self.grammar.add(token_id))
            if self.stop_checker.finish:
                break
        return len(self.token_ids) - before

    def update(self, verdict: Verdict, num_emitted: int) -> Update:
        """Returns the message that gives the caller the first `num_emitted` tokens of the verdict."""
        finish = self.stop_checker.finish
        draft_error = self.draft_error
        self.draft_error = None
        return Update(
            self.request.request_id,
            self.sample_index,
            token_ids=verdict.token_ids[:num_emitted],
            text=self.stop_checker.take_text(),
            logprobs=verdict.logprobs[:num_emitted],
            prompt_logprobs=verdict.prompt_logprobs,
            states=verdict.states[:num_emitted],
            num_cached_tokens=self.num_cached_tokens or 0,
            running_s=time.monotonic() - self.admitted_at,
            finish=finish,
            speculation=self.speculation if finish else None,
            draft_error=draft_error,
        )
