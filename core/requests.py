"""What crosses between the caller and the scheduler."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .messages import Sampling, TokenLogprobs
from .stats import SpeculationStats

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class AdapterRef:
    digest: str  # of the weights: it is the adapter's identity in slots and prefix keys
    weights: object = field(compare=False)  # a reference that only the target's ranks open
    vocab_size: int = field(default=0, compare=False)  # 0 unless it differs from the model's


@dataclass(frozen=True, slots=True)
class Stopping:
    max_tokens: int  # already limited to what the context has left
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    include_stop: bool = False

    @property
    def ending_ids(self) -> frozenset[int]:
        return self.end_token_ids | self.stop_token_ids


class Token(NamedTuple):
    spelling: str | None  # None for an id that the tokenizer lacks
    is_added: bool = False
    is_special: bool = False


@dataclass(frozen=True, slots=True)
class OwnTokens:
    """How an adapter's tokenizer decodes otherwise than the model's. Parsing a whole one would hold up a step."""

    changed: dict[int, Token]
    decoder: object


@dataclass(frozen=True, slots=True)
class TextOptions:
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    own_tokens: OwnTokens | None = None
    shown: tuple[str, ...] = ()  # special tokens that are never skipped, since a parser looks for them


@dataclass(frozen=True, slots=True)
class Grammar:
    source: str  # in llguidance's form
    vocab_size: int
    end_token_id: int | None  # the tokenizer's
    tokenizer_json: str | None = None  # an adapter's own


@dataclass(frozen=True, slots=True)
class Request:
    """A validated request: the scheduler and the workers trust every id in it."""

    request_id: int
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    stopping: Stopping
    text: TextOptions | None = None  # None asks for ids alone
    n: int = 1
    prompt_logprobs: int | None = None
    adapter: AdapterRef | None = None
    cache_salt: str | None = None
    priority: int = 0
    adapter_name: str = ""  # only for the counters
    prediction_ids: tuple[int, ...] = ()
    max_proposal: int | None = None
    returns_states: bool = False  # for training a speculator
    grammar: Grammar | None = None

    @property
    def owner(self) -> tuple[str | None, str | None]:
        """Requests share cached prefixes and remembered answers only if this is the same."""
        return self.cache_salt, self.adapter.digest if self.adapter else None


PastAnswer = tuple[Request, tuple[int, ...]]  # with its output


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop_reason: int | str | None = None
    error: str | None = None
    param: str | None = None  # the field at fault


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to one sample of a request."""

    request_id: int
    sample_index: int
    token_ids: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[TokenLogprobs, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    states: tuple[bytes, ...] = ()
    num_cached_tokens: int = 0
    running_s: float = 0.0  # since the sample's first step was planned
    finish: Finish | None = None
    speculation: SpeculationStats | None = None  # the sample's totals, sent with its finish
