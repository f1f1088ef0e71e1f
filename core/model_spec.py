"""What a model is and where its files are, in terms that need neither torch nor transformers."""

from dataclasses import dataclass, field
from math import prod

from .errors import ConfigError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"

Shapes = dict[str, tuple[int, ...]]  # by the tensor's name


@dataclass(frozen=True, slots=True)
class HubAccess:
    """The caller's view of the hub, passed on so that every worker fetches the same commit in the same way."""

    commit: str
    cache_dir: str
    endpoint: str
    offline: bool
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str  # a hub name, or an absolute folder
    hub: HubAccess | None = None
    is_dummy: bool = False  # whether random weights stand in for its own, which are then never fetched


@dataclass(frozen=True, slots=True)
class Llama3Rope:
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True, slots=True)
class Projection:
    out_features: int
    in_features: int
    has_bias: bool = False


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # one a layer: how many positions it attends to, or 0 for all
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_factor: float  # divides every frequency, or only the low ones under llama3_rope
    llama3_rope: Llama3Rope | None
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    num_experts: int  # 0 for a dense model
    experts_per_token: int
    stored_dtype: str

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def mlp_modules(self, layer: int) -> list[tuple[str, str, str]]:
        """The gate, up and down projections of a layer's MLP, or of each of its experts."""
        if not self.num_experts:
            mlp = f"model.layers.{layer}.mlp"
            return [(f"{mlp}.gate_proj", f"{mlp}.up_proj", f"{mlp}.down_proj")]
        experts = f"model.layers.{layer}.block_sparse_moe.experts"
        return [(f"{experts}.{e}.w1", f"{experts}.{e}.w3", f"{experts}.{e}.w2") for e in range(self.num_experts)]

    def projections(self) -> dict[str, Projection]:
        """Every linear module, by its name in checkpoints and adapters."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        modules = {HEAD: Projection(self.vocab_size, hidden)}
        for layer in range(self.num_layers):
            attention = f"model.layers.{layer}.self_attn"
            modules[f"{attention}.q_proj"] = Projection(queries, hidden, self.qkv_bias)
            modules[f"{attention}.k_proj"] = modules[f"{attention}.v_proj"] = Projection(keys, hidden, self.qkv_bias)
            modules[f"{attention}.o_proj"] = Projection(hidden, queries, self.output_bias)
            for gate, up, down in self.mlp_modules(layer):
                modules[gate] = modules[up] = Projection(inner, hidden, self.mlp_bias)
                modules[down] = Projection(hidden, inner, self.mlp_bias)
            if self.num_experts:
                modules[f"model.layers.{layer}.block_sparse_moe.gate"] = Projection(self.num_experts, hidden)
        return modules

    def tensor_shapes(self) -> Shapes:
        """Every tensor that a checkpoint must hold."""
        shapes: Shapes = {
            f"{EMBEDDING}.weight": (self.vocab_size, self.hidden_size),
            "model.norm.weight": (self.hidden_size,),
        }
        for name, projection in self.projections().items():
            shapes[f"{name}.weight"] = (projection.out_features, projection.in_features)
            if projection.has_bias:
                shapes[f"{name}.bias"] = (projection.out_features,)
        for layer in range(self.num_layers):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"model.layers.{layer}.{norm}.weight"] = (self.hidden_size,)
            for norm in ("q_norm", "k_norm") if self.qk_norm else ():
                shapes[f"model.layers.{layer}.self_attn.{norm}.weight"] = (self.head_dim,)
        if self.tied_head:
            del shapes[f"{HEAD}.weight"]
        return shapes

    def weight_bytes(self, dtype: str) -> int:
        return sum(prod(shape) for shape in self.tensor_shapes().values()) * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int:
        """On one rank."""
        return 2 * self.num_layers * max(1, self.num_kv_heads // world_size) * self.head_dim * DTYPE_BYTES[dtype]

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


def shared_vocab_size(draft_vocab_size: int, target_vocab_size: int) -> int:
    """Ids below this are in both embedding tables. The draft reads and proposes no other; the target is not limited."""
    return min(draft_vocab_size, target_vocab_size)
