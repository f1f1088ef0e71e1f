"""This part of the stage `shapes` checks attention over a long context.

Prefill, decoding and verification must agree bit for bit, and all must be close to a float64 answer.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...core.model_spec import AttentionSpec, ModelSpec
from ...model.kernels.operands import FP8_CACHE, AttentionOptions, Rows
from ...model.kernels.reference import Kernels
from ...model.kernels.reference.attention import from_cache, to_cache
from ...model.layers.rotary import query_scales, rope_table
from .. import models
from .comparing import check_close, check_equal, in_graph
from .scale import BLOCK_SIZE
from .stage import Stage

_VERIFIED_ROWS = 9  # A verification step has the last token and eight draft tokens.


def attend(
    kernels: Kernels,
    spec: AttentionSpec,
    qkv: Tensor,
    cache: Tensor,
    rope: Tensor,
    rows: Rows,
    options: AttentionOptions,
) -> Tensor:
    """Returns a layer's attention. If the layer shares a cache, a first call stands in for the layer that writes it."""
    y = kernels.fused_attention(qkv.clone(), cache, rope, rows, spec.window, options)
    if spec.kv_source is None:
        return y
    queries = qkv[:, : spec.num_heads * spec.head_dim].clone()
    return kernels.fused_attention(queries, cache, rope, rows, spec.window, replace(options, writes_cache=False))


def kernel_options(
    spec: AttentionSpec, length: int, device: torch.device, dtype: torch.dtype, fp8: bool
) -> AttentionOptions:
    """Returns the kernel's options for a layer, with made-up sinks and made-up scales for an fp8 cache."""
    cache_scales = torch.logspace(-2, 0.5, 2 * spec.num_kv_heads, device=device).view(-1, 2)
    return AttentionOptions(
        scale=spec.scale,
        rotary_dim=spec.rope.rotary_dim if spec.rope else None,
        query_scales=query_scales(spec.query_scaling, length).to(device) if spec.query_scaling else None,
        sinks=torch.linspace(-2, 4, spec.num_heads, device=device) if spec.has_sinks else None,
        cache_scales=cache_scales if fp8 else None,
        model_dtype=dtype,
    )


class _Sequence:
    """A sequence of random queries, keys and values. Its blocks are shuffled, and start beyond `min_pool_elements`."""

    def __init__(self, stage: Stage, spec: AttentionSpec, qkv: Tensor, fp8: bool, min_pool_elements: int = 0) -> None:
        self._stage = stage
        self._spec = spec
        self._qkv = qkv
        self._rope = rope_table(spec, len(qkv)).to(stage.device)
        self._options = kernel_options(spec, len(qkv), stage.device, stage.dtype, fp8)
        block = torch.Size((spec.num_kv_heads, 2, BLOCK_SIZE, spec.head_dim))
        first = -(-min_pool_elements // block.numel())
        count = -(-len(qkv) // BLOCK_SIZE)
        self._cache = stage.kernels.empty((first + count, *block), FP8_CACHE if fp8 else stage.dtype)
        self._cache[first:].fill_(torch.nan)  # Reading a slot before it is written then gives NaN.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self._table = (first + order[None]).to(stage.device)

    def attend(self, start: int, stop: int) -> Tensor:
        positions = torch.arange(start, stop, device=self._stage.device)
        rows = Rows(positions, torch.zeros_like(positions), self._table)
        qkv = self._qkv[start:stop]
        return attend(self._stage.kernels, self._spec, qkv, self._cache, self._rope, rows, self._options)

    def prefill(self) -> Tensor:
        length = len(self._qkv)
        chunk = self._stage.scale.step_tokens
        return torch.cat([self.attend(start, min(length, start + chunk)) for start in range(0, length, chunk)])

    def exact(self, position: int) -> Tensor:
        """Returns one position's attention output, computed in float64."""
        spec = self._spec
        options = self._options
        seen = slice(max(0, position + 1 - spec.window) if spec.window else 0, position + 1)
        heads = self._qkv[seen].unflatten(1, (-1, spec.head_dim))
        queries, keys, values = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        first = torch.arange(self._rope.shape[2], device=heads.device)
        second = first + (options.rotary_dim or spec.head_dim) // 2

        def rotated(x: Tensor, rope: Tensor) -> Tensor:
            cos, sin = rope.to(x.dtype)[:, None].unbind(2)
            pairs = [x[..., first] * cos - x[..., second] * sin, x[..., second] * cos + x[..., first] * sin]
            return x.index_copy(2, torch.cat([first, second]), torch.cat(pairs, dim=2))

        query = rotated(queries[-1:].double(), self._rope[position : position + 1])
        if options.cache_scales is None:
            keys = rotated(keys.double(), self._rope[seen])
        else:  # These keys are rotated in float32, as the kernels' are, so that they round to the same codes.
            cached = to_cache(torch.stack([rotated(keys, self._rope[seen]), values], dim=2), FP8_CACHE, options)
            keys, values = from_cache(cached, options).double().unbind(2)
        scores = torch.einsum("kgd,tkd->kgt", query.view(spec.num_kv_heads, -1, spec.head_dim), keys)
        scores *= spec.scale or spec.head_dim**-0.5
        if options.query_scales is not None:
            scores *= options.query_scales[position]
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.view(spec.num_kv_heads, -1, 1)], dim=2)
        return torch.einsum("kgt,tkd->kgd", scores.softmax(dim=2)[..., : len(values)], values.double()).flatten()


