"""These kernels add each row's LoRA deltas, in a shrink (x @ A.T) and an expand (@ B) as in Punica.

The rows are sorted by adapter slot once a step, with those that have no adapter as group 0. A program gets a tile of
one group's rows. One pair of launches serves all the parts of a fused projection, and any gated activation after it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import LoraStack, RowSlots
from .groups import find_tile, most_tiles, sort_into_groups
from .launch import MAX_REGISTERS, launch
from .rowwise import activation_arguments, gated
from .tiles import Tiles

_RANKS = tl.constexpr(16)  # The kernels take this many LoRA ranks at a time.
_MIN_GROUPS = 32  # Every number of groups up to this one shares a compiled kernel.
_UNALIGNED_DEPTH = 32  # If the depth is no multiple of 16, Triton loads single values, and a deeper tile spills.


@triton.jit
def _shrink_tile(
    inputs, is_row, a, lora_rank, depth, outputs, PIECE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    """Writes the piece of x @ A.T that the grid's second axis names. `inputs` and `outputs` point to [ROWS, 1] rows."""
    piece = tl.program_id(1)
    for first in range(0, lora_rank, _RANKS):
        rank_ids = (first + tl.arange(0, _RANKS))[None, :]
        total = tl.zeros((ROWS, _RANKS), tl.float32)
        for start in range(piece * PIECE, tl.minimum(depth, (piece + 1) * PIECE), DEPTH):
            ks = start + tl.arange(0, DEPTH)
            values = tl.load(inputs + ks[None, :], is_row & (ks < depth)[None, :], 0.0)
            down = tl.load(a + rank_ids * depth + ks[:, None], (ks < depth)[:, None] & (rank_ids < lora_rank), 0.0)
            total = tl.dot(values.to(down.dtype), down, total, input_precision="ieee")
        tl.store(outputs + rank_ids, total, is_row & (rank_ids < lora_rank))


@triton.jit
def _add_deltas(
    values, is_row, first_column, inner, piece_stride, num_pieces, b, ranks, rank_stride, scales, bounds, num_parts,
    width,
):  # fmt: skip
    """Returns a tile of values plus the deltas of one adapter. `inner` points to its rows in the first piece.

    A part's product covers the tile's columns of other parts too, and drops them, so that B's loads stay wide.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    for part in range(num_parts):
        lora_rank = tl.load(ranks + part * rank_stride).to(tl.int32)
        left = tl.load(bounds + part)
        right = tl.load(bounds + part + 1)
        if (lora_rank > 0) & (left < first_column + COLUMNS) & (right > first_column):
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(0, lora_rank, _RANKS):
                rank_ids = first + tl.arange(0, _RANKS)
                is_rank = rank_ids < lora_rank
                up = tl.load(b + rank_ids[:, None] * width + columns, is_rank[:, None] & (columns < width), 0.0)
                shrunk = tl.zeros((ROWS, _RANKS), tl.float32)
                for piece in tl.range(part * num_pieces, (part + 1) * num_pieces, loop_unroll_factor=4):
                    shrunk += tl.load(inner + piece * piece_stride + rank_ids[None, :], is_row & is_rank[None, :], 0.0)
                total = tl.dot(shrunk.to(up.dtype), up, total, input_precision="ieee")
            is_own = is_row & (columns >= left) & (columns < right)
            values = tl.where(is_own, values + total * tl.load(scales + part), values)
    return values


@triton.jit
def _rescale(values, factors, columns, width):
    """Returns a tile of values times its gains, plus its shifts. factors: [2, width]"""
    gains = tl.load(factors + columns, columns < width, 0.0)
    return values * gains + tl.load(factors + width + columns, columns < width, 0.0)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def _shrink_kernel(
    x, a, ranks, order, starts, inner, num_rows, num_slots, x_stride, depth, max_rank,
    PIECE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Writes a tile of inner, which is [parts, pieces, num_rows, max_rank]. The grid is (row tiles, pieces, parts)."""
    group, start, stop = find_tile(starts, num_slots + 1, ROWS, GROUPS)
    if (start >= stop) | (group == 0):
        return
    places = (start + tl.arange(0, ROWS))[:, None]
    is_row = places < stop
    inputs = x + tl.load(order + places, is_row, 0) * x_stride
    part = tl.program_id(2)
    entry = (group - 1) * tl.num_programs(2) + part
    lora_rank = tl.load(ranks + entry).to(tl.int32)
    outputs = inner + ((part * tl.num_programs(1) + tl.program_id(1)) * num_rows + places) * max_rank
    _shrink_tile(inputs, is_row, a + entry * max_rank * depth, lora_rank, depth, outputs, PIECE, ROWS, DEPTH)


