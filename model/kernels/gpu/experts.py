"""These kernels route a batch's rows, multiply each pair by its expert's matrix, and sum each row's pairs.

One launch serves all the experts. A program gets a tile of one expert's pairs, which it finds from `Routing.starts`.
It gathers their rows, and otherwise works as in matmul.py.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import Routing, Rows, Weight, dense, row_stride
from .groups import find_tile, sort_into_groups
from .launch import launch
from .matmul import finish_tile, inputs_for, multiply_tile, plan, tile_columns, tile_constants
from .rowwise import activation_arguments
from .tiles import MatmulTile, Tiles, tile_for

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


@triton.jit
def pairs_and_rows(order, start, stop, pairs_per_row, ROWS: tl.constexpr):
    """Returns a tile's pairs, the row of x that each reads, and a mask of those that exist."""
    is_pair = start + tl.arange(0, ROWS) < stop
    pairs = tl.load(order + start + tl.arange(0, ROWS), is_pair, 0)
    return pairs, (pairs.to(tl.int32) // pairs_per_row).to(tl.int64), is_pair


@triton.jit(do_not_specialize=["pairs_per_row", "pieces_per_program"])
def _expert_matmul_kernel(
    x, weight, bias, activation, y, pieces, arrivals, order, starts, num_experts, pairs_per_row, width, depth,
    piece_depth, pieces_per_program,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Computes one tile of y, or one piece of it. The grid is (tiles of pairs, column tiles, pieces or 1)."""
    expert, start, stop = find_tile(starts, num_experts, ROWS, EXPERTS)
    if start >= stop:
        return
    pairs, rows, is_pair = pairs_and_rows(order, start, stop, pairs_per_row, ROWS)
    columns = tile_columns(width, activation, COLUMNS)
    weight += expert * width * depth
    if bias is not None:
        bias += expert * width
    total = multiply_tile(x, rows, is_pair, weight, columns, width, depth, piece_depth, pieces_per_program, DEPTH)
    finish_tile(total, pairs, is_pair, pieces, arrivals, None, bias, activation, y, width)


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
    return Routing(weights, experts, *sort_into_groups(experts, range(num_experts)))


def tile_for_experts(listed: Sequence[MatmulTile], routing: Routing, max_rows: int | None = None) -> MatmulTile:
    """Returns the tile that suits an expert with twice its share of the pairs."""
    num_rows = min(len(routing.weights), 2 * len(routing.experts) // routing.num_experts)
    return tile_for(listed, min(num_rows, max_rows or num_rows))


def expert_linear(
    x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, activation: Activation | None, tiles: Tiles,
    arrivals: Tensor,
) -> Tensor:  # fmt: skip
    inputs = inputs_for(x, weight)
    num_experts, width, depth = weight.data.shape
    tile = tile_for_experts(tiles.matmul, routing, tiles.max_expert_rows)
    work = plan(inputs, width, activation is not None, tile, tiles, routing)
    launch(
        _expert_matmul_kernel, work.grid, inputs, weight.data, bias, activation and activation_arguments(activation),
        work.y, work.pieces, arrivals, routing.order, routing.starts, num_experts, routing.pairs_per(x), width, depth,
        work.piece_depth, work.pieces_per_program, EXPERTS=triton.next_power_of_2(num_experts), **tile_constants(tile),
    )  # fmt: skip
    return work.y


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
