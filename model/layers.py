"""The parts of a decoder layer. Each returns this rank's partial sum, which the decoder adds up over the ranks."""

import torch
from torch import Tensor

from .batch import RowAdapters
from .kernels.operands import Rows
from .kernels.reference import tree_sum
from .linear import Shard
from .loader import Loader


class Attention:
    def __init__(self, loader: Loader, layer: int) -> None:
        spec, name = loader.spec, f"model.layers.{layer}.self_attn"
        self._kernels, self._spec, self._window = loader.kernels, spec, spec.windows[layer]
        queries = loader.group.head_share(spec.num_heads, spec.head_dim)
        keys = loader.group.head_share(spec.num_kv_heads, spec.head_dim)
        self._qkv = loader.linear(
            Shard(f"{name}.q_proj", queries), Shard(f"{name}.k_proj", keys), Shard(f"{name}.v_proj", keys)
        )
        self._output = loader.linear(Shard(f"{name}.o_proj", slice(0, spec.hidden_size), inputs=queries))
        self._head_norms = None
        if spec.qk_norm:
            gains = [(loader.vector(f"{name}.{kind}_norm.weight"), own) for kind, own in (("q", queries), ("k", keys))]
            self._head_norms = torch.cat([g.expand((own.stop - own.start) // spec.head_dim, -1) for g, own in gains])

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, cache: Tensor, rope: Tensor) -> Tensor:
        qkv = self._qkv(x, adapters)
        if self._head_norms is not None:
            self._kernels.norm_heads(qkv, self._head_norms, self._spec.norm_eps)
        return self._output(self._kernels.attention(qkv, cache, rope, rows, self._window), adapters)


class Mlp:
    def __init__(self, loader: Loader, gate: str, up: str, down: str) -> None:
        inner = loader.group.share(loader.spec.intermediate_size)
        self._kernels = loader.kernels
        self._gate_up = loader.linear(Shard(gate, inner), Shard(up, inner))
        self._down = loader.linear(Shard(down, slice(0, loader.spec.hidden_size), inputs=inner))

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        return self._down(self._kernels.silu_mul(self._gate_up(x, adapters)), adapters)


class Experts:
    """Every rank holds a slice of every expert, so the collectives' shapes never depend on the routing."""

    def __init__(self, loader: Loader, layer: int) -> None:
        spec = loader.spec
        self._per_token = spec.experts_per_token
        self._router = loader.linear(Shard(f"model.layers.{layer}.block_sparse_moe.gate", slice(0, spec.num_experts)))
        self._experts = [Mlp(loader, *modules) for modules in spec.mlp_modules(layer)]

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        # A stable sort, because topk may break a tie differently in another batch.
        scores, chosen = self._router(x, adapters).sort(dim=1, descending=True, stable=True)
        weights = (scores[:, : self._per_token] - scores[:, :1]).exp()
        weights /= tree_sum(weights)[:, None]
        y = torch.zeros_like(x)
        for index, expert in enumerate(self._experts):
            rows, places = (chosen[:, : self._per_token] == index).nonzero(as_tuple=True)
            if len(rows):
                y[rows] += expert(x[rows], adapters.select(rows)) * weights[rows, places, None]
        return y


class Layer:
    def __init__(self, loader: Loader, layer: int) -> None:
        self.attention_norm = loader.vector(f"model.layers.{layer}.input_layernorm.weight")
        self.attention = Attention(loader, layer)
        self.mlp_norm = loader.vector(f"model.layers.{layer}.post_attention_layernorm.weight")
        self.mlp = (
            Experts(loader, layer) if loader.spec.num_experts else Mlp(loader, *loader.spec.mlp_modules(layer)[0])
        )
