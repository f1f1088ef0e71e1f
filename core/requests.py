"""The requests that the caller sends to the scheduler, and the updates that come back.

A request travels in a Ray call, so it may hold any object. Updates travel over a channel, so they are `Message`s.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .messages import Message, Sampling, TokenLogprobs
from .repetition import RepetitionDetectionParams
from .stats import SpeculationStats

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


@dataclass(frozen=True, slots=True)
class AdapterRef:
    """A request's LoRA adapter, as the scheduler knows it."""

    digest: str  # This hash of the weights identifies the adapter in slots and prefix keys.
    weights: object = field(compare=False)  # This is a reference, which only the target's ranks resolve.
    vocab_size: int = field(default=0, compare=False)  # This is 0 unless the size differs from the model's.
    invocation_ids: tuple[int, ...] = field(default=(), compare=False)  # Only an activated LoRA has these tokens.
    changes_prefix: bool = field(default=False, compare=False)  # True if it changes the KV before them too.


@dataclass(frozen=True, slots=True)
class DraftRef:
    """A fine-tune's own draft, as the scheduler knows it."""

    digest: str  # This hash of the checkpoint identifies the draft on the draft actor and in its prefix keys.
    weights: object = field(compare=False)  # This is a reference, which only the draft actor resolves.


@dataclass(frozen=True, slots=True)
class Stopping:
    """The part of a request's settings that decides where its output ends."""

    max_tokens: int  # This is already limited to the room that the prompt leaves in the context.
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()  # These are the model's EOS tokens, or none with ignore_eos.
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    include_stop: bool = False
    repetition: RepetitionDetectionParams | None = None

    @property
    def ending_ids(self) -> frozenset[int]:
        """Every token that ends the output."""
        return self.end_token_ids | self.stop_token_ids


class Token(NamedTuple):
    """One entry of a tokenizer's vocabulary."""

    spelling: str | None  # This is None for an id that the tokenizer lacks.
    is_added: bool = False
    is_special: bool = False


@dataclass(frozen=True, slots=True)
class OwnTokens:
    """The ways in which an adapter's tokenizer decodes differently from the model's.

    The scheduler gets only this difference, because parsing a whole tokenizer would hold up a step.
    """

    changed: dict[int, Token]
    decoder: object


@dataclass(frozen=True, slots=True)
class TextOptions:
    """The settings by which a request's tokens are detokenized."""

    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    own_tokens: OwnTokens | None = None
    shown: tuple[str, ...] = ()  # These special tokens are never skipped, because a parser looks for them.


@dataclass(frozen=True, slots=True)
class Grammar:
    """The grammar that a request for structured output must follow."""

    source: str  # This is in llguidance's format.
    vocab_size: int
    end_token_id: int | None  # This is the tokenizer's EOS token.
    tokenizer_json: str | None = None  # This is set if the adapter has a tokenizer of its own.


@dataclass(frozen=True, slots=True)
class Request:
    """A validated request. The scheduler and the workers trust every id in it."""

    request_id: int
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    stopping: Stopping
    text: TextOptions | None = None  # With None, the updates hold token ids and no text.
    n: int = 1
    prompt_logprobs: int | None = None
    adapter: AdapterRef | None = None
    cache_salt: str | None = None
    priority: int = 0
    adapter_name: str = ""  # The name never decides a result: the statistics and the policy use it.
    prediction_ids: tuple[int, ...] = ()
    max_proposal: int | None = None  # This is the request's own limit on the tokens proposed in one step.
    returns_states: bool = False  # True if the caller wants the hidden states, to train a speculator.
    grammar: Grammar | None = None
    draft: DraftRef | None = None  # With None, and until this one is loaded, the request uses the shared draft.

    @property
    def owner(self) -> tuple[str | None, str | None]:
        """The cache salt and the adapter. Only requests with the same owner share past answers."""
        return self.cache_salt, self.adapter.digest if self.adapter else None


PastAnswer = tuple[Request, tuple[int, ...]]
"""A finished request, with the token ids of its output."""


class Finish(Message, frozen=True):
    """Why a sample has ended."""

    reason: FinishReason
    stop_reason: int | str | None = None  # This is the stop token or stop string that matched.
    error: str | None = None
    param: str | None = None  # This names the request's field that caused the error.


class Update(Message, frozen=True):
    """What one step added to one sample of a request."""

    request_id: int
    sample_index: int
    token_ids: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    states: tuple[bytes, ...] = ()
    num_cached_tokens: int = 0
    running_s: float = 0.0  # This many seconds have passed since the sample's first step was planned.
    finish: Finish | None = None
    speculation: SpeculationStats | None = None  # The sample's totals come with its finish.
    draft_error: str | None = None  # One update says why the request's own draft has been given up, if it has.
