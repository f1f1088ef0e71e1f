"""The architecture of a model and the location of its files, described without torch or transformers.

A spec holds no checkpoint names. It identifies a module by its `Role`, and the model's family maps each role to a name.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod

from .errors import ConfigError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

Shapes = dict[str, tuple[int, ...]]  # A Shapes maps each tensor's name to its shape.


@dataclass(frozen=True, slots=True)
class HubAccess:
    """The caller's hub settings. Workers receive them so that each fetches the same commit in the same way."""

    commit: str
    cache_dir: str
    endpoint: str
    offline: bool
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class ModelSource:
    """Where a model's files are."""

    name: str  # The name is a hub name, or the absolute path of a folder.
    hub: HubAccess | None = None
    is_dummy: bool = False  # True if random weights replace the model's own, which are then never fetched


class Role(Enum):
    """What a module does in the decoder."""

    EMBEDDING = auto()
    FINAL_NORM = auto()
    HEAD = auto()
    MIXER_NORM = auto()
    FFN_NORM = auto()

    Q_PROJ = auto()
    K_PROJ = auto()
    V_PROJ = auto()
    O_PROJ = auto()
    Q_NORM = auto()
    K_NORM = auto()

    GATE_PROJ = auto()
    UP_PROJ = auto()
    DOWN_PROJ = auto()

    ROUTER = auto()
    EXPERT_GATE_PROJ = auto()
    EXPERT_UP_PROJ = auto()
    EXPERT_DOWN_PROJ = auto()
    # transformers stacks a layer's experts into these two parameters, which PEFT adapts as `target_parameters`.
    STACKED_GATE_UP_PROJ = auto()
    STACKED_DOWN_PROJ = auto()


@dataclass(frozen=True, slots=True)
class ModuleSpec:
    """One module that has a weight: a projection, the embedding or a norm."""

    role: Role
    shape: tuple[int, ...]  # [out_features, in_features], [vocab_size, hidden_size] or [width]
    has_bias: bool = False
    layer: int | None = None
    expert: int | None = None

    @property
    def is_projection(self) -> bool:
        return len(self.shape) == 2 and self.role is not Role.EMBEDDING

    @property
    def num_parameters(self) -> int:
        return prod(self.shape) + (self.shape[0] if self.has_bias else 0)


@dataclass(frozen=True, slots=True)
class NormSpec:
    """An RMS norm."""

    eps: float


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    """Llama 3's rope scaling, which slows only the low frequencies."""

    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Rotary position embeddings over a whole head."""

    theta: float
    factor: float = 1.0  # The factor divides every frequency, or only the low ones if `llama3` is set.
    llama3: Llama3Scaling | None = None


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Causal grouped-query attention over a paged KV cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None  # None if the layer has no position embeddings
    window: int = 0  # A token attends to this many positions, or to all of them if the window is 0.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None  # This norm applies to each query head and each key head.
    scale: float | None = None  # The scale multiplies the attention scores. None stands for 1 / sqrt(head_dim).

    def modules(self, hidden_size: int, layer: int) -> Iterator[ModuleSpec]:
        q_size = self.num_heads * self.head_dim
        kv_size = self.num_kv_heads * self.head_dim
        yield ModuleSpec(Role.Q_PROJ, (q_size, hidden_size), self.qkv_bias, layer)
        yield ModuleSpec(Role.K_PROJ, (kv_size, hidden_size), self.qkv_bias, layer)
        yield ModuleSpec(Role.V_PROJ, (kv_size, hidden_size), self.qkv_bias, layer)
        yield ModuleSpec(Role.O_PROJ, (hidden_size, q_size), self.output_bias, layer)
        if self.qk_norm is not None:
            yield ModuleSpec(Role.Q_NORM, (self.head_dim,), layer=layer)
            yield ModuleSpec(Role.K_NORM, (self.head_dim,), layer=layer)

    def kv_heads_per_rank(self, world_size: int) -> int:
        """Returns the KV heads that one rank holds. They are replicated if there are fewer of them than ranks."""
        return max(1, self.num_kv_heads // world_size)

    def cache_values_per_token(self, world_size: int) -> int:
        """Returns how many numbers one token adds to this layer's cache on one rank."""
        return 2 * self.kv_heads_per_rank(world_size) * self.head_dim

    def check_divides(self, world_size: int) -> None:
        if self.num_heads % world_size:
            raise ConfigError(
                f"tensor_parallel_size={world_size} does not divide the model's {self.num_heads} attention heads"
            )
        if self.num_kv_heads % world_size and world_size % self.num_kv_heads:
            raise ConfigError(
                f"tensor_parallel_size={world_size} is neither a divisor nor a multiple of the model's "
                f"{self.num_kv_heads} key/value heads"
            )


