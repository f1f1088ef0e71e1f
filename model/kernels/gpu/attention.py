"""Paged attention for a ragged batch: prefill, verification and decoding alike.

Keys come in tiles at fixed positions, and the tiles are dealt round to a fixed number of lanes. A lane runs an online
softmax over its tiles, and the lanes are merged in order. A tile or lane that a query cannot see changes none of its
bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import Rows
from .launch import launch
from .tiles import Tiles, tile_for

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is 0


@triton.jit
def _rotate_and_cache(
    qkv, cache, rope, positions, sequences, tables, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    """One row. Its queries are rotated in place."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    half: tl.constexpr = HEAD_DIM // 2
    heads, at = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(rope + position * HEAD_DIM + at, at < half, 0.0)
    sin = tl.load(rope + position * HEAD_DIM + half + at, at < half, 0.0)

    queries, is_query = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + at, (heads < HEADS) & (at < half)
    first, second = tl.load(queries, is_query, 0.0), tl.load(queries + half, is_query, 0.0)
    tl.debug_barrier()  # in a small tile, several threads hold each element, and all must read it before one writes
    tl.store(queries, first * cos - second * sin, is_query)
    tl.store(queries + half, second * cos + first * sin, is_query)

    dtype: tl.constexpr = cache.dtype.element_ty
    keys, is_key = queries + HEADS * HEAD_DIM, (heads < KV_HEADS) & (at < half)
    first, second = tl.load(keys, is_key, 0.0), tl.load(keys + half, is_key, 0.0)
    values = keys + KV_HEADS * HEAD_DIM
    low, high = tl.load(values, is_key, 0.0).to(dtype), tl.load(values + half, is_key, 0.0).to(dtype)
    # A zero weight would not hide an infinite value from the earlier rows of its tile. A mask does hide a key.
    is_finite = (tl.abs(low.to(tl.float32)) < float("inf")) & (tl.abs(high.to(tl.float32)) < float("inf"))
    block = tl.load(tables + tl.load(sequences + row) * table_width + position // BLOCK_SIZE)
    slot = cache + (((block * KV_HEADS + heads) * 2) * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + at
    tl.store(slot, tl.where(is_finite, first * cos - second * sin, float("nan")).to(dtype), is_key)
    tl.store(slot + half, (second * cos + first * sin).to(dtype), is_key)
    tl.store(slot + BLOCK_SIZE * HEAD_DIM, tl.where(is_finite, low, 0.0).to(dtype), is_key)
    tl.store(slot + BLOCK_SIZE * HEAD_DIM + half, tl.where(is_finite, high, 0.0).to(dtype), is_key)


@triton.jit
def _nothing_seen(QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """A softmax under way: its highest score, and on that scale the sums of its weights and of its weighted values."""
    weight = tl.full((QUERIES,), 0, tl.float32)
    return weight + _NO_SCORE, weight, tl.full((QUERIES, DIM_BLOCK), 0, tl.float32)


@triton.jit
def _merge(peak, weight, total, other_peak, other_weight, other_total):
    higher = tl.maximum(peak, other_peak)
    own, other = tl.exp(peak - higher), tl.exp(other_peak - higher)
    return higher, weight * own + other_weight * other, total * own[:, None] + other_total * other[:, None]


@triton.jit(do_not_specialize=["num_rows", "lanes_each", "window"])
def _attend(
    qkv, cache, positions, sequences, tables, y, peaks, weights, num_rows, table_width, window, lanes_each, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr, GROUP_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The grid is rows, key heads and lanes. Positions form tiles of SPAN, and a tile's first row computes all of it.

    A key head with more than GROUP_BLOCK query heads has a program for each GROUP_BLOCK of them.
    y: [lanes or 1, num_rows, HEADS, HEAD_DIM]; peaks and weights lack the last dimension.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    parts: tl.constexpr = (group + GROUP_BLOCK - 1) // GROUP_BLOCK
    row, kv_head, first_lane = tl.program_id(0).to(tl.int64), tl.program_id(1) // parts, tl.program_id(2)
    first, sequence = tl.load(positions + row).to(tl.int32), tl.load(sequences + row)
    continues = tl.load(sequences + row - 1, row > 0, -1) == sequence
    if (first < 0) | (continues & (first % SPAN != 0)):
        return

    places, dims = tl.arange(0, SPAN * GROUP_BLOCK), tl.arange(0, DIM_BLOCK)
    ahead = places // GROUP_BLOCK - first % SPAN
    member = tl.program_id(1) % parts * GROUP_BLOCK + places % GROUP_BLOCK
    rows, own, heads = row + ahead, first + ahead, kv_head * group + member
    is_query = (ahead >= 0) & (rows < num_rows) & (member < group)
    is_query &= (tl.load(sequences + rows, is_query, -1) == sequence) & (tl.load(positions + rows, is_query, -1) == own)
    is_dim, last = (dims < HEAD_DIM)[None, :], tl.max(tl.where(is_query, own, 0))
    queries = qkv + ((rows * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM)[:, None] + dims[None, :]
    q = tl.load(queries, is_query[:, None] & is_dim, 0.0).to(cache.dtype.element_ty)
    first_tile = tl.maximum(first - window + 1, 0) // KEYS

    peak, weight, total = _nothing_seen(SPAN * GROUP_BLOCK, DIM_BLOCK)
    for lane in range(first_lane, first_lane + lanes_each):
        lane_peak, lane_weight, lane_total = _nothing_seen(SPAN * GROUP_BLOCK, DIM_BLOCK)
        for tile in range(first_tile + (lane + LANES - first_tile % LANES) % LANES, last // KEYS + 1, LANES):
            at = tile * KEYS + tl.arange(0, KEYS)
            blocks = tl.load(tables + sequence * table_width + at // BLOCK_SIZE, at <= last, 0)
            slots = ((blocks * KV_HEADS + kv_head) * 2 * BLOCK_SIZE + at % BLOCK_SIZE) * HEAD_DIM
            keys, is_written = cache + slots[:, None] + dims[None, :], (at <= last)[:, None] & is_dim
            scores = tl.dot(q, tl.trans(tl.load(keys, is_written, 0.0)), input_precision="ieee") * scale
            distance = own[:, None] - at[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
            higher = tl.maximum(lane_peak, tl.max(scores, 1))
            fading, shares = tl.exp(lane_peak - higher), tl.exp(scores - higher[:, None])
            values = tl.load(keys + BLOCK_SIZE * HEAD_DIM, is_written, 0.0)
            lane_total = tl.dot(shares.to(values.dtype), values, lane_total * fading[:, None], input_precision="ieee")
            lane_peak, lane_weight = higher, lane_weight * fading + tl.sum(shares, 1)
        peak, weight, total = _merge(peak, weight, total, lane_peak, lane_weight, lane_total)

    outputs = (first_lane * num_rows + rows) * HEADS + heads
    if lanes_each == LANES:
        total /= weight[:, None]
    else:
        tl.store(peaks + outputs, peak, is_query)
        tl.store(weights + outputs, weight, is_query)
    tl.store(y + (outputs * HEAD_DIM)[:, None] + dims[None, :], total, is_query[:, None] & is_dim)


@triton.jit(do_not_specialize=["count"])
def _merge_lanes(
    peaks, weights, totals, y, count,
    HEAD_DIM: tl.constexpr, QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """`count` is rows times heads."""
    queries, dims = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)[None, :]
    is_query = queries < count
    is_inside = is_query[:, None] & (dims < HEAD_DIM)
    peak, weight, total = _nothing_seen(QUERIES, DIM_BLOCK)
    for lane in tl.static_range(LANES):
        at = lane * count + queries
        lane_peak, lane_weight = tl.load(peaks + at, is_query, 0.0), tl.load(weights + at, is_query, 1.0)
        lane_total = tl.load(totals + at[:, None] * HEAD_DIM + dims, is_inside, 0.0)
        peak, weight, total = _merge(peak, weight, total, lane_peak, lane_weight, lane_total)
    tl.store(y + queries[:, None] * HEAD_DIM + dims, total / weight[:, None], is_inside)


def attention(qkv: Tensor, cache: Tensor, rope: Tensor, rows: Rows, window: int, tiles: Tiles) -> Tensor:
    (num_rows, width), (_, kv_heads, _, block_size, head_dim) = qkv.shape, cache.shape
    heads, places = width // head_dim - 2 * kv_heads, (rows.positions, rows.sequences, rows.block_tables)
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "BLOCK_SIZE": block_size}
    dim_block, table_width = max(16, triton.next_power_of_2(head_dim)), rows.block_tables.stride(0)
    launch(
        _rotate_and_cache, (num_rows, triton.cdiv(heads, 8)), qkv, cache, rope, *places, table_width,
        **shape, HEADS_BLOCK=8, HALF_BLOCK=dim_block // 2,
    )  # fmt: skip

    tile, lanes, keys = tile_for(tiles.attention, num_rows), tiles.order.attention_lanes, tiles.order.attention_keys
    totals = peaks = weights = y = qkv.new_empty(num_rows, heads * head_dim)
    if tile.split:
        totals, peaks, weights = (qkv.new_empty(lanes, num_rows, heads * n) for n in (head_dim, 1, 1))
    group_block = min(triton.next_power_of_2(heads // kv_heads), tile.queries)
    grid = (num_rows, kv_heads * triton.cdiv(heads // kv_heads, group_block), lanes if tile.split else 1)
    launch(
        _attend, grid, qkv, cache, *places, totals, peaks, weights,
        num_rows, table_width, window or 2**30, 1 if tile.split else lanes, head_dim**-0.5,
        **shape, SPAN=tile.queries // group_block, GROUP_BLOCK=group_block, DIM_BLOCK=dim_block,
        KEYS=keys if dim_block <= 128 else max(16, keys // 2), LANES=lanes,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if tile.split:
        launch(
            _merge_lanes, (triton.cdiv(num_rows * heads, 8),), peaks, weights, totals, y, num_rows * heads,
            HEAD_DIM=head_dim, QUERIES=8, DIM_BLOCK=dim_block, LANES=lanes,
        )  # fmt: skip
    return y
