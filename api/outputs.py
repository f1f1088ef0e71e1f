"""What a request returns, under vLLM's names."""

from dataclasses import dataclass, field

from ..core.lora_request import LoRARequest
from ..core.stats import SpeculationStats


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # stop, length, abort or error
    stop_reason: int | str | None = None  # the stop string or id; None for an end token
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Times are seconds since the epoch, as the calling process saw them."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    speculation: SpeculationStats = field(default_factory=SpeculationStats)  # of the samples that have finished


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # the first token has none
    finished: bool = False
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    error: str | None = None  # why the request failed, if it did
