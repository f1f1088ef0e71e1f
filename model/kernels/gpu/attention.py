"""These kernels compute paged attention for a ragged batch, which may mix prefill, verification and decoding.

Keys are read in tiles at fixed positions, and the tiles go round-robin to a fixed number of *lanes*, which are like
flash-decoding's KV splits. Each lane runs an online softmax over its tiles, and the lanes are merged in order. A tile
or lane that a query cannot see changes none of that query's bits, which makes the result batch-invariant.

An fp8 cache is passed as bytes and converted with integer instructions, because Triton has no e4m3 type on the A100.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import AttentionOptions, Rows, row_stride
from .launch import launch
from .tiles import Tiles

_NO_SCORE = tl.constexpr(-1e30)  # This score is finite, so that subtracting it from itself gives 0 and not NaN.
_E4M3_PER_HALF = tl.constexpr(256.0)  # An e4m3 number is this multiple of the float16 with its exponent and mantissa.


@triton.jit
def _to_cache(x, scales, dtype: tl.constexpr):
    """Rounds float32 to a cache's elements. With `scales`, those are the e4m3 codes of x / scales, which saturate."""
    if scales is None:
        elements = x.to(dtype)
    else:
        scaled = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
        magnitude = tl.minimum(tl.abs(scaled), 448.0)
        power = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
        # Floats from 2^20 times this power on are as far apart as e4m3's numbers are here, so the sum rounds.
        offset = power + (20 << 23)
        steps = (magnitude + offset.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - offset
        codes = ((power >> 20) - (121 << 3) + steps) | (scaled.to(tl.int32, bitcast=True) >> 24 & 0x80)
        elements = tl.where(x != x, 0x7F, codes).to(dtype)
    return elements


@triton.jit
def _load_cached(pointers, mask, dtype: tl.constexpr):
    """Loads a cache's elements in `dtype`. Those of an fp8 cache come divided by _E4M3_PER_HALF."""
    elements = tl.load(pointers, mask, 0)
    if elements.dtype == tl.int8:
        # The shift leaves a copy of the sign in the exponent's top bit. That bit must be set only for NaN, which is
        # the one code whose increment carries into it.
        shifted = elements.to(tl.int16) << 7
        elements = (shifted ^ ((shifted + 0x80) & 0x4000)).to(tl.float16, bitcast=True).to(dtype)
    return elements


@triton.jit
def _rope_and_cache_kernel(
    qkv, cache, cache_scales, rope, positions, sequences, tables, row_stride, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, HALF: tl.constexpr, WRITES_CACHE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, PAIRS_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotates a row's queries in place, and caches its rotated keys and its values. The grid is (rows, head blocks).

    For each i below PAIRS, feature i is rotated with feature i + HALF.
    """
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]
    pairs = tl.arange(0, PAIRS_BLOCK)[None, :]
    cos = tl.load(rope + position * 2 * PAIRS + pairs, pairs < PAIRS, 0.0)
    sin = tl.load(rope + position * 2 * PAIRS + PAIRS + pairs, pairs < PAIRS, 0.0)

    queries = qkv + row * row_stride + heads * HEAD_DIM
    is_pair = (heads < HEADS) & (pairs < PAIRS)
    first, second = tl.load(queries + pairs, is_pair, 0.0), tl.load(queries + HALF + pairs, is_pair, 0.0)
    tl.debug_barrier()  # In a small tile, several threads hold each element, and all must read it before one writes.
    tl.store(queries + pairs, first * cos - second * sin, is_pair)
    tl.store(queries + HALF + pairs, second * cos + first * sin, is_pair)

    if WRITES_CACHE:
        dtype: tl.constexpr = cache.dtype.element_ty
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        keys = queries + HEADS * HEAD_DIM
        is_feature = (heads < KV_HEADS) & (dims < HEAD_DIM)
        key_scales = None
        value_scales = None
        if cache_scales is not None:
            key_scales = tl.load(cache_scales + 2 * heads, heads < KV_HEADS, 1.0)
            value_scales = tl.load(cache_scales + 2 * heads + 1, heads < KV_HEADS, 1.0)
        values = _to_cache(tl.load(keys + KV_HEADS * HEAD_DIM + dims, is_feature, 0.0), value_scales, dtype)
        block = tl.load(tables + tl.load(sequences + row) * table_width + position // BLOCK_SIZE)
        slot = cache + (((block * KV_HEADS + heads) * 2) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM
        # An infinite value would corrupt the earlier rows of its tile, since 0 * inf is NaN. So it is cached as zero,
        # and its key as NaN: the causal mask hides that key from earlier rows, and later rows still become NaN.
        is_finite = tl.abs(values.to(tl.float32)) < float("inf") if cache_scales is None else values != 0x7F
        has_finite_values = tl.min(is_finite.to(tl.int32), 1)[:, None] > 0
        tl.store(slot + BLOCK_SIZE * HEAD_DIM + dims, tl.where(is_finite, values, 0).to(dtype), is_feature)

        is_pair = (heads < KV_HEADS) & (pairs < PAIRS)
        first, second = tl.load(keys + pairs, is_pair, 0.0), tl.load(keys + HALF + pairs, is_pair, 0.0)
        rotated = tl.where(has_finite_values, first * cos - second * sin, float("nan"))
        tl.store(slot + pairs, _to_cache(rotated, key_scales, dtype), is_pair)
        tl.store(slot + HALF + pairs, _to_cache(second * cos + first * sin, key_scales, dtype), is_pair)
        if 2 * PAIRS < HEAD_DIM:
            is_unrotated = is_feature & (dims >= PAIRS) & ((dims < HALF) | (dims >= HALF + PAIRS))
            unrotated = tl.where(has_finite_values, tl.load(keys + dims, is_unrotated, 0.0), float("nan"))
            tl.store(slot + dims, _to_cache(unrotated, key_scales, dtype), is_unrotated)


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """Returns an online softmax's state before any key: its maximum score, sum of exponentials and weighted values."""
    exp_sum = tl.full((QUERIES,), 0, tl.float32)
    return exp_sum + _NO_SCORE, exp_sum, tl.full((QUERIES, DIM_BLOCK), 0, tl.float32)


@triton.jit
def _merge_softmax(max_score, exp_sum, acc, other_max, other_sum, other_acc):
    """Merges two online softmax states, by rescaling both to the higher maximum."""
    new_max = tl.maximum(max_score, other_max)
    scale = tl.exp(max_score - new_max)
    other_scale = tl.exp(other_max - new_max)
    return new_max, exp_sum * scale + other_sum * other_scale, acc * scale[:, None] + other_acc * other_scale[:, None]


@triton.jit(do_not_specialize=["num_rows", "lanes_per_program", "window"])
def _attention_kernel(
    qkv, cache, cache_scales, query_scales, sinks, spans, positions, sequences, tables, y, maxima, exp_sums,
    num_rows, row_stride, table_width, window, lanes_per_program, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr, GROUP_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr,
    FP8_AS: tl.constexpr,
):  # fmt: skip
    """Computes attention for one tile of queries. The grid is (rows, KV heads, lanes).

    A sequence's positions form aligned tiles of SPAN. The program of a tile's first row in the batch computes the whole
    tile, and the other rows' programs return at once. A KV head has one program for each GROUP_BLOCK of query heads.

    FP8_AS: the dtype in which an fp8 cache is multiplied
    y: [lanes or 1, num_rows, HEADS, HEAD_DIM]; `maxima` and `exp_sums` lack the last dimension.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    parts: tl.constexpr = (group + GROUP_BLOCK - 1) // GROUP_BLOCK
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1) // parts
    first_lane = tl.program_id(2)
    first = tl.load(positions + row).to(tl.int32)
    sequence = tl.load(sequences + row)
    continues = tl.load(sequences + row - 1, row > 0, -1) == sequence
    if (first < 0) | (continues & (first % SPAN != 0)):
        return

    in_tile = tl.arange(0, SPAN * GROUP_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)
    row_offsets = in_tile // GROUP_BLOCK - first % SPAN
    group_index = tl.program_id(1) % parts * GROUP_BLOCK + in_tile % GROUP_BLOCK
    rows = row + row_offsets
    q_pos = first + row_offsets
    heads = kv_head * group + group_index
    is_query = (row_offsets >= 0) & (rows < num_rows) & (group_index < group)
    in_sequence = tl.load(sequences + rows, is_query, -1) == sequence
    is_query &= in_sequence & (tl.load(positions + rows, is_query, -1) == q_pos)
    is_dim = (dims < HEAD_DIM)[None, :]
    q = tl.load(qkv + (rows * row_stride + heads * HEAD_DIM)[:, None] + dims[None, :], is_query[:, None] & is_dim, 0.0)
    if query_scales is not None:
        q *= tl.load(query_scales + q_pos, is_query, 0.0)[:, None]
    if cache_scales is None:
        q = q.to(cache.dtype.element_ty)
    else:
        q = q.to(FP8_AS)
        scale *= _E4M3_PER_HALF * tl.load(cache_scales + 2 * kv_head)
    if spans is None:
        earliest = tl.maximum(first - window + 1, 0)
        last = tl.max(tl.where(is_query, q_pos, 0))
    else:
        span_firsts = tl.load(spans + 2 * rows, is_query, 0).to(tl.int32)
        span_lasts = tl.load(spans + 2 * rows + 1, is_query, 0).to(tl.int32)
        earliest = tl.load(spans + 2 * row).to(tl.int32)
        last = tl.max(span_lasts)
    first_tile = earliest // KEYS

    max_score, exp_sum, acc = _empty_softmax(SPAN * GROUP_BLOCK, DIM_BLOCK)
    for lane in range(first_lane, first_lane + lanes_per_program):
        lane_max, lane_sum, lane_acc = _empty_softmax(SPAN * GROUP_BLOCK, DIM_BLOCK)
        for tile in range(first_tile + (lane + LANES - first_tile % LANES) % LANES, last // KEYS + 1, LANES):
            k_pos = tile * KEYS + tl.arange(0, KEYS)
            is_seen = (k_pos >= earliest) & (k_pos <= last)  # The other slots may hold anything, even NaN.
            blocks = tl.load(tables + sequence * table_width + k_pos // BLOCK_SIZE, is_seen, 0)
            slots = ((blocks * KV_HEADS + kv_head) * 2 * BLOCK_SIZE + k_pos % BLOCK_SIZE) * HEAD_DIM
            keys = cache + slots[:, None] + dims[None, :]
            is_written = is_seen[:, None] & is_dim
            scores = tl.dot(q, tl.trans(_load_cached(keys, is_written, q.dtype)), input_precision="ieee") * scale
            if spans is None:
                distance = q_pos[:, None] - k_pos[None, :]
                is_visible = (distance >= 0) & (distance < window)
            else:
                is_visible = (k_pos[None, :] >= span_firsts[:, None]) & (k_pos[None, :] <= span_lasts[:, None])
            scores = tl.where(is_visible, scores, -float("inf"))
            new_max = tl.maximum(lane_max, tl.max(scores, 1))
            rescale = tl.exp(lane_max - new_max)
            probs = tl.exp(scores - new_max[:, None])
            values = _load_cached(keys + BLOCK_SIZE * HEAD_DIM, is_written, q.dtype)
            lane_acc = tl.dot(probs.to(values.dtype), values, lane_acc * rescale[:, None], input_precision="ieee")
            lane_sum = lane_sum * rescale + tl.sum(probs, 1)
            lane_max = new_max
        if cache_scales is not None:
            lane_acc *= _E4M3_PER_HALF * tl.load(cache_scales + 2 * kv_head + 1)
        max_score, exp_sum, acc = _merge_softmax(max_score, exp_sum, acc, lane_max, lane_sum, lane_acc)

    outputs = (first_lane * num_rows + rows) * HEADS + heads
    if lanes_per_program == LANES:
        if sinks is not None:
            exp_sum += tl.exp(tl.load(sinks + heads, is_query, 0.0) - max_score)
        acc /= exp_sum[:, None]
    else:
        tl.store(maxima + outputs, max_score, is_query)
        tl.store(exp_sums + outputs, exp_sum, is_query)
    tl.store(y + (outputs * HEAD_DIM)[:, None] + dims[None, :], acc, is_query[:, None] & is_dim)


@triton.jit(do_not_specialize=["count"])
def _merge_lanes_kernel(
    maxima, exp_sums, accs, sinks, y, count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Merges the lanes of a split launch, in the order that an unsplit program uses. `count` is rows times heads."""
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    is_query = queries < count
    is_inside = is_query[:, None] & (dims < HEAD_DIM)
    max_score, exp_sum, acc = _empty_softmax(QUERIES, DIM_BLOCK)
    for lane in tl.static_range(LANES):
        index = lane * count + queries
        lane_max = tl.load(maxima + index, is_query, 0.0)
        lane_sum = tl.load(exp_sums + index, is_query, 1.0)
        lane_acc = tl.load(accs + index[:, None] * HEAD_DIM + dims, is_inside, 0.0)
        max_score, exp_sum, acc = _merge_softmax(max_score, exp_sum, acc, lane_max, lane_sum, lane_acc)
    if sinks is not None:
        exp_sum += tl.exp(tl.load(sinks + queries % HEADS) - max_score)
    tl.store(y + queries[:, None] * HEAD_DIM + dims, acc / exp_sum[:, None], is_inside)


def attention(
    qkv: Tensor, cache: Tensor, rope: Tensor, rows: Rows, window: int, options: AttentionOptions, tiles: Tiles
) -> Tensor:
    """Implements `Kernels.attention`, whose docstring gives the shapes."""
    num_rows = len(qkv)
    _, kv_heads, _, block_size, head_dim = cache.shape
    heads = options.num_heads(qkv, cache)
    cached = (cache if options.cache_scales is None else cache.view(torch.int8), options.cache_scales)
    metadata = (rows.positions, rows.sequences, rows.block_tables)
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "BLOCK_SIZE": block_size}
    dim_block = max(16, triton.next_power_of_2(head_dim))
    strides = (row_stride(qkv), rows.block_tables.stride(0))
    pairs = rope.shape[2]
    launch(
        _rope_and_cache_kernel, (num_rows, triton.cdiv(heads or kv_heads, 8)), qkv, *cached, rope, *metadata, *strides,
        **shape, PAIRS=pairs, HALF=(options.rotary_dim or head_dim) // 2, WRITES_CACHE=options.writes_cache,
        HEADS_BLOCK=8, PAIRS_BLOCK=max(8, triton.next_power_of_2(pairs)), DIM_BLOCK=dim_block,
    )  # fmt: skip
    if heads == 0:
        return qkv.new_empty(num_rows, 0)

    tile, keys = tiles.for_attention(num_rows, head_dim)
    lanes = tiles.order.attention_lanes
    accs = maxima = exp_sums = y = qkv.new_empty(num_rows, heads * head_dim)
    if tile.split:
        accs, maxima, exp_sums = (qkv.new_empty(lanes, num_rows, heads * n) for n in (head_dim, 1, 1))
    group_block = min(triton.next_power_of_2(heads // kv_heads), tile.queries)
    grid = (num_rows, kv_heads * triton.cdiv(heads // kv_heads, group_block), lanes if tile.split else 1)
    launch(
        _attention_kernel, grid, qkv, *cached, options.query_scales, options.sinks, rows.spans, *metadata,
        accs, maxima, exp_sums, num_rows, *strides, window or 2**30, 1 if tile.split else lanes,
        float(options.scale or head_dim**-0.5),
        **shape, SPAN=tile.queries // group_block, GROUP_BLOCK=group_block, DIM_BLOCK=dim_block,
        KEYS=keys, LANES=lanes, FP8_AS=tl.float32 if options.model_dtype is torch.float32 else tl.float16,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if tile.split:
        launch(
            _merge_lanes_kernel, (triton.cdiv(num_rows * heads, 8),), maxima, exp_sums, accs, options.sinks, y,
            num_rows * heads, HEADS=heads, HEAD_DIM=head_dim, QUERIES=8, DIM_BLOCK=dim_block, LANES=lanes,
        )  # fmt: skip
    return y
