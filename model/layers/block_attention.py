"""A block drafter's attention. Its cache is computed from the target's states, and its queries from the block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.model_spec import AttentionSpec, Role
from ..batch import NO_ADAPTERS
from ..checkpoint import Shard
from ..kernels.operands import Rows
from ..loader import Loader
from .linear import Linear
from .norm import HeadNorms


@dataclass(frozen=True, slots=True)
class BlockMask:
    """The positions that the slots of a block attend to in one layer."""

    is_causal: bool = False  # True if a slot sees no later slot
    window: int = 0  # A slot sees only positions that are less than this far from its own, or all if this is 0.
    is_anchored: bool = False  # True if the window is instead the text before the block, and the same for every slot

    def spans(self, positions: Tensor) -> Tensor:
        """Returns `Rows.spans` for blocks at these positions, which are [num_blocks, block_size]."""
        first = torch.zeros_like(positions)
        last = positions if self.is_causal else positions[:, -1:].expand_as(positions)
        if self.window and self.is_anchored:
            first = first.maximum(positions[:, :1] - self.window)
        elif self.window:
            first = first.maximum(positions - self.window + 1)
            last = last.minimum(positions + self.window - 1)
        return torch.stack([first, last], dim=2).flatten(0, 1)


class BlockAttention:
    """Qwen3's attention on one device. The queries have a matmul of their own, which reading the text leaves out."""

    def __init__(self, loader: Loader, spec: AttentionSpec, layer: int) -> None:
        def name(role: Role) -> str:
            return loader.layout.name(role, layer)

        assert spec.qk_norm is not None
        self._kernels = loader.kernels
        self._rope = loader.rope_table(spec)
        self._cache_dtype = loader.dtype
        self._cache_shape = (spec.num_kv_heads, 2, loader.config.block_size, spec.head_dim)
        queries = slice(0, spec.num_heads * spec.head_dim)
        keys = slice(0, spec.num_kv_heads * spec.head_dim)
        self._q_proj = Linear(loader, Shard(name(Role.Q_PROJ), queries))
        self._kv_proj = Linear(loader, Shard(name(Role.K_PROJ), keys), Shard(name(Role.V_PROJ), keys))
        self._o_proj = Linear(loader, Shard(name(Role.O_PROJ), slice(0, loader.spec.hidden_size)))
        self._q_norms = HeadNorms(loader, [name(Role.Q_NORM)] * spec.num_heads, spec.qk_norm)
        self._k_norms = HeadNorms(loader, [name(Role.K_NORM)] * spec.num_kv_heads, spec.qk_norm)

    def empty_cache(self, num_blocks: int) -> Tensor:
        return self._kernels.empty_pool((num_blocks, *self._cache_shape), self._cache_dtype)

    def _keys_and_values(self, x: Tensor) -> Tensor:
        keys_values = self._kv_proj(x, NO_ADAPTERS)
        self._k_norms(keys_values, NO_ADAPTERS)
        return keys_values

    def read(self, context: Tensor, rows: Rows, cache: Tensor) -> None:
        """Caches the keys and values of the text."""
        self._kernels.attention(self._keys_and_values(context), cache, self._rope, rows, 0)

    def __call__(self, x: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        """Attends within `rows.spans`. The blocks' keys go into the cache past the text, which later replaces them."""
        queries = self._q_proj(x, NO_ADAPTERS)
        self._q_norms(queries, NO_ADAPTERS)
        qkv = self._kernels.concatenate([queries, self._keys_and_values(x)])
        return self._o_proj(self._kernels.attention(qkv, cache, self._rope, rows, 0), NO_ADAPTERS)