def check_long_context(stage: Stage, spec: ModelSpec, name: str) -> None:
    _check_attention(stage, models.attention_of(spec), name, stage.scale.long_context)


def check_attention_variants(stage: Stage) -> None:
    # Three steps reach past every window, and Llama's checks already cover a long context.
    length = min(stage.scale.long_context, 3 * stage.scale.step_tokens)
    for name, spec in stage.scale.attention_variants.items():
        _check_attention(stage, spec, name, length)
    for name, spec in stage.scale.fp8_attention.items():
        _check_attention(stage, spec, name, length, fp8=True)


def _check_attention(stage: Stage, spec: AttentionSpec, name: str, length: int, fp8: bool = False) -> None:
    scale = stage.scale
    with stage.attempt(name):
        qkv = stage.normal(length, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim).float()
        sequence = _Sequence(stage, spec, qkv, fp8)
        prefilled = sequence.prefill()
        positions = [0, scale.short_context - 1, 63, 64, scale.step_tokens, length - _VERIFIED_ROWS, length - 1]
        with stage.check(f"{name} against float64, up to {length} tokens") as details:
            exact = torch.stack([sequence.exact(position) for position in positions])
            details["error"] = check_close(prefilled[positions], exact, stage.dtype)

        steps = [(start, min(length, start + count)) for start in positions for count in (1, _VERIFIED_ROWS)]
        with stage.check(f"{name} has the same bits in prefill, decoding and verification"):
            for start, stop in steps + [(length - count, length) for count in scale.row_counts]:
                check_equal(sequence.attend(start, stop), prefilled[start:stop], f"positions {start} to {stop - 1}")
        with stage.check(f"{name} has the same bits in a graph"):
            for start, stop in steps[-3:]:
                replayed = in_graph(stage, partial(sequence.attend, start, stop))
                check_equal(replayed, prefilled[start:stop], f"positions {start} to {stop - 1}")

        with stage.check(f"{name} has the same bits beyond element {scale.pool_elements} of a pool"):
            end = scale.step_tokens
            high = _Sequence(stage, spec, qkv[:end], fp8, scale.pool_elements)
            check_equal(high.prefill(), prefilled[:end], "prefill")
            check_equal(high.attend(end - 1, end), prefilled[end - 1 : end], "decoding")
