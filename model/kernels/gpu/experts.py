"""These kernels route a batch's rows, multiply each pair by its expert's matrix, and sum each row's pairs.

One launch serves all the experts. A program gets a tile of one expert's pairs, which it finds from `Routing.starts`.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Routing, Rows, Weight, dense, row_stride
from .launch import launch
from .matmul import _scale_and_bias, inputs_for, tile_constants
from .tiles import NO_TENSOR_CORES, MatmulTile, Tiles, tile_for

_GROUPED_PAIRS = 1024  # A program that groups the pairs reads this many at a time.
_COMBINED_COLUMNS = 512


@triton.jit
def _route_kernel(
    logits, positions, scales, weights, experts, stride, num_experts,
    PER_TOKEN: tl.constexpr, RENORMALIZES: tl.constexpr, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """Chooses and weighs the experts of one row. A NaN ranks highest, so that it spreads to the row's result."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, EXPERTS)
    is_left = ids < num_experts
    keys = tl.load(logits + row * stride + ids, is_left, float("-inf"))
    keys = tl.where(keys != keys, float("inf"), keys)
    highest = tl.max(keys)
    places = tl.arange(0, CHOICES)
    chosen = tl.zeros((CHOICES,), tl.int32)
    terms = tl.zeros((CHOICES,), tl.float32)
    for place in range(PER_TOKEN):
        best = tl.max(tl.where(is_left, keys, float("-inf")))
        expert = tl.min(tl.where(is_left & (keys == best), ids, EXPERTS))
        is_left &= ids != expert
        chosen = tl.where(places == place, expert, chosen)
        terms = tl.where(places == place, tl.exp(best - highest), terms)
    terms /= tl.sum(terms) if RENORMALIZES else tl.sum(tl.exp(keys - highest))
    if scales is not None:
        terms *= tl.load(scales + chosen)
    is_padding = tl.load(positions + row) < 0
    tl.store(weights + row * PER_TOKEN + places, terms, places < PER_TOKEN)
    tl.store(experts + row * PER_TOKEN + places, tl.where(is_padding, num_experts, chosen), places < PER_TOKEN)


