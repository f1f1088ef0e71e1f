"""The reference kernel of paged attention."""

import torch
from torch import Tensor

from ....core.model_spec import SIGMOID
from ..operands import FP8_CACHE, PLAIN_ATTENTION, AttentionOptions, HeadNorm, Rows
from .base import SCRATCH_ELEMENTS, tree_sum
from .rowwise import RowwiseKernels


class AttentionKernels(RowwiseKernels):
    def fused_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rope: Tensor,
        rows: Rows,
        window: int,
        options: AttentionOptions = PLAIN_ATTENTION,
        norm: HeadNorm | None = None,
        gate_column: int | None = None,
    ) -> Tensor:
        """Normalizes the heads, runs `attention`, and applies the output gate, whose columns are the last of qkv.

        The result is the output projection's input, so a back end may round it to `options.model_dtype`.
        """
        if norm is not None:
            self.apply_head_norm(qkv, norm)
        if gate_column is None:
            return self.attention(qkv, cache, rope, rows, window, options)
        qkv, gates = qkv.tensor_split([gate_column], dim=1)
        return self.gate(gates, self.attention(qkv, cache, rope, rows, window, options), SIGMOID)

    def apply_head_norm(self, x: Tensor, norm: HeadNorm) -> None:
        """Normalizes the first heads of each row in place, with the gains that belong to that row."""
        replaced = [(gains, rows, x[rows]) for gains, rows in norm.replaced]
        self.norm_heads(x, norm.gains, norm.eps)
        for gains, rows, inputs in replaced:
            self.norm_heads(inputs, gains, norm.eps)
            x[rows] = inputs

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rope: Tensor,
        rows: Rows,
        window: int,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        """Applies RoPE, writes keys and values to the paged cache, and returns causal attention. It may overwrite qkv.

        qkv: [num_rows, (num_heads + 2 * num_kv_heads) * head_dim], which may be some columns of a wider tensor
        cache: [num_blocks, num_kv_heads, 2, block_size, head_dim]; a back end may order the last two as it likes
        rope: [max_positions, 2, num_pairs], cosines then sines; the features beyond these pairs are not rotated
        window: the length of the sliding window, or 0 for full attention

        With `rows.spans`, a row may also attend to later rows of the batch. A qkv without query heads is only cached.
        An fp8 cache rounds to nearest and saturates, and a row attends to its own key and value as they were cached.
        A block that lies before the windows of all its sequence's rows is never read, so its entry may be stale.
        """
        _, kv_heads, _, block_size, head_dim = cache.shape
        num_heads = options.num_heads(qkv, cache)
        heads = qkv.unflatten(1, (-1, head_dim))
        rotated = _rotate(heads[:, : num_heads + kv_heads], rope[rows.positions], options.rotary_dim or head_dim)
        if options.writes_cache:
            keys_values = torch.stack([rotated[:, num_heads:], heads[:, -kv_heads:]], dim=2)
            blocks = rows.block_tables[rows.sequences, rows.positions // block_size]
            cache[blocks, :, :, rows.positions % block_size] = to_cache(keys_values, cache.dtype, options)
        if num_heads == 0:
            return qkv.new_empty(len(qkv), 0)

        queries = rotated[:, :num_heads].unflatten(1, (kv_heads, -1))  # [num_rows, num_kv_heads, group, head_dim]
        if options.query_scales is not None:
            queries = queries * options.query_scales[rows.positions, None, None, None]
        spans = _causal_spans(rows.positions, window) if rows.spans is None else rows.spans
        size = max(1, SCRATCH_ELEMENTS // (queries[0].numel() * _longest(spans)))
        chunks = zip(queries.split(size), spans.split(size), rows.sequences.split(size), strict=True)
        return torch.cat([_attend(q, cache, own, rows.block_tables[ids], options) for q, own, ids in chunks])


def to_cache(keys_values: Tensor, dtype: torch.dtype, options: AttentionOptions) -> Tensor:
    """Rounds [..., num_kv_heads, 2, head_dim] to the elements of a cache of this dtype."""
    if options.cache_scales is not None:
        largest = torch.finfo(FP8_CACHE).max
        keys_values = (keys_values / options.cache_scales[..., None]).clamp(-largest, largest)
    return keys_values.to(dtype)


def from_cache(elements: Tensor, options: AttentionOptions) -> Tensor:
    """Returns the keys and values that a cache's elements stand for, in float32."""
    return elements.float() if options.cache_scales is None else elements.float() * options.cache_scales[..., None]


def _rotate(heads: Tensor, rope: Tensor, rotary_dim: int) -> Tensor:
    cos, sin = rope[:, None].unbind(2)
    first = slice(0, rope.shape[2])
    second = slice(rotary_dim // 2, rotary_dim // 2 + rope.shape[2])
    rotated = heads.clone()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated


def _causal_spans(positions: Tensor, window: int) -> Tensor:
    first = (positions + 1 - window).clamp(min=0) if window else torch.zeros_like(positions)
    return torch.stack([first, positions], dim=1)


def _longest(spans: Tensor) -> int:
    return int(spans.diff().max()) + 1


def _attend(queries: Tensor, cache: Tensor, spans: Tensor, block_tables: Tensor, options: AttentionOptions) -> Tensor:
    _, kv_heads, _, block_size, head_dim = cache.shape
    first, last = spans.split(1, dim=1)
    # Each row's context starts with its own span. A short one is padded with its last position, which is masked.
    context = first + torch.arange(_longest(spans), device=cache.device)
    masked = (context > last)[:, :, None, None]
    context = context.minimum(last)
    gathered = from_cache(cache[block_tables.gather(1, context // block_size), :, :, context % block_size], options)
    keys, values = gathered.masked_fill_(masked[..., None], 0.0)[:, :, :, :, None].unbind(3)
    scale = options.scale or head_dim**-0.5
    scores = tree_sum(keys * queries[:, None]) * scale  # [num_rows, context, num_kv_heads, group]
    scores.masked_fill_(masked, -torch.inf)
    highest = scores.amax(dim=1)
    weights = (scores - highest[:, None]).exp()
    totals = tree_sum(weights, dim=1)
    if options.sinks is not None:
        totals = totals + (options.sinks.view(kv_heads, -1) - highest).exp()
    return (tree_sum(weights[..., None] * values, dim=1) / totals[..., None]).flatten(1)