@triton.jit
def _adapted_tile(
    y, is_row, first_column, slot, inner, piece_stride, num_pieces, b, ranks, scales, bounds, factors, num_parts,
    max_rank, width, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns some columns of the rows that y points to, as the adapter in a slot changes them."""
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    values = tl.load(y + columns, is_row & (columns < width), 0.0)
    if slot >= 0:
        values = _add_deltas(
            values, is_row, first_column, inner, piece_stride, num_pieces, b + slot * max_rank * width,
            ranks + slot * num_parts, 1, scales + slot * num_parts, bounds, num_parts, width,
        )  # fmt: skip
        if factors is not None:
            values = _rescale(values, factors + 2 * slot * width, columns, width)
    return values


@triton.jit(do_not_specialize=["num_rows", "num_slots", "num_parts", "num_pieces"])
def _expand_kernel(
    inner, b, ranks, scales, bounds, factors, activation, order, starts, y, result,
    num_rows, num_slots, num_parts, num_pieces, max_rank, width, result_width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Writes a tile of the result, which is y unless there is an activation. The grid is (row tiles, col tiles)."""
    group, start, stop = find_tile(starts, num_slots + 1, ROWS, GROUPS)
    if start >= stop:
        return
    if activation is None:  # noqa: SIM102 (Triton decides this while compiling, and the next while running)
        if group == 0:
            return
    places = (start + tl.arange(0, ROWS))[:, None]
    is_row = places < stop
    rows = tl.load(order + places, is_row, 0)
    y += rows * width
    inner += places * max_rank
    piece_stride = num_rows.to(tl.int64) * max_rank
    first_column = tl.program_id(1) * COLUMNS
    values = _adapted_tile(
        y, is_row, first_column, group - 1, inner, piece_stride, num_pieces, b, ranks, scales, bounds, factors,
        num_parts, max_rank, width, COLUMNS,
    )  # fmt: skip
    if activation is not None:
        ups = _adapted_tile(
            y, is_row, first_column + result_width, group - 1, inner, piece_stride, num_pieces, b, ranks, scales,
            bounds, factors, num_parts, max_rank, width, COLUMNS,
        )  # fmt: skip
        values = gated(values, ups, activation)
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    tl.store(result + rows * result_width + columns, values, is_row & (columns < result_width))


def shrink_constants(tiles: Tiles, depth: int) -> dict[str, int]:
    tile = tiles.lora
    shape = {"ROWS": tile.rows, "DEPTH": _UNALIGNED_DEPTH if depth % 16 else tile.depth}
    return {**shape, "PIECE": tiles.order.lora_piece_depth, "num_warps": tile.warps, "num_stages": tile.stages}


def expand_constants(tiles: Tiles, activation: Activation | None) -> dict[str, int]:
    """With an activation, a program has half a tile of gates, and the values that they gate."""
    tile = tiles.lora
    columns = tile.columns if activation is None else tile.columns // 2
    return {"ROWS": tile.rows, "COLUMNS": columns, "num_warps": tile.warps, "maxnreg": MAX_REGISTERS}


def new_result(y: Tensor, activation: Activation | None, dtype: torch.dtype) -> Tensor:
    """Returns the tensor that an expand writes. With an activation, that is the next matmul's input."""
    return y if activation is None else y.new_empty(len(y), y.shape[1] // 2, dtype=dtype)


def add_lora(
    y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None, activation: Activation | None,
    tiles: Tiles,
) -> Tensor:  # fmt: skip
    assert x.stride(1) == 1 or x.shape[1] == 1
    num_rows, width = y.shape
    num_slots, num_parts, max_rank, depth = stack.a.shape
    if rows.groups is None:
        rows.groups = sort_into_groups(rows.slots, range(-1, num_slots))
    row_tiles = most_tiles(*rows.groups, tiles.lora.rows)
    num_pieces = triton.cdiv(depth, tiles.order.lora_piece_depth)
    inner = y.new_empty(num_parts, num_pieces, num_rows, max_rank)
    result = new_result(y, activation, stack.a.dtype)
    padded_groups = max(_MIN_GROUPS, triton.next_power_of_2(num_slots + 1))
    launch(
        _shrink_kernel, (row_tiles, num_pieces, num_parts), x, stack.a, stack.ranks, *rows.groups, inner,
        num_rows, num_slots, x.stride(0), depth, max_rank, GROUPS=padded_groups, **shrink_constants(tiles, depth),
    )  # fmt: skip
    launch(
        _expand_kernel, (row_tiles, triton.cdiv(width, tiles.lora.columns)), inner, stack.b, stack.ranks,
        stack.scales, stack.bounds, factors, activation and activation_arguments(activation), *rows.groups, y, result,
        num_rows, num_slots, num_parts, num_pieces, max_rank, width, result.shape[1],
        GROUPS=padded_groups, **expand_constants(tiles, activation),
    )  # fmt: skip
    return result
