"""What crosses between the scheduler and the workers. Each message is whole: workers keep no request state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import inf, prod
from typing import Any


@dataclass(frozen=True, slots=True)
class Sampling:
    """The part of a request's settings that decides its next token, with words already turned into ids."""

    temperature: float = 0.0
    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    held_token_ids: tuple[int, ...] = ()  # cannot be among the first min_tokens
    logprobs: int | None = None

    @property
    def reads_prompt(self) -> bool:
        return self.repetition_penalty != 1.0

    @property
    def reads_output(self) -> bool:
        return bool(self.reads_prompt or self.presence_penalty or self.frequency_penalty or self.bad_words)


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """All that is needed, besides the logits, to choose the token at one output position."""

    sampling: Sampling
    sample_index: int
    output_position: int
    prompt_ids: tuple[int, ...] = ()  # empty unless sampling.reads_prompt
    output_ids: tuple[int, ...] = ()  # empty unless sampling.reads_output

    def after(self, token_id: int) -> "SamplingMetadata":
        output_ids = (*self.output_ids, token_id) if self.sampling.reads_output else ()
        return SamplingMetadata(self.sampling, self.sample_index, self.output_position + 1, self.prompt_ids, output_ids)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be run through a model."""

    token_ids: tuple[int, ...]
    start: int  # the first token's position; all before it are in the KV blocks
    block_table: tuple[int, ...]
    sequence_id: int = 0  # lets a channel leave out what it sent for this sequence before


@dataclass(frozen=True, slots=True)
class StepTag:
    epoch: int  # which set of workers the plan was made for
    step_id: int


@dataclass(frozen=True, slots=True)
class StateRows:
    """Some of the hidden states that the target shared in one step."""

    states: object  # a reference, which only the draft opens
    rows: range


@dataclass(frozen=True, slots=True)
class Stakes:
    """What it is worth, in seconds, to guess one more token for a sequence."""

    worth: float  # if the tokens before it are accepted
    prices: tuple[float, ...]  # of the second token, the third and so on, beside the pass that all sequences share
    trust: float  # by which the draft's belief in each token is off
    usual_chance: float  # the draft's mean belief
    num_given: int = 0  # leading guesses that count as right, since nothing is staked on them

    def gain(self, chances: Sequence[float]) -> float:
        """Given the draft's belief in each of its tokens so far."""
        if not (chances := chances[self.num_given :]):
            return inf
        return prod(min(1, chance * self.trust) for chance in chances) * self.worth - self.prices[len(chances) - 1]


@dataclass(frozen=True, slots=True)
class DraftItem:
    chunk: Chunk
    max_tokens: int = 0
    states: tuple[StateRows, ...] = ()  # for a speculator: one row for each of the chunk's tokens
    metadata: SamplingMetadata | None = None  # None when the draft only catches up
    stakes: Stakes | None = None  # without them, it guesses all the tokens
    stop_at: frozenset[int] = frozenset()  # these end the answer, so nothing follows them
    vocab_size: int = 0  # the request's, unless that is the target's

    def is_known(self, token_id: int) -> bool:
        """Whether a draft's choice is a token of the request's vocabulary, which may be smaller than the target's."""
        return 0 <= token_id < (self.vocab_size or inf)

    def gain(self, token_ids: Sequence[int], chances: Sequence[float]) -> float:
        """Of guessing one more token after these."""
        if len(token_ids) == self.max_tokens or token_ids[-1] in self.stop_at:
            return 0.0
        return self.stakes.gain(chances) if self.stakes else inf

    def expected_gain(self, num_tokens: int) -> float:
        """The same after that many tokens, before any of them is known."""
        if num_tokens >= self.max_tokens:
            return 0.0
        return max(0.0, self.stakes.gain([self.stakes.usual_chance] * num_tokens)) if self.stakes else inf


@dataclass(frozen=True, slots=True)
class DraftBatch:
    tag: StepTag
    items: tuple[DraftItem, ...]
    pass_price: float = 0.0  # another pass runs only if the items' gains add up to more

    def expected_passes(self) -> int:
        """For a draft that must decide before the first."""
        return next(n for n in count(1) if sum(item.expected_gain(n) for item in self.items) <= self.pass_price)

    def _with_parts(self, swap: Callable[[Any], StateRows]) -> "DraftBatch":
        items = (replace(item, states=tuple(map(swap, item.states))) if item.states else item for item in self.items)
        return replace(self, items=tuple(items))

    def with_states(self, swap: Callable[[Any], object]) -> "DraftBatch":
        return self._with_parts(lambda part: StateRows(swap(part.states), part.rows))

    def with_own_states(self) -> "DraftBatch":
        """For states that are arrays: each part keeps its own rows, and not all of its step's."""
        return self._with_parts(lambda p: StateRows(p.states[p.rows.start : p.rows.stop], range(len(p.rows))))


@dataclass(frozen=True, slots=True)
class DraftOutput:
    token_ids: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()  # the draft's own belief in each


@dataclass(frozen=True, slots=True)
class DraftReply:
    tag: StepTag
    drafts: tuple[DraftOutput, ...]
    busy_s: float = 0.0  # how long the worker computed
    has_captured: bool = False  # a graph, which happens once, so this call's time says nothing of the next


@dataclass(frozen=True, slots=True)
class PromptScoring:
    """Asks for the log-probabilities of known tokens."""

    offset: int  # the chunk's row that predicts the first of them
    token_ids: tuple[int, ...]
    num_top: int


@dataclass(frozen=True, slots=True)
class VerifyItem:
    chunk: Chunk  # ends with the proposal
    num_proposed: int = 0
    metadata: SamplingMetadata | None = None  # None for a prefill chunk that is not the last
    adapter_slot: int | None = None
    scoring: PromptScoring | None = None
    shares_states: bool = False  # with the speculator
    returns_states: bool = False  # to the caller
    masks: tuple[bytes, ...] = ()  # under a grammar: one for each proposed token, and one for the bonus token


@dataclass(frozen=True, slots=True)
class VerifyBatch:
    tag: StepTag
    items: tuple[VerifyItem, ...]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The target's raw log-probabilities at one position."""

    logprob: float  # of the token that stands there
    rank: int  # from 1
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Verdict:
    token_ids: tuple[int, ...] = ()  # the accepted tokens, then the recovered or bonus one
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    states: tuple[bytes, ...] = ()  # if asked for: the float32 input of the head that chose each token
    error: str | None = None  # why no token could be chosen after token_ids
    shared_rows: range | None = None  # of the reply's states


@dataclass(frozen=True, slots=True)
class VerifyReply:
    tag: StepTag
    verdicts: tuple[Verdict, ...]
    busy_s: float = 0.0
    states: object = None  # [rows, width] float32 as rank 0 sends it, but unopened in the scheduler
    has_captured: bool = False
