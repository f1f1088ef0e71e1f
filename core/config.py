"""The configs that the actors are started with: the options, resolved against the models and the cluster.

The scheduler actor receives only a `SchedulerConfig`, which holds nothing from outside `core`. A `DraftConfig` holds
a class from its drafter's file, so unpickling one imports torch.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, Protocol, TypeVar

from .cache_layout import CacheLayout, PoolSizes, read_layout, window_blocks
from .draft_pool import DraftPool
from .draft_spec import DraftSpec
from .model_spec import DTYPE_BYTES, ModelSource, ModelSpec
from .options import DEFAULT_SPECULATIVE_TOKENS, EngineOptions, LogprobsMode, SpeculativeConfig
from .weight_sizes import weight_bytes

STEP_TIMEOUT_S = 600.0  # This is long enough for the slowest rank's share of a large step on a busy CPU.


def longest_proposal(speculation: SpeculativeConfig, draft_spec: DraftSpec | None) -> int:
    """Returns the most tokens of a proposal. By default, a drafter with a low limit does not shorten the lookups'."""
    draft_tokens = draft_spec.max_tokens if draft_spec else 0
    return speculation.num_speculative_tokens or max(DEFAULT_SPECULATIVE_TOKENS, draft_tokens)


@dataclass(frozen=True, slots=True)
class RunnerConfig:
    """What a worker needs to load and run a decoder."""

    source: ModelSource
    spec: ModelSpec
    dtype: str
    max_model_len: int
    block_size: int
    quantization: str = "none"  # The model is quantized on load by this method. See core/quantization.py.
    max_loras: int = 0
    max_lora_rank: int = 0
    enforce_eager: bool = False
    max_proposal: int = DEFAULT_SPECULATIVE_TOKENS  # A recurrent layer must be able to take back this many tokens.
    kv_cache_dtype: str = "auto"  # This is "fp8", or "auto" for the model's dtype.
    is_draft: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def max_blocks_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def overflows_float16(self) -> bool:
        return self.spec.overflows_float16

    def cache_layout(self, world_size: int = 1) -> CacheLayout:
        return read_layout(
            self.spec, self.dtype, self.kv_cache_dtype, world_size, self.max_model_len, self.max_proposal
        )

    def weight_bytes(self) -> int:
        """Returns an estimate of the memory that the weights take on all ranks together, after any quantization."""
        return weight_bytes(self.spec, self.dtype, self.quantization, self.is_draft)

    def model_bytes(self, world_size: int) -> int:
        """Returns an estimate of the memory that the weights and the adapter slots take on one rank."""
        slots = self.max_loras * self.max_lora_rank * self.spec.unit_lora_bytes(self.dtype)
        return self.weight_bytes() // world_size + slots


class DraftArchitecture(Protocol):
    """A drafter's own description of its checkpoint. The rest of the engine asks it only how much memory it needs."""

    def weight_bytes(self, dtype: str) -> int: ...

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int: ...


Phrases = tuple[tuple[int, ...], ...]  # Each phrase is a few token ids, and then the one that usually follows them.
Architecture = TypeVar("Architecture", bound=DraftArchitecture, covariant=True)


