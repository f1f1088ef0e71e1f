"""The probe's cases for attention."""

from dataclasses import replace

import torch
from torch import Tensor

from ....core.model_spec import SIGMOID
from ..operands import FP8_CACHE, PLAIN_ATTENTION, AttentionOptions
from ..reference import Kernels
from .inputs import Case, Cases, Inputs


def _case(inputs: Inputs, kv_heads: int, head_dim: int, pairs: int, window: int, options: AttentionOptions) -> Case:
    qkv = inputs.normal(inputs.num_rows, 4 * kv_heads * head_dim)
    rope = inputs.normal(inputs.num_rows, 2, pairs).tanh()
    cache_shape = (inputs.block_table.shape[1], kv_heads, 2, 8, head_dim)
    dtype = inputs.dtype if options.cache_scales is None else FP8_CACHE
    options = replace(options, model_dtype=inputs.dtype)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        cache = torch.zeros(cache_shape, dtype=dtype, device=inputs.device)
        earliest = max(0, rows.start + 1 - window) if window else 0
        for part in (slice(earliest, rows.start + 1), rows):  # The first call caches the earlier positions in sight.
            y = kernels.attention(qkv[part].clone(), cache, rope, inputs.metadata(part), window, options)
        if options.sinks is None:
            return y
        # A layer that shares this cache brings only queries.
        queries = qkv[rows, -y.shape[1] :].clone()
        shared = kernels.attention(
            queries, cache, rope, inputs.metadata(rows), window, replace(options, writes_cache=False)
        )
        return torch.cat([y, shared], dim=1)

    return attention


def cases(inputs: Inputs) -> Cases:
    yield "attention", _case(inputs, 2, inputs.head_dim, inputs.head_dim // 2, 0, PLAIN_ATTENTION)


def _case_with_options(inputs: Inputs, cache_scales: Tensor | None = None) -> Case:
    query_scales = 1 + 0.2 * inputs.normal(inputs.num_rows)
    options = AttentionOptions(0.07, inputs.head_dim, query_scales, sinks=inputs.normal(2), cache_scales=cache_scales)
    # On a GPU, a head of twice the usual size gets the tile for wide heads.
    return _case(inputs, 1, 2 * inputs.head_dim, 8, 11, options)


def block_cases(inputs: Inputs) -> Cases:
    """Yields a block drafter's two uses: caching keys and values without queries, and attending to later positions."""
    head_dim = inputs.head_dim
    qkv = inputs.normal(inputs.num_rows, 8 * head_dim)
    rope = inputs.normal(inputs.num_rows, 2, head_dim // 2).tanh()
    spans = torch.stack([inputs.index - 9, inputs.index // 4 * 4 + 3], dim=1).clamp(0, inputs.num_rows - 1)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        cache = torch.zeros(inputs.block_table.shape[1], 2, 2, 8, head_dim, dtype=inputs.dtype, device=inputs.device)
        kernels.attention(qkv[:, 4 * head_dim :].clone(), cache, rope, inputs.metadata(slice(None)), 0)
        metadata = replace(inputs.metadata(rows), spans=spans[rows].clone())
        return kernels.attention(qkv[rows].clone(), cache, rope, metadata, 0)

    yield "block attention", attention


def fp8_cases(inputs: Inputs, with_options: bool) -> Cases:
    # The first head's largest values saturate, and many of the second head's are subnormal.
    scales = torch.tensor([[0.011, 0.005], [1.3, 40.0]], device=inputs.device)
    yield "fp8 cache", _case(inputs, 2, inputs.head_dim, inputs.head_dim // 2, 0, AttentionOptions(cache_scales=scales))
    if with_options:
        yield "fp8 cache with options", _case_with_options(inputs, scales[:1])


def option_cases(inputs: Inputs) -> Cases:
    yield "attention options", _case_with_options(inputs)
    gates, values = inputs.x.chunk(2, dim=1)
    yield "output gate", lambda kernels, rows: kernels.gate(gates[rows], values[rows], SIGMOID)
