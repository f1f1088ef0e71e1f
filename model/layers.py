"""The parts of a decoder layer. Each returns this rank's partial sum, which the decoder adds up over the ranks."""

from torch import Tensor

from .adapters.slots import Shard
from .batch import RowAdapters
from .kernels.operands import Rows
from .kernels.reference import tree_sum
from .loader import Loader


class Attention:
    def __init__(self, loader: Loader, layer: int) -> None:
        spec, name = loader.spec, f"model.layers.{layer}.self_attn"
        self._kernels, self._window = loader.kernels, spec.windows[layer]
        queries = loader.group.head_share(spec.num_heads, spec.head_dim)
        keys = loader.group.head_share(spec.num_kv_heads, spec.head_dim)
        self._qkv = loader.linear(
            Shard(f"{name}.q_proj", queries), Shard(f"{name}.k_proj", keys), Shard(f"{name}.v_proj", keys)
        )
        self._output = loader.linear(Shard(f"{name}.o_proj", slice(0, spec.hidden_size), inputs=queries))
        self._head_norms = None
        if spec.qk_norm:
            num_queries, num_keys = ((own.stop - own.start) // spec.head_dim for own in (queries, keys))
            self._head_norms = loader.head_norms([f"{name}.q_norm"] * num_queries + [f"{name}.k_norm"] * num_keys)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, cache: Tensor, rope: Tensor) -> Tensor:
        qkv = self._qkv(x, adapters)
        if self._head_norms is not None:
            self._head_norms(qkv, adapters)
        return self._output(self._kernels.attention(qkv, cache, rope, rows, self._window), adapters)


def _mlp_shards(loader: Loader, gate: str, up: str, down: str) -> tuple[list[Shard], list[Shard]]:
    inner = loader.group.share(loader.spec.intermediate_size)
    return [Shard(gate, inner), Shard(up, inner)], [Shard(down, slice(0, loader.spec.hidden_size), inputs=inner)]


class Mlp:
    def __init__(self, loader: Loader, layer: int) -> None:
        gate_up, down = _mlp_shards(loader, *loader.spec.mlp_modules(layer)[0])
        self._kernels, self._gate_up, self._down = loader.kernels, loader.linear(*gate_up), loader.linear(*down)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters) -> Tensor:
        return self._down(self._kernels.silu_mul(self._gate_up(x, adapters)), adapters)


class Experts:
    """Every rank holds a slice of every expert, so the collectives' shapes never depend on the routing."""

    def __init__(self, loader: Loader, layer: int) -> None:
        spec = loader.spec
        self._kernels, self._per_token = loader.kernels, spec.experts_per_token
        self._router = loader.linear(Shard(f"model.layers.{layer}.block_sparse_moe.gate", slice(0, spec.num_experts)))
        gate_up, down = zip(*(_mlp_shards(loader, *modules) for modules in spec.mlp_modules(layer)), strict=True)
        self._gate_up, self._down = loader.expert_linear(gate_up), loader.expert_linear(down)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters) -> Tensor:
        routing = self._kernels.route(self._router(x, adapters), self._per_token, rows)
        pairs = x.repeat(1, self._per_token).view(-1, x.shape[1])
        y = self._down(self._kernels.silu_mul(self._gate_up(pairs, routing, adapters)), routing, adapters)
        return tree_sum(y.view(*routing.weights.shape, -1) * routing.weights[..., None], dim=1)


class Layer:
    def __init__(self, loader: Loader, layer: int) -> None:
        self.attention_norm = loader.norm(f"model.layers.{layer}.input_layernorm")
        self.attention = Attention(loader, layer)
        self.mlp_norm = loader.norm(f"model.layers.{layer}.post_attention_layernorm")
        self.mlp = Experts(loader, layer) if loader.spec.num_experts else Mlp(loader, layer)
