"""The classes in which a request returns its result. Their names and fields are vLLM's."""

from dataclasses import dataclass, field

from ..core.lora_request import LoRARequest
from ..core.stats import SpeculationStats


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass(slots=True)
class SamplingMask:
    """For each token of a sample, the ids that it was sampled from, in ascending order."""

    token_ids: list[list[int]] = field(default_factory=list)


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # Once the sample has ended, this is one of core.requests.FinishReason.
    stop_reason: int | str | None = None  # This is the stop string or id. It is None after an end token.
    lora_request: LoRARequest | None = None
    sampling_mask: SamplingMask | None = None  # It needs `return_sampling_mask`, and sampling with `top_k`.

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """A request's timings and speculation counts. Times are seconds since the epoch, in the calling process."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    speculation: SpeculationStats = field(default_factory=SpeculationStats)  # It counts finished samples only.


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # The first entry is None.
    finished: bool = False
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    error: str | None = None  # If the request failed, this says why.
