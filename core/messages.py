"""The messages between the scheduler and the workers.

Each is complete, but for the token of an item that `follows` the step before. So a new worker needs no request state.
"""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any, Self

import msgspec

from .cache_layout import CacheKind
from .draft_spec import DraftSpec

SHARED_DRAFT = ""  # This is the shared draft's id. A fine-tune's own draft has its digest as its id.


class Message(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The base class of everything that a channel carries. core/wire.py encodes it by its annotations.

    The garbage collector does not track a message, so it must not be part of a reference cycle.
    """

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed. `dataclasses.replace` does not work on a message."""
        return msgspec.structs.replace(self, **changes)


class ThinkingBudget(Message, frozen=True):
    """A limit on the tokens of a model's reasoning. When it is reached, the closing token is forced."""

    num_tokens: int
    opener_id: int | None  # This is None if the prompt has opened the reasoning.
    closer_id: int

    def is_spent(self, output_ids: tuple[int, ...]) -> bool:
        """True if the reasoning is open after this output, and has used up its tokens."""
        if self.opener_id is not None and self.opener_id not in output_ids:
            return False
        start = 0 if self.opener_id is None else output_ids.index(self.opener_id) + 1
        return len(output_ids) - start >= self.num_tokens and self.closer_id not in output_ids


class Sampling(Message, frozen=True):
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
    held_token_ids: tuple[int, ...] = ()  # None of these may be among the first min_tokens.
    logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()  # These tokens' log-probabilities take the place of the likeliest ones'.
    thinking_budget: ThinkingBudget | None = None
    returns_mask: bool = False  # True if the caller wants the ids that each token was sampled from.

    @property
    def reads_prompt(self) -> bool:
        return self.repetition_penalty != 1.0

    @property
    def reads_output(self) -> bool:
        has_penalty = self.reads_prompt or self.presence_penalty or self.frequency_penalty
        return bool(has_penalty or self.bad_words or self.thinking_budget)


class SamplingMetadata(Message, frozen=True):
    """All that is needed, besides the logits, to choose the token at one output position."""

    sampling: Sampling
    sample_index: int
    output_position: int
    prompt_ids: tuple[int, ...] = ()  # This is empty unless sampling.reads_prompt.
    output_ids: tuple[int, ...] = ()  # This is empty unless sampling.reads_output.

    def after(self, token_id: int) -> "SamplingMetadata":
        """Returns the metadata of the next position, given the token at this one."""
        output_ids = (*self.output_ids, token_id) if self.sampling.reads_output else ()
        return SamplingMetadata(self.sampling, self.sample_index, self.output_position + 1, self.prompt_ids, output_ids)


class StateSlots(Message, frozen=True):
    """Where a chunk's recurrent state is read and written. `StateColumn` in model/kernels/operands.py has the rules."""

    read_slot: int
    read_position: int
    write_slot: int
    write_position: int
    snapshot_slot: int = -1
    snapshot_position: int = -1

    def continued(self) -> "StateSlots":
        """Returns the slots for guesses that follow the chunk. They go into the log, and leave the state as it is."""
        return StateSlots(self.write_slot, self.write_position, self.write_slot, self.write_position)


class BlockCopy(Message, frozen=True):
    """A KV block to be copied, in every layer with this kind of cache."""

    kind: CacheKind
    source: int
    destination: int


class Chunk(Message, frozen=True):
    """Consecutive tokens of one sequence, to be run through a model.

    A dummy step may leave out `window_table` and `state`. Its sliding layers then use `block_table`, and its state is
    in the slot that has the number of its first block.
    """

    token_ids: tuple[int, ...]
    start: int  # This is the first token's position. All tokens before it are in the KV cache.
    block_table: tuple[int, ...]
    sequence_id: int = 0  # This id is never reused. A channel leaves out what it has already sent for it.
    window_table: tuple[int, ...] = ()  # The sliding layers use these blocks. Entries before the window are stale.
    state: StateSlots | None = None
    copies: tuple[BlockCopy, ...] = ()  # The worker makes these first. They give a sample the end of its prompt.

    def followed_by(self, token_id: int) -> "Chunk":
        """Returns the chunk in which the draft reads its own guess."""
        start = self.start + len(self.token_ids)
        state = self.state and self.state.continued()
        return Chunk((token_id,), start, self.block_table, self.sequence_id, self.window_table, state)


class StepTag(Message, frozen=True):
    """Names a step, so that the scheduler can drop a stale reply."""

    epoch: int  # The epoch goes up each time that the target is replaced.
    step_id: int


class StateRows(Message, frozen=True):
    """Some of the hidden states that the target shared in one step."""

    states: object  # This is a reference, which only the draft resolves.
    rows: range


class EarlyExit(Message, frozen=True):
    """A rule by which the draft stops guessing for a sequence once it is unsure of its own tokens."""

    # After i + 1 tokens, the draft goes on only if the product of its confidences is above thresholds[i].
    thresholds: tuple[float, ...]
    num_skipped: int = 0  # The rule ignores this many leading tokens.
    exponent: float = 1.0  # The product is first raised to this power, which is above 1 for an overconfident draft.

    def margin(self, confidences: Sequence[float]) -> float:
        """Returns how far the product of these confidences is above its threshold."""
        if not (confidences := confidences[self.num_skipped :]):
            return inf
        return prod(confidences) ** self.exponent - self.thresholds[len(confidences) - 1]


class DraftItem(Message, frozen=True):
    """One sequence's part in a call to the draft: the tokens to read, and how many to guess after them."""

    chunk: Chunk
    max_tokens: int = 0
    states: tuple[StateRows, ...] = ()  # A speculator gets one row of the target's states for each token of the chunk.
    metadata: SamplingMetadata | None = None  # This is None when the draft only catches up.
    early_exit: EarlyExit | None = None  # Without one, the draft guesses all max_tokens.
    stop_token_ids: frozenset[int] = frozenset()  # These end the answer, so the draft guesses nothing after them.
    vocab_size: int = 0  # This is the request's vocabulary size, or 0 if that is the target's.
    draft_id: str = SHARED_DRAFT
    # These are the last tokens of the text, up to the chunk's end. With them, a draft model may spare itself passes.
    recent_ids: tuple[int, ...] = ()
    wants_runners_up: bool = False

    def is_known(self, token_id: int) -> bool:
        """True if the draft's choice is in the request's vocabulary, which may be smaller than the target's."""
        return 0 <= token_id < (self.vocab_size or inf)

    def margin(self, token_ids: Sequence[int], confidences: Sequence[float]) -> float:
        """Returns the early exit's margin after these tokens. The draft goes on only if it is positive."""
        if len(token_ids) == self.max_tokens or token_ids[-1] in self.stop_token_ids:
            return 0.0
        return self.early_exit.margin(confidences) if self.early_exit else inf


class DraftBatch(Message, frozen=True):
    """One call to the draft actor. Its items may be for different drafts."""

    tag: StepTag
    items: tuple[DraftItem, ...]
    min_margin: float = 0.0  # Another pass runs only if the margins of the items that go on add up to more than this.
    # A draft that replays GPU graphs cannot look at its tokens between passes, so it cannot exit early. It guesses
    # this many tokens for each item instead, within the item's max_tokens. With 0, it guesses all max_tokens.
    planned_tokens: int = 0
    # The two limits above are the shared draft's. Each own draft that guesses has its id and its two limits here.
    own_limits: tuple[tuple[str, float, int], ...] = ()

    def indices_by_draft(self) -> dict[str, list[int]]:
        """Returns the positions of each draft's items."""
        indices: dict[str, list[int]] = {}
        for index, item in enumerate(self.items):
            indices.setdefault(item.draft_id, []).append(index)
        return indices

    def for_draft(self, draft_id: str, indices: Sequence[int]) -> "DraftBatch":
        """Returns one draft's part of the call, with that draft's limits in the place of the shared one's."""
        limits = ((SHARED_DRAFT, self.min_margin, self.planned_tokens), *self.own_limits, (draft_id, 0.0, 0))
        _, min_margin, planned_tokens = next(entry for entry in limits if entry[0] == draft_id)
        return DraftBatch(self.tag, tuple(self.items[index] for index in indices), min_margin, planned_tokens)

    def _with_parts(self, swap: Callable[[Any], StateRows]) -> "DraftBatch":
        items = (item.replace(states=tuple(map(swap, item.states))) if item.states else item for item in self.items)
        return self.replace(items=tuple(items))

    def with_states(self, swap: Callable[[Any], object]) -> "DraftBatch":
        """Returns a copy in which `swap` has replaced each reference to the target's states."""
        return self._with_parts(lambda part: StateRows(swap(part.states), part.rows))

    def with_own_states(self) -> "DraftBatch":
        """Returns a copy in which each array of states is cut down to the rows that its item reads."""
        return self._with_parts(lambda p: StateRows(p.states[p.rows.start : p.rows.stop], range(len(p.rows))))


class RunnerUp(Message, frozen=True):
    """The draft's second or third choice, at a position where it was unsure of its first."""

    index: int  # The first choice has this index among the draft's tokens.
    token_id: int
    share: float  # This is its probability by the draft, given that the first choice is wrong.


class DraftOutput(Message, frozen=True):
    """The tokens that the draft guessed for one item."""

    token_ids: tuple[int, ...] = ()
    confidences: tuple[float, ...] = ()  # These are the draft's own probabilities of its tokens.
    runners_up: tuple[RunnerUp, ...] = ()


class DraftReply(Message, frozen=True):
    """The reply to a DraftBatch, with one output for each item."""

    tag: StepTag
    drafts: tuple[DraftOutput, ...]
    busy_s: float = 0.0  # The worker computed for this many seconds.
    has_captured: bool = False  # True if the call captured a GPU graph, so that its time says nothing of the next.
    num_spared_passes: int = 0  # The call made this many fewer passes than one for each guess of its longest chains.


class PromptScoring(Message, frozen=True):
    """A request for the log-probabilities of prompt tokens."""

    offset: int  # This row of the chunk predicts the first of the tokens.
    token_ids: tuple[int, ...]
    num_top: int


class Sibling(Message, frozen=True):
    """Another guess for the position of a proposed token. See core/siblings.py."""

    index: int  # The proposed token has this index in the proposal.
    token_id: int


class VerifyItem(Message, frozen=True):
    """One sequence's part in a step of the target."""

    chunk: Chunk  # The chunk ends with the proposed tokens.
    num_proposed: int = 0
    metadata: SamplingMetadata | None = None  # This is None for a prefill chunk that is not the last.
    adapter_slot: int | None = None
    scoring: PromptScoring | None = None
    shares_states: bool = False  # True if the speculator needs this chunk's hidden states.
    returns_states: bool = False  # True if the caller wants the hidden states, to train a speculator.
    masks: tuple[bytes, ...] = ()  # A grammar gives one mask for each proposed token, and one for the bonus token.
    # True if the chunk's one token is a placeholder for the token that the target chose for this sequence in the step
    # before, which the scheduler has not seen yet. The metadata's output_ids lack that token too.
    follows: bool = False
    num_unadapted: int = 0  # This many of the chunk's tokens come before an activated LoRA's invocation.
    siblings: tuple[Sibling, ...] = ()


class StateSharing(Message, frozen=True):
    """Which hidden states the target shares for an item that has `shares_states`."""

    tapped_layers: tuple[int, ...] = ()
    every_token: bool = False  # A drafter with a cache needs the state of every token, and any other only the newest.

    @staticmethod
    def of(spec: DraftSpec | None) -> "StateSharing":
        return StateSharing(spec.tapped_layers, spec.has_cache) if spec else StateSharing()


class VerifyBatch(Message, frozen=True):
    """One step of the target. Every rank gets the same message."""

    tag: StepTag
    items: tuple[VerifyItem, ...]
    sharing: StateSharing | None = None  # Without a shared draft, the target cannot know this when it starts.


class TokenLogprobs(Message, frozen=True):
    """The target's log-probabilities at one position, or its logits, as the engine's `logprobs_mode` says."""

    logprob: float  # This belongs to the token at that position, like the rank.
    rank: int  # The likeliest token has rank 1.
    top_ids: tuple[int, ...]
    top_logprobs: tuple[float, ...]
    top_ranks: tuple[int, ...] = ()  # This is empty if top_ids are the likeliest tokens, whose ranks count up from 1.
    sampling_mask: tuple[int, ...] = ()  # With returns_mask, these are the ids that the settings left, in order.


class Verdict(Message, frozen=True):
    """The target's result for one item."""

    token_ids: tuple[int, ...] = ()  # These are the accepted tokens, then the recovered or bonus token.
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    states: tuple[bytes, ...] = ()  # With returns_states, each token comes with the head's float32 input.
    error: str | None = None  # This says why no token could be chosen after token_ids.
    shared_rows: range | None = None  # With shares_states, these rows of the reply's states are this item's.


class VerifyReply(Message, frozen=True):
    """The reply to a VerifyBatch, with one verdict for each item. Its other fields are as in DraftReply."""

    tag: StepTag
    verdicts: tuple[Verdict, ...]
    busy_s: float = 0.0
    states: object = None  # Rank 0 sends [rows, width] float32. The scheduler only passes it on.
    has_captured: bool = False
