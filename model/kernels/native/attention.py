"""Calls the kernels of csrc/attention.h."""

from torch import Tensor

from ..library import DTYPE_CODES
from ..operands import PLAIN_ATTENTION, AttentionOptions, Rows, row_stride
from .base import NativeBase


class NativeAttention(NativeBase):
    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rope: Tensor,
        rows: Rows,
        window: int,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        _, kv_heads, _, block_size, head_dim = cache.shape
        heads = options.num_heads(qkv, cache)
        y = self._scratch.allocate(len(qkv), heads * head_dim)
        self._call(
            "paged_attention", qkv, cache, rope, options.query_scales, options.sinks, options.cache_scales,
            rows.positions, rows.sequences, rows.block_tables, y,
            DTYPE_CODES[cache.dtype], len(qkv), row_stride(qkv), heads, kv_heads, head_dim, rope.shape[2],
            options.rotary_dim or head_dim, block_size, rows.block_tables.stride(0), window, options.writes_cache,
            float(options.scale or 0), rows.spans, rows.spare_blocks,
        )  # fmt: skip
        return y