@dataclass(frozen=True, slots=True)
class DraftConfig(Generic[Architecture]):
    """What the draft actor needs to load and run any drafter. `spec.method` says which one."""

    source: ModelSource
    spec: DraftSpec
    architecture: Architecture
    target: RunnerConfig
    dtype: str
    quantization: str = "none"
    enforce_eager: bool = False
    phrases: Phrases = ()  # A trained draft model takes hints from these. See model/drafts/hints.py.
    is_draft: ClassVar[bool] = True

    @property
    def block_size(self) -> int:
        return self.target.block_size

    @property
    def max_blocks_per_sequence(self) -> int:
        return -(-self.spec.max_model_len // self.block_size) if self.spec.has_cache else 0

    @property
    def overflows_float16(self) -> bool:
        """True if its own activations do, or the target's that it reads."""
        model = self.target.spec if self.spec.reads_states else self.architecture
        return isinstance(model, ModelSpec) and model.overflows_float16

    @property
    def state_width(self) -> int:
        """The number of values that the target shares with the drafter for each token."""
        if not self.spec.reads_states:
            return 0
        return self.target.spec.hidden_size * max(1, len(self.spec.tapped_layers))

    def cache_layout(self, world_size: int = 1) -> CacheLayout:
        """Returns the layout of a draft model. A speculator's cache keeps every position."""
        if isinstance(self.architecture, ModelSpec):
            return self.decoder_config(self.architecture).cache_layout(world_size)
        return CacheLayout(full_bytes=self.architecture.kv_bytes_per_token(self.dtype, world_size))

    def model_bytes(self, world_size: int) -> int:
        """Returns an estimate of the memory that the weights take. Under "auto", they may turn out smaller."""
        if isinstance(self.architecture, ModelSpec):
            return self.decoder_config(self.architecture).model_bytes(world_size)
        size = self.architecture.weight_bytes(self.dtype) // world_size
        # Most of a speculator is its embeddings and heads, which take 8 bits under any method that rounds them.
        return size if self.quantization in ("none", "auto", "bitsandbytes") else size // DTYPE_BYTES[self.dtype]

    def decoder_config(self, layers: ModelSpec) -> RunnerConfig:
        """Returns the config for a drafter's own decoder layers. They never have adapter slots."""
        return RunnerConfig(
            self.source,
            layers,
            self.dtype,
            self.spec.max_model_len,
            self.block_size,
            self.quantization,
            enforce_eager=self.enforce_eager,
            max_proposal=2 * self.spec.max_tokens,  # An async draft reads a proposal, and guesses as much again.
            is_draft=True,
        )


AnyDraftConfig = DraftConfig[DraftArchitecture]
ModelConfig = RunnerConfig | AnyDraftConfig  # This is the config of any worker: a target rank or the draft.


@dataclass(frozen=True, slots=True)
class EngineConfig:
    """All that is known about an engine before its workers start."""

    options: EngineOptions
    target: RunnerConfig
    draft: AnyDraftConfig | None
    tokenizer_json: str
    end_token_id: int | None  # This is the tokenizer's end token. The generation config may name more.

    @property
    def draft_spec(self) -> DraftSpec | None:
        return self.draft.spec if self.draft else None

    @property
    def max_proposal(self) -> int:
        return longest_proposal(self.options.speculation, self.draft_spec)

    @property
    def max_drafts(self) -> int:
        """The most drafts of fine-tunes that are resident beside the shared one. With 0, such drafts are off."""
        return self.options.speculation.num_own_drafts


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """The scheduler's settings, which are known once the pools have been sized. One request always fits them."""

    num_blocks: int  # Each pool for full attention has this many.
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    max_loras: int
    speculation: SpeculativeConfig
    draft_spec: DraftSpec | None = None
    draft_has_device: bool = False  # True if the draft has its own device, and so can compute while the target does
    layout: CacheLayout = field(default_factory=CacheLayout)
    draft_layout: CacheLayout = field(default_factory=CacheLayout)
    num_window_blocks: int = 0  # For this and the next, 0 stands for num_blocks.
    num_states: int = 0
    runs_ahead: bool = False  # True if a step may be planned and sent while the target runs the one before it
    sibling_rows: int = 0  # A step may be filled up to this many rows with siblings. See core/siblings.py.

    @property
    def pool_sizes(self) -> PoolSizes:
        return PoolSizes(self.num_blocks, self.num_window_blocks or self.num_blocks, self.num_states or self.num_blocks)

    @property
    def max_proposal(self) -> int:
        return longest_proposal(self.speculation, self.draft_spec)

    @property
    def max_drafts(self) -> int:
        return self.speculation.num_own_drafts

    @property
    def num_full_requests(self) -> int:
        """How many requests of `max_model_len` tokens the target's pools hold together while they decode."""
        sizes = self.pool_sizes
        blocks = -(-self.max_model_len // self.block_size)
        counts = [sizes.num_blocks // blocks]
        if self.layout.window:
            sliding = window_blocks(self.layout.window, 1 + self.max_proposal, self.block_size)
            counts.append(sizes.num_window_blocks // min(blocks, sliding))
        if self.layout.state_bytes:
            counts.append(sizes.num_states)
        return max(1, min(counts))

    def for_draft_pool(self, pool: DraftPool) -> "SchedulerConfig":
        """Returns the settings for the parts that serve a pool which was set up after the start, with its sizes."""
        return replace(self, draft_spec=pool.spec, draft_layout=pool.layout, **pool.sizes._asdict())


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The most work that one message can ask of a worker."""

    num_tokens: int
    num_sequences: int
    draft_tokens: int  # This is for each sequence, and it is 0 without a draft.
    shares_states: bool  # True if the target sends hidden states to the draft


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """The values that start-up chose for the options that may be left automatic."""

    device: str
    dtype: str
    kernels: str
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int  # A pool for full attention holds this many.
    num_full_requests: int  # The pools hold this many requests of max_model_len tokens.

    @classmethod
    def of(cls, device: str, dtype: str, kernels: str, config: SchedulerConfig) -> "EngineInfo":
        tokens = config.num_blocks * config.block_size
        return cls(device, dtype, kernels, config.max_model_len, config.max_num_seqs, tokens, config.num_full_requests)