@triton.jit(do_not_specialize=["num_pairs"])
def _group_kernel(experts, order, starts, num_pairs, PAIRS: tl.constexpr):
    """Writes one expert's start and its range of `order`. The last program does so for the padding rows."""
    expert = tl.program_id(0)
    counts = tl.zeros((PAIRS,), tl.int32)
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        counts += (tl.load(experts + pairs, pairs < num_pairs, expert) < expert).to(tl.int32)
    start = tl.sum(counts)
    tl.store(starts + expert, start)
    for first in range(0, num_pairs, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        is_own = tl.load(experts + pairs, pairs < num_pairs, -1) == expert
        tl.store(order + start + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit
def _find_tile(starts, num_experts, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """Returns the program's expert, where its tile starts in `order`, and where that expert's pairs end.

    The experts' tiles are numbered in turn along the grid's first axis. A program beyond them gets an empty range.
    """
    tile = tl.program_id(0)
    ids = tl.arange(0, EXPERTS)
    is_expert = ids < num_experts
    num_pairs = (tl.load(starts + ids + 1, is_expert, 0) - tl.load(starts + ids, is_expert, 0)).to(tl.int32)
    num_tiles = (num_pairs + ROWS - 1) // ROWS
    is_earlier = is_expert & (tl.cumsum(num_tiles, 0) <= tile)
    expert = tl.sum(is_earlier.to(tl.int32))
    start = tl.load(starts + expert) + (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS
    return expert.to(tl.int64), start, tl.load(starts + tl.minimum(expert + 1, num_experts))


@triton.jit(do_not_specialize=["pairs_per_row"])
def _expert_matmul_kernel(
    x, weight, bias, y, order, starts, num_experts, pairs_per_row, width, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Computes one tile of y, which is [num_pairs, width]. The grid is (tiles of pairs, column tiles)."""
    expert, start, stop = _find_tile(starts, num_experts, ROWS, EXPERTS)
    if start >= stop:
        return
    is_pair = start + tl.arange(0, ROWS) < stop
    pairs = tl.load(order + start + tl.arange(0, ROWS), is_pair, 0)
    rows = (pairs.to(tl.int32) // pairs_per_row).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weight_rows = expert * width + columns
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for offset in range(0, depth, DEPTH):
        ks = offset + tl.arange(0, DEPTH)
        a = tl.load(x + rows[:, None] * depth + ks[None, :], is_pair[:, None] & (ks < depth)[None, :], 0.0)
        is_weight = (ks < depth)[:, None] & (columns < width)[None, :]
        b = tl.load(weight + weight_rows[None, :] * depth + ks[:, None], is_weight, 0)
        total = tl.dot(a, b, total, input_precision="ieee")
    total = _scale_and_bias(total, None, bias, weight_rows, (expert + 1) * width)
    tl.store(y + pairs[:, None] * width + columns[None, :], total, is_pair[:, None] & (columns < width)[None, :])


@triton.jit
def _combine_kernel(
    y, weights, experts, shared, shared_logits, logit_stride, totals, width, num_experts,
    PER_TOKEN: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sums one row's pairs, for one tile of columns. The grid is (rows, column tiles)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < width
    total = tl.zeros((COLUMNS,), tl.float32)
    if tl.load(experts + row * PER_TOKEN) < num_experts:
        for place in tl.static_range(PER_TOKEN):
            pair = row * PER_TOKEN + place
            total += tl.load(y + pair * width + columns, is_column, 0.0) * tl.load(weights + pair)
        if shared is not None:
            gate = 1 / (1 + tl.exp(-tl.load(shared_logits + row * logit_stride)))
            total += tl.load(shared + row * width + columns, is_column, 0.0) * gate
    tl.store(totals + row * width + columns, total, is_column)


def group(keys: Tensor, num_groups: int) -> tuple[Tensor, Tensor]:
    """Returns the `order` and the `starts` that `Routing` describes, for int64 keys. A negative key has no group."""
    order = keys.new_empty(len(keys))
    starts = keys.new_empty(num_groups + 1)
    launch(_group_kernel, (num_groups + 1,), keys, order, starts, len(keys), PAIRS=_GROUPED_PAIRS)
    return order, starts


def route(logits: Tensor, per_token: int, rows: Rows, renormalizes: bool, scales: Tensor | None) -> Routing:
    num_rows, num_experts = logits.shape
    num_pairs = num_rows * per_token
    weights = logits.new_empty(num_rows, per_token)
    experts = logits.new_empty(num_pairs, dtype=torch.int64)
    launch(
        _route_kernel, (num_rows,), logits, rows.positions, scales, weights, experts, row_stride(logits), num_experts,
        PER_TOKEN=per_token, RENORMALIZES=renormalizes, EXPERTS=triton.next_power_of_2(num_experts),
        CHOICES=triton.next_power_of_2(per_token), num_warps=1,
    )  # fmt: skip
    return Routing(weights, experts, *group(experts, num_experts))


def most_tiles_of(num_rows: int, num_groups: int, tile_rows: int) -> int:
    """Returns the most tiles that any grouping of the rows can need. A group's last tile may hold a single row."""
    num_groups = min(num_groups, num_rows)
    return num_groups + (num_rows - num_groups) // tile_rows


def most_tiles(routing: Routing, tile_rows: int) -> int:
    return most_tiles_of(len(routing.experts), routing.num_experts, tile_rows)


def _tile(tiles: Tiles, num_rows: int) -> MatmulTile:
    """Returns the dense matmul's tile. A small step makes it narrower instead of splitting it, to fill the card."""
    tile = tile_for(tiles.matmul, num_rows)
    if not tile.split or tiles.kind == NO_TENSOR_CORES:
        return tile
    return replace(tile, columns=tile.columns // 2, stages=tile.stages + 1)


def expert_linear(x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, tiles: Tiles) -> Tensor:
    num_experts, width, depth = weight.data.shape
    tile = _tile(tiles, len(routing.weights))
    y = x.new_empty(len(routing.experts), width)
    launch(
        _expert_matmul_kernel, (most_tiles(routing, tile.rows), triton.cdiv(width, tile.columns)),
        inputs_for(x, weight), weight.data, bias, y, routing.order, routing.starts, num_experts,
        routing.pairs_per(x), width, depth, EXPERTS=triton.next_power_of_2(num_experts), **tile_constants(tile),
    )  # fmt: skip
    return y


def combine(y: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None) -> Tensor:
    num_rows, per_token = routing.weights.shape
    width = y.shape[1]
    totals = y.new_empty(num_rows, width)
    of_shared = (None, None, 0) if shared is None else (dense(shared[0]), shared[1], row_stride(shared[1]))
    launch(
        _combine_kernel, (num_rows, triton.cdiv(width, _COMBINED_COLUMNS)), y, routing.weights, routing.experts,
        *of_shared, totals, width, routing.num_experts, PER_TOKEN=per_token, COLUMNS=_COMBINED_COLUMNS,
    )  # fmt: skip
    return totals
