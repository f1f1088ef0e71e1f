"""These kernels compute paged attention for a ragged batch, which may mix prefill, verification and decoding.

The keys are cut into splits of a fixed length at absolute positions, like flash-decoding's. Each split has an online
softmax of its own, and the splits are merged in order. One program may do all that, or each split may get a program
and a last launch merge them: attention_plan.py decides for each sequence. The arithmetic is the same either way, and
keys that a query cannot see change none of its bits, which makes the result batch-invariant.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import AttentionOptions, HeadNorm, Rows, row_stride
from .attention_inputs import attention_inputs_kernel
from .attention_plan import (
    FIRST_ROW,
    FIRST_SLOT,
    ITEMS_END,
    NUM_FIELDS,
    NUM_SPLITS,
    TILE_ROWS,
    row_of_item,
    visible_range,
)
from .cache_elements import E4M3_PER_HALF, load_cached
from .launch import MAX_REGISTERS, launch
from .tiles import Tiles

WORKSPACE_BYTES = 2**27  # The splits' results take at most this. A tile that finds no room there is not split.
_PROGRAMS_PER_MULTIPROCESSOR = 16  # A launch with more work than this gives each program several items.
_ROW_FEATURES = 1024  # The first and the last launch give a program about this many of a row's features.

_NO_SCORE = tl.constexpr(-1e30)  # This score is finite, so that subtracting it from itself gives 0 and not NaN.
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are multiplied by this, so that the softmax can use powers of two.
_MERGED_TOGETHER = tl.constexpr(8)  # The last launch has the loads of this many splits in flight.


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """Returns an online softmax's state before any key: its maximum score, sum of exponentials and weighted values."""
    exp_sum = tl.full((QUERIES,), 0, tl.float32)
    return exp_sum + _NO_SCORE, exp_sum, tl.full((QUERIES, DIM_BLOCK), 0, tl.float32)


@triton.jit
def _merge_softmax(max_score, exp_sum, acc, other_max, other_sum, other_acc):
    """Merges two online softmax states, by rescaling both to the higher maximum."""
    new_max = tl.maximum(max_score, other_max)
    scale = tl.exp2(max_score - new_max)
    other_scale = tl.exp2(other_max - new_max)
    return new_max, exp_sum * scale + other_sum * other_scale, acc * scale[:, None] + other_acc * other_scale[:, None]


