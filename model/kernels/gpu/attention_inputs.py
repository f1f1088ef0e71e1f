"""This is attention's first launch. It normalizes and rotates the heads, writes the cache, and plans the other two."""

import triton
import triton.language as tl

from .attention_plan import make_plan
from .cache_elements import to_cache


@triton.jit
def _load_heads(
    qkv, gains, eps, rope, heads, is_head,
    HEAD_DIM: tl.constexpr, NORMED_HEADS: tl.constexpr, PAIRS: tl.constexpr, HALF: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Returns some heads of a row, normalized and rotated. `qkv`, `gains` and `rope` point to that row's.

    The row's first NORMED_HEADS have a norm. For each i below PAIRS, feature i is rotated with feature i + HALF.
    """
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    is_feature = is_head & (dims < HEAD_DIM)
    features = heads * HEAD_DIM + dims
    x = tl.load(qkv + features, is_feature, 0.0)
    if gains is not None:
        is_normed = heads < NORMED_HEADS
        scale = tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps), 1.0)
        x = x * scale * tl.load(gains + features, is_feature & is_normed, 1.0)
    if PAIRS > 0:
        is_first = dims < HALF
        pairs = tl.where(is_first, dims, dims - HALF)
        is_rotated = (dims < PAIRS) | ((dims >= HALF) & (dims < HALF + PAIRS))
        partners = features + tl.where(is_first, HALF, -HALF)
        partner = tl.load(qkv + partners, is_head & is_rotated, 0.0)
        if gains is not None:
            partner = partner * scale * tl.load(gains + partners, is_head & is_rotated & is_normed, 1.0)
        cos = tl.load(rope + pairs, is_rotated, 0.0)
        sin = tl.load(rope + PAIRS + pairs, is_rotated, 0.0)
        x = tl.where(is_rotated, x * cos + partner * tl.where(is_first, -sin, sin), x)
    return x


# One variant serves every step and every tile, so the order of the norm's sum is always the same.
@triton.jit(do_not_specialize=["num_rows", "window", "max_tile_rows", "head_programs", "multiprocessors", "num_slots"])
def attention_inputs_kernel(
    qkv, gains, rope, query_scales, cache, cache_scales, spans, positions, sequences, tables, queries, plan,
    num_rows, row_stride, gains_stride, table_width, eps,
    window, max_tile_rows, split_keys, head_programs, multiprocessors, num_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    NORMED_HEADS: tl.constexpr, PAIRS: tl.constexpr, HALF: tl.constexpr, WRITES_CACHE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes a row's heads to `queries` and to the cache. The grid is (1 + rows, head blocks), and the first plans."""
    if tl.program_id(0) == 0:
        if HEADS > 0:  # noqa: SIM102 (Triton decides this condition as it compiles)
            if tl.program_id(1) == 0:
                make_plan(
                    plan, positions, sequences, spans, num_rows, window, max_tile_rows, split_keys, head_programs,
                    multiprocessors, num_slots,
                )  # fmt: skip
        return
    row = tl.program_id(0).to(tl.int64) - 1
    position = tl.load(positions + row)
    if position < 0:
        return
    qkv += row * row_stride
    rope += position * 2 * PAIRS
    if gains is not None:
        gains += row * gains_stride
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]

    if HEADS > 0:
        q = _load_heads(qkv, gains, eps, rope, heads, heads < HEADS, HEAD_DIM, NORMED_HEADS, PAIRS, HALF, DIM_BLOCK)
        if query_scales is not None:
            q *= tl.load(query_scales + position)
        tl.store(queries + (row * HEADS + heads) * HEAD_DIM + dims, q, (heads < HEADS) & (dims < HEAD_DIM))

    if WRITES_CACHE:  # noqa: SIM102
        if tl.program_id(1) * HEADS_BLOCK < KV_HEADS:
            dtype: tl.constexpr = cache.dtype.element_ty
            is_head = heads < KV_HEADS
            keys = _load_heads(
                qkv, gains, eps, rope, HEADS + heads, is_head, HEAD_DIM, NORMED_HEADS, PAIRS, HALF, DIM_BLOCK
            )
            values = _load_heads(
                qkv, gains, eps, rope, HEADS + KV_HEADS + heads, is_head, HEAD_DIM, NORMED_HEADS, 0, HALF, DIM_BLOCK
            )
            key_scales = None
            value_scales = None
            if cache_scales is not None:
                key_scales = tl.load(cache_scales + 2 * heads, is_head, 1.0)
                value_scales = tl.load(cache_scales + 2 * heads + 1, is_head, 1.0)
            elements = to_cache(values, value_scales, dtype)
            # An infinite value would corrupt the earlier rows of its tile, since 0 * inf is NaN. So it is cached as
            # zero, and its key as NaN: the causal mask hides that key from earlier rows, and later rows become NaN.
            is_finite = tl.abs(elements.to(tl.float32)) < float("inf") if cache_scales is None else elements != 0x7F
            keys = tl.where(tl.min(is_finite.to(tl.int32), 1)[:, None] > 0, keys, float("nan"))
            block = tl.load(tables + tl.load(sequences + row) * table_width + position // BLOCK_SIZE)
            targets = cache + ((block * KV_HEADS + heads) * 2 * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dims
            is_feature = is_head & (dims < HEAD_DIM)
            tl.store(targets, to_cache(keys, key_scales, dtype), is_feature)
            tl.store(targets + BLOCK_SIZE * HEAD_DIM, tl.where(is_finite, elements, 0).to(dtype), is_feature)
