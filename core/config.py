"""The options once they are resolved against the models and the cluster: what each actor is started with."""

from dataclasses import dataclass

from .model_spec import ModelSource, ModelSpec
from .options import EngineOptions, SpeculativeConfig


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


@dataclass(frozen=True, slots=True)
class EngineConfig:
    options: EngineOptions
    target: RunnerConfig
    draft: RunnerConfig | None
    tokenizer_json: str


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
    draft_max_model_len: int


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What start-up settled on."""

    device: str
    dtype: str
    kernels: str
    max_model_len: int