@triton.jit
def _sum_in_any_order(probs):
    """Sums each row of numbers between 0 and 1 as integers, since a float sum's order would depend on the tile.

    Adding 1 rounds each to a multiple of 2^-23, and leaves that multiple in the mantissa.
    """
    tl.static_assert(probs.shape[1] < 256)
    return tl.sum((probs + 1.0).to(tl.int32, bitcast=True) - 0x3F800000, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _queries_of_tile(plan, row, num_rows, GROUP: tl.constexpr, TILE_HEADS: tl.constexpr, QUERIES: tl.constexpr):
    """Returns the row and the head of each of this program's queries, and which of them exist."""
    # The volatile load makes a second call compute all this again. Kept in registers during the loops, it would spill.
    first_row = tl.load(plan + FIRST_ROW * num_rows + row, volatile=True)
    parts: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    index = first_row * TILE_HEADS + tl.arange(0, QUERIES)
    rows = index // TILE_HEADS
    in_group = tl.program_id(0) % parts * TILE_HEADS + index % TILE_HEADS
    is_query = (rows < first_row + tl.load(plan + TILE_ROWS * num_rows + row)) & (in_group < GROUP)
    return rows, tl.program_id(0) // parts * GROUP + in_group, is_query


@triton.jit
def _attend_to_split(
    q, firsts, lasts, cache, table, start, stop, earliest, common_first, common_last, latest, scale,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Returns the softmax state of some queries over the keys from `start` to `stop`, in one KV head's `cache`.

    Each query sees the positions from its entry in `firsts` to that in `lasts`, all within `earliest` and `latest`.
    Every query sees those from `common_first` to `common_last`, which therefore need no mask.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    offsets = tl.arange(0, KEYS)
    max_score, exp_sum, acc = _empty_softmax(q.shape[0], q.shape[1])
    for first_key in tl.range(start, stop, KEYS, disable_licm=True):
        # The cache may hold anything outside the range, even NaN, so the nearest position within it is read instead.
        k_pos = (first_key + tl.minimum(tl.maximum(offsets, earliest - first_key), latest - first_key)).to(tl.uint32)
        blocks = tl.load(table + k_pos // BLOCK_SIZE).to(tl.uint32)
        # This is k_pos in another form. The table is read some steps ahead, and keeping k_pos until now would spill.
        same_pos = tl.minimum(tl.maximum(first_key + offsets, earliest), latest).to(tl.uint32)
        vectors = blocks * (KV_HEADS * 2 * BLOCK_SIZE) + same_pos % BLOCK_SIZE  # A vector is one head's key or value.
        keys = cache + vectors.to(tl.int64)[:, None] * HEAD_DIM + dims
        scores = tl.dot(q, tl.trans(load_cached(keys, dims < HEAD_DIM, q.dtype)), input_precision="ieee") * scale
        if (first_key < common_first) | (first_key + KEYS - 1 > common_last):
            # A thread holds the same two columns of every eight, so these parts take fewer registers than `offsets`.
            eights = offsets & -8
            shifts = first_key + (offsets & 7)
            is_visible = (eights >= firsts[:, None] - shifts) & (eights <= lasts[:, None] - shifts)
            scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp2(max_score - new_max)
        probs = tl.exp2(scores - new_max[:, None])
        exp_sum = exp_sum * rescale + _sum_in_any_order(probs)
        max_score = new_max
        values = load_cached(keys + BLOCK_SIZE * HEAD_DIM, dims < HEAD_DIM, q.dtype)
        # Adding zero makes Triton wait for the product before the next step overwrites the probabilities' registers.
        # Without it, the loop has the wgmma race that docs/kernels.md describes.
        acc = tl.dot(probs.to(q.dtype), values, acc * rescale[:, None], input_precision="ieee") + 0.0
    return max_score, exp_sum, acc


@triton.jit
def _store_output(
    y, max_score, exp_sum, acc, rows, heads, is_query, sinks, cache_scales, gates, gates_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Turns the states of finished softmaxes into outputs, and rounds them to y's dtype."""
    dims = tl.arange(0, acc.shape[1])[None, :]
    is_inside = is_query[:, None] & (dims < HEAD_DIM)
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + heads, is_query, 0.0) * _LOG2_E - max_score)
    factors = 1 / exp_sum
    if cache_scales is not None:
        factors *= E4M3_PER_HALF * tl.load(cache_scales + 2 * (heads // (HEADS // KV_HEADS)) + 1, is_query, 0.0)
    outputs = acc * factors[:, None]
    if gates is not None:
        own_gates = gates + (rows.to(tl.int64) * gates_stride + heads * HEAD_DIM)[:, None] + dims
        outputs /= 1 + tl.exp(-tl.load(own_gates, is_inside, 0.0))
    tl.store(y + (rows * HEADS + heads).to(tl.int64)[:, None] * HEAD_DIM + dims, outputs, is_inside)


@triton.jit(do_not_specialize=["num_rows", "window", "split_keys"])
def _attention_kernel(
    queries, cache, spans, positions, sequences, tables, plan, maxima, exp_sums, accs, y, sinks, cache_scales, gates,
    gates_stride, num_rows, table_width, window, split_keys, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr, TILE_HEADS: tl.constexpr, DIM_BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes the plan's items. The grid is (programs for each item, programs that share the items).

    A tile's QUERIES are its rows, times TILE_HEADS of the query heads that share a KV head.

    accs: [num_slots, HEADS, HEAD_DIM]; `maxima` and `exp_sums` lack the last dimension.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    parts: tl.constexpr = (group + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(0) // parts
    scale *= _LOG2_E
    if cache_scales is not None:
        scale *= E4M3_PER_HALF * tl.load(cache_scales + 2 * kv_head)
    num_items = tl.load(plan + ITEMS_END * num_rows + num_rows - 1)
    # Whatever the compiler moved out of this kernel's loops would stay in registers throughout, and spill.
    for turn in tl.range(tl.program_id(1), num_items, tl.num_programs(1), disable_licm=True):
        item = num_items - 1 - turn  # A prompt's last rows have the most keys, so they start first.
        row = row_of_item(plan, item, num_rows)
        tile_rows = tl.load(plan + TILE_ROWS * num_rows + row)
        num_splits = tl.load(plan + NUM_SPLITS * num_rows + row)
        first_slot = tl.load(plan + FIRST_SLOT * num_rows + row)
        is_split = first_slot >= 0
        later_splits = tl.load(plan + ITEMS_END * num_rows + row) - 1 - item  # The tile's later items have these.
        earliest, common_last = visible_range(positions, spans, row, True, window)
        common_first, latest = visible_range(positions, spans, row + tile_rows - 1, True, window)
        table = tables + tl.load(sequences + row) * table_width

        rows, heads, is_query = _queries_of_tile(plan, row, num_rows, group, TILE_HEADS, QUERIES)
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        own_queries = queries + (rows * HEADS + heads).to(tl.int64)[:, None] * HEAD_DIM + dims
        q = tl.load(own_queries, is_query[:, None] & (dims < HEAD_DIM), 0.0)
        firsts, lasts = visible_range(positions, spans, rows, is_query, window)

        max_score, exp_sum, acc = _empty_softmax(QUERIES, DIM_BLOCK)
        end_split = latest // split_keys + 1 - later_splits
        for split in tl.range(end_split - tl.where(is_split, 1, num_splits), end_split, disable_licm=True):
            start = tl.maximum(split * split_keys, earliest // KEYS * KEYS)
            stop = tl.minimum((split + 1) * split_keys, latest + 1)
            split_max, split_sum, split_acc = _attend_to_split(
                q, firsts, lasts, cache + kv_head * 2 * BLOCK_SIZE * HEAD_DIM, table, start, stop, earliest,
                common_first, common_last, latest, scale, KV_HEADS, HEAD_DIM, BLOCK_SIZE, KEYS,
            )  # fmt: skip
            max_score, exp_sum, acc = _merge_softmax(max_score, exp_sum, acc, split_max, split_sum, split_acc)

        rows, heads, is_query = _queries_of_tile(plan, row, num_rows, group, TILE_HEADS, QUERIES)
        if is_split:
            states = (first_slot + (rows - row + 1) * num_splits - 1 - later_splits) * HEADS + heads
            tl.store(maxima + states, max_score, is_query)
            tl.store(exp_sums + states, exp_sum, is_query)
            tl.store(accs + states[:, None] * HEAD_DIM + dims, acc, is_query[:, None] & (dims < HEAD_DIM))
        else:
            _store_output(
                y, max_score, exp_sum, acc, rows, heads, is_query, sinks, cache_scales, gates, gates_stride,
                HEADS, KV_HEADS, HEAD_DIM,
            )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _merge_splits_kernel(
    plan, maxima, exp_sums, accs, y, sinks, cache_scales, gates, gates_stride, num_rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEADS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """Merges a split row's slots, in the order that a single program uses. The grid is (rows, head blocks)."""
    row = tl.program_id(0)
    first_slot = tl.load(plan + FIRST_SLOT * num_rows + row)
    if first_slot < 0:
        return
    end_slot = first_slot + tl.load(plan + NUM_SPLITS * num_rows + row)
    heads = tl.program_id(1) * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    max_score, exp_sum, acc = _empty_softmax(HEADS_BLOCK, DIM_BLOCK)
    for slot in range(first_slot, end_slot, _MERGED_TOGETHER):
        for step in tl.static_range(_MERGED_TOGETHER):
            states = (slot + step) * HEADS + heads
            is_state = (heads < HEADS) & (slot + step < end_slot)  # The others load as empty states.
            split_max = tl.load(maxima + states, is_state, _NO_SCORE)
            split_sum = tl.load(exp_sums + states, is_state, 0.0)
            split_acc = tl.load(accs + states[:, None] * HEAD_DIM + dims, is_state[:, None] & (dims < HEAD_DIM), 0.0)
            max_score, exp_sum, acc = _merge_softmax(max_score, exp_sum, acc, split_max, split_sum, split_acc)
    _store_output(
        y, max_score, tl.where(heads < HEADS, exp_sum, 1.0), acc, row, heads, heads < HEADS, sinks,
        cache_scales, gates, gates_stride, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip


def _row_gains(norm: HeadNorm, num_rows: int) -> Tensor:
    """Returns each row's gains, as [num_rows, num_normed_heads, head_dim]."""
    gains = norm.gains.expand(num_rows, -1, -1)
    for replacement, rows in norm.replaced:
        gains = gains.index_put((rows,), replacement)
    return gains


def attention(
    qkv: Tensor,
    cache: Tensor,
    rope: Tensor,
    rows: Rows,
    window: int,
    options: AttentionOptions,
    norm: HeadNorm | None,
    gates: Tensor | None,
    dtype: torch.dtype,
    tiles: Tiles,
) -> Tensor:
    """Implements `Kernels.fused_attention`, with a result in `dtype`."""
    num_rows = len(qkv)
    _, kv_heads, _, block_size, head_dim = cache.shape
    heads = options.num_heads(qkv, cache)
    tile, keys = tiles.for_attention(num_rows, head_dim, is_fp8=options.cache_scales is not None)
    split_keys = tiles.order.attention_split
    assert split_keys % keys == 0
    assert cache.numel() // head_dim <= 2**32, "the cache's keys and values are numbered in 32 bits"
    group = max(1, heads // kv_heads)
    tile_heads = min(group, tile.queries)
    head_programs = kv_heads * triton.cdiv(group, tile_heads)
    max_items = num_rows * triton.cdiv(len(rope), split_keys)
    num_slots = min(max_items, WORKSPACE_BYTES // (4 * kv_heads * group * (head_dim + 2)))
    dim_block = max(16, triton.next_power_of_2(head_dim))
    heads_block = max(1, min(8, _ROW_FEATURES // dim_block))
    head_blocks = triton.cdiv(heads or kv_heads, heads_block)
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "DIM_BLOCK": dim_block}

    query_dtype = cache.dtype
    if options.cache_scales is not None:
        query_dtype = torch.float32 if options.model_dtype is torch.float32 else torch.float16
        cache = cache.view(torch.int8)
    queries = qkv.new_empty(num_rows, heads * head_dim, dtype=query_dtype)
    y = torch.empty_like(queries, dtype=dtype)
    plan = qkv.new_empty(NUM_FIELDS, num_rows, dtype=torch.int32)
    metadata = (rows.spans, rows.positions, rows.sequences, rows.block_tables)
    table_width = rows.block_tables.stride(0)
    window = window or 2**30
    gains = None if norm is None else _row_gains(norm, num_rows)
    launch(
        attention_inputs_kernel, (1 + num_rows, head_blocks), qkv, gains, rope, options.query_scales, cache,
        options.cache_scales, *metadata, queries, plan, num_rows, row_stride(qkv),
        0 if gains is None else gains.stride(0), table_width, 0.0 if norm is None else float(norm.eps),
        window, tile.queries // tile_heads, split_keys, head_programs, tiles.multiprocessors, num_slots,
        **shape, BLOCK_SIZE=block_size, NORMED_HEADS=0 if norm is None else len(norm.gains), PAIRS=rope.shape[2],
        HALF=(options.rotary_dim or head_dim) // 2, WRITES_CACHE=options.writes_cache, HEADS_BLOCK=heads_block,
    )  # fmt: skip
    if heads == 0:
        return y

    workspace = [qkv.new_empty(num_slots, heads * size, dtype=torch.float32) for size in (1, 1, head_dim)]
    output = (y, options.sinks, options.cache_scales, gates, 0 if gates is None else row_stride(gates))
    item_programs = min(max_items, 1 + _PROGRAMS_PER_MULTIPROCESSOR * tiles.multiprocessors // head_programs)
    launch(
        _attention_kernel, (head_programs, item_programs),
        queries, cache, *metadata, plan, *workspace, *output, num_rows, table_width, window, split_keys,
        float(options.scale or head_dim**-0.5),
        **shape, BLOCK_SIZE=block_size, QUERIES=tile.queries, TILE_HEADS=tile_heads, KEYS=keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    launch(
        _merge_splits_kernel, (num_rows, head_blocks), plan, *workspace, *output, num_rows,
        **shape, HEADS_BLOCK=heads_block, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return y