@dataclass(frozen=True, slots=True)
class GatedMlpSpec:
    """A dense feed-forward network that computes down(silu(gate(x)) * up(x))."""

    intermediate_size: int
    has_bias: bool = False

    def modules(self, hidden_size: int, layer: int) -> Iterator[ModuleSpec]:
        yield ModuleSpec(Role.GATE_PROJ, (self.intermediate_size, hidden_size), self.has_bias, layer)
        yield ModuleSpec(Role.UP_PROJ, (self.intermediate_size, hidden_size), self.has_bias, layer)
        yield ModuleSpec(Role.DOWN_PROJ, (hidden_size, self.intermediate_size), self.has_bias, layer)


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """A mixture of gated MLPs. Each token's experts are weighted by a softmax over its top router scores."""

    intermediate_size: int  # Each expert has this size.
    num_experts: int
    experts_per_token: int

    def modules(self, hidden_size: int, layer: int) -> Iterator[ModuleSpec]:
        for expert in range(self.num_experts):
            yield ModuleSpec(Role.EXPERT_GATE_PROJ, (self.intermediate_size, hidden_size), layer=layer, expert=expert)
            yield ModuleSpec(Role.EXPERT_UP_PROJ, (self.intermediate_size, hidden_size), layer=layer, expert=expert)
            yield ModuleSpec(Role.EXPERT_DOWN_PROJ, (hidden_size, self.intermediate_size), layer=layer, expert=expert)
        yield ModuleSpec(Role.ROUTER, (self.num_experts, hidden_size), layer=layer)


# A mixer passes information between positions, and a feed-forward network (FFN) transforms each position alone.
MixerSpec = AttentionSpec
FfnSpec = GatedMlpSpec | MoeSpec


@dataclass(frozen=True, slots=True)
class LayerNorms:
    """The norms through which a layer's two blocks read the residual stream."""

    before_mixer: NormSpec
    before_ffn: NormSpec

    def modules(self, hidden_size: int, layer: int) -> Iterator[ModuleSpec]:
        yield ModuleSpec(Role.MIXER_NORM, (hidden_size,), layer=layer)
        yield ModuleSpec(Role.FFN_NORM, (hidden_size,), layer=layer)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One decoder layer. The mixer and then the FFN each add their output to the residual stream."""

    mixer: MixerSpec
    ffn: FfnSpec
    norms: LayerNorms


@dataclass(frozen=True, slots=True)
class QuantizationSpec:
    """The `quantization_config` of a quantized checkpoint."""

    method: str  # The method is the config's `quant_method`, which is the key in the registry of weight formats.
    config_json: str  # The whole config is kept as text, so that a spec stays hashable.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """A decoder-only language model. Its layers may all differ from each other, and its scales are positive."""

    family: str  # The family is a key in the registry of families. It is used only to look up tensor names.
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    max_positions: int
    final_norm: NormSpec
    tied_head: bool
    stored_dtype: str
    embedding_scale: float = 1.0  # This scale multiplies the embedding's output.
    residual_scale: float = 1.0  # This scale multiplies each block's output before it joins the residual stream.
    logit_scale: float = 1.0  # This scale multiplies the head's output.
    quantization: QuantizationSpec | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def modules(self) -> Iterator[ModuleSpec]:
        """Yields every module, including a head that is tied to the embedding."""
        yield ModuleSpec(Role.EMBEDDING, (self.vocab_size, self.hidden_size))
        yield ModuleSpec(Role.FINAL_NORM, (self.hidden_size,))
        yield ModuleSpec(Role.HEAD, (self.vocab_size, self.hidden_size))
        for index, layer in enumerate(self.layers):
            for part in (layer.mixer, layer.ffn, layer.norms):
                yield from part.modules(self.hidden_size, index)

    def weight_bytes(self, dtype: str) -> int:
        """Returns the size of the weights in this dtype, summed over all ranks."""
        stored = (module for module in self.modules() if not (self.tied_head and module.role is Role.HEAD))
        return sum(module.num_parameters for module in stored) * DTYPE_BYTES[dtype]

    def unit_lora_bytes(self, dtype: str) -> int:
        """Returns the size of an adapter with a LoRA rank of 1 on every projection."""
        return sum(sum(module.shape) for module in self.modules() if module.is_projection) * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int:
        """Returns the bytes that one token adds to the KV caches of one rank."""
        return sum(layer.mixer.cache_values_per_token(world_size) for layer in self.layers) * DTYPE_BYTES[dtype]

    def check_divides(self, world_size: int) -> None:
        """Raises ConfigError unless every layer can be sharded over this many ranks."""
        for layer in self.layers:
            layer.mixer.check_divides(world_size)


def shared_vocab_size(draft_vocab_size: int, target_vocab_size: int) -> int:
    """Returns the number of token ids that both models have. It limits the draft, and never the target."""
    return min(draft_vocab_size, target_vocab_size)
