"""The options once they are resolved against the models and the cluster: what each actor is started with."""

from dataclasses import dataclass

from .draft_spec import DraftSpec
from .model_spec import ModelSource, ModelSpec
from .options import DEFAULT_SPECULATIVE_TOKENS, EngineOptions, SpeculativeConfig
from .speculator_spec import EagleSpec, MlpSpec

STEP_TIMEOUT_S = 600.0  # long enough for the slowest rank's share of a large step on a busy CPU


@dataclass(frozen=True, slots=True)
class RunnerConfig:
    source: ModelSource
    spec: ModelSpec
    dtype: str
    max_model_len: int
    block_size: int
    quantization: str = "none"
    max_loras: int = 0
    max_lora_rank: int = 0
    enforce_eager: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class EagleConfig(RunnerConfig):
    """`spec` describes the speculator's own layers."""

    eagle: EagleSpec
    target_source: ModelSource  # for its embedding, if the speculator has none


@dataclass(frozen=True, slots=True)
class MlpConfig:
    source: ModelSource
    spec: MlpSpec
    dtype: str
    quantization: str
    enforce_eager: bool = False


ModelConfig = RunnerConfig | MlpConfig


@dataclass(frozen=True, slots=True)
class EngineConfig:
    options: EngineOptions
    target: RunnerConfig
    draft: ModelConfig | None
    draft_spec: DraftSpec | None
    tokenizer_json: str
    end_token_id: int | None  # the tokenizer's

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs the speculator reads. Without any, it reads the head's input."""
        return self.draft_spec.tapped_layers if self.draft_spec else ()


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    num_blocks: int  # in each pool; they hold at least max_model_len tokens, so a lone request always fits
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    max_loras: int
    speculation: SpeculativeConfig
    draft_spec: DraftSpec | None = None
    draft_has_device: bool = False  # of its own, so that it can compute while the target does

    @property
    def max_proposal(self) -> int:
        """A speculator with few stages does not hold back the lookups beside it."""
        own = self.draft_spec.max_tokens if self.draft_spec else 0
        return self.speculation.num_speculative_tokens or max(DEFAULT_SPECULATIVE_TOKENS, own)


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The most that one message can ask of a worker."""

    num_tokens: int
    num_sequences: int
    draft_tokens: int  # 0 without a draft
    shares_states: bool


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What start-up settled on."""

    device: str
    dtype: str
    kernels: str
    max_model_len: int
