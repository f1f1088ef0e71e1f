"""The probe's cases for attention."""

from dataclasses import replace

import torch
from torch import Tensor

from ....core.model_spec import SIGMOID
from ..operands import FP8_CACHE, PLAIN_ATTENTION, AttentionOptions, HeadNorm, Rows
from ..reference import Kernels
from .inputs import Case, Cases, Inputs

_SPLIT_BOUNDARY = 2048  # A split of a GPU's keys ends at this position, for any length that a table of tiles may set.


def _for_rows(kernels: Kernels, inputs: Inputs, rows: slice) -> Kernels:
    """Returns the kernels for a batch. The whole batch stands for a large step, with its tile and without splitting."""
    return kernels.unsplit() if rows.stop - rows.start == inputs.num_rows else kernels


def _case(inputs: Inputs, kv_heads: int, head_dim: int, pairs: int, window: int, options: AttentionOptions) -> Case:
    qkv = inputs.normal(inputs.num_rows, 4 * kv_heads * head_dim)
    rope = inputs.normal(inputs.num_rows, 2, pairs).tanh()
    cache_shape = (inputs.block_table.shape[1], kv_heads, 2, 8, head_dim)
    dtype = inputs.dtype if options.cache_scales is None else FP8_CACHE
    options = replace(options, model_dtype=inputs.dtype)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        kernels = _for_rows(kernels, inputs, rows)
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


def _split_case(inputs: Inputs) -> Case:
    """Returns a case whose last rows see keys in two splits. It also has the norm and the gate that a GPU fuses."""
    head_dim = inputs.head_dim
    positions = inputs.index + _SPLIT_BOUNDARY + 6 - inputs.num_rows
    qkv = inputs.normal(inputs.num_rows, 10 * head_dim)
    rope = inputs.normal(_SPLIT_BOUNDARY + 6, 2, head_dim // 2).tanh()
    norm = HeadNorm(1 + 0.2 * inputs.normal(5, head_dim), 1e-6)
    table = torch.arange(_SPLIT_BOUNDARY // 8 + 16, device=inputs.device)[None] % 32
    earlier = inputs.normal(32, 1, 2, 8, head_dim).to(inputs.dtype)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        kernels = _for_rows(kernels, inputs, rows)
        cache = earlier.clone()
        for part in (slice(max(0, rows.start - 12), rows.start + 1), rows):
            metadata = Rows(positions[part].clone(), positions[part] * 0, table)
            y = kernels.fused_attention(
                qkv[part].clone(), cache, rope, metadata, 12, norm=norm, gate_column=6 * head_dim
            )
        return y

    return attention


def cases(inputs: Inputs) -> Cases:
    yield "attention", _case(inputs, 2, inputs.head_dim, inputs.head_dim // 2, 0, PLAIN_ATTENTION)
    if inputs.is_for_gpu:
        yield "split attention", _split_case(inputs)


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
        kernels = _for_rows(kernels, inputs, rows)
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
