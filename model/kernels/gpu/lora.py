"""These kernels add each row's LoRA deltas, in a shrink (x @ A.T) and an expand (@ B) as in Punica.

The rows are sorted by adapter slot once a step. A program gets a tile of one slot's rows, as it does for an expert,
and one pair of launches serves all the parts of a fused projection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import LoraStack, RowSlots
from .experts import _find_tile, group, most_tiles_of
from .launch import launch
from .tiles import Tiles

_RANKS = tl.constexpr(16)  # The kernels take this many LoRA ranks at a time.
_MIN_SLOTS = 16  # Every number of slots up to this one shares a compiled kernel.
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
def _expand_tile(
    values, pieces, is_row, num_pieces, piece_stride, b, lora_rank, scale, bounds, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns a tile of values plus one part's delta. `bounds` points to the part's first column, and then its end.

    The product covers the tile's columns of other parts too, and drops them, so that B's loads stay wide.
    """
    left = tl.load(bounds)
    right = tl.load(bounds + 1)
    first_column = tl.program_id(1) * COLUMNS
    if (lora_rank > 0) & (left < first_column + COLUMNS) & (right > first_column):
        columns = (first_column + tl.arange(0, COLUMNS))[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, lora_rank, _RANKS):
            rank_ids = first + tl.arange(0, _RANKS)
            is_rank = rank_ids < lora_rank
            up = tl.load(b + rank_ids[:, None] * width + columns, is_rank[:, None] & (columns < width), 0.0)
            shrunk = tl.zeros((ROWS, _RANKS), tl.float32)
            for piece in tl.range(num_pieces, loop_unroll_factor=4):
                shrunk += tl.load(pieces + piece * piece_stride + rank_ids[None, :], is_row & is_rank[None, :], 0.0)
            total = tl.dot(shrunk.to(up.dtype), up, total, input_precision="ieee")
        values = tl.where((columns >= left) & (columns < right), values + total * tl.load(scale), values)
    return values


@triton.jit
def _rescale_tile(values, factors, columns, width):
    """Returns a tile of values times its gains, plus its shifts. factors: [2, width]"""
    gains = tl.load(factors + columns, columns < width, 0.0)
    return values * gains + tl.load(factors + width + columns, columns < width, 0.0)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def _shrink_kernel(
    x, a, ranks, order, starts, inner, num_rows, num_slots, x_stride, depth, max_rank,
    PIECE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Writes a tile of inner, which is [parts, pieces, num_rows, max_rank]. The grid is (row tiles, pieces, parts)."""
    slot, start, stop = _find_tile(starts, num_slots, ROWS, SLOTS)
    if start >= stop:
        return
    places = (start + tl.arange(0, ROWS))[:, None]
    is_row = places < stop
    rows = tl.load(order + places, is_row, 0)
    part = tl.program_id(2)
    entry = slot * tl.num_programs(2) + part
    lora_rank = tl.load(ranks + entry).to(tl.int32)
    outputs = inner + ((part * tl.num_programs(1) + tl.program_id(1)) * num_rows + places) * max_rank
    _shrink_tile(
        x + rows * x_stride, is_row, a + entry * max_rank * depth, lora_rank, depth, outputs, PIECE, ROWS, DEPTH
    )


@triton.jit(do_not_specialize=["num_rows", "num_slots", "num_parts", "num_pieces"])
def _expand_kernel(
    inner, b, ranks, scales, bounds, factors, order, starts, y, num_rows, num_slots, num_parts, num_pieces, max_rank,
    width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Adds the deltas to a tile of y, and then applies gains and shifts. The grid is (row tiles, column tiles)."""
    slot, start, stop = _find_tile(starts, num_slots, ROWS, SLOTS)
    if start >= stop:
        return
    places = (start + tl.arange(0, ROWS))[:, None]
    is_row = places < stop
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    outputs = y + tl.load(order + places, is_row, 0) * width + columns
    values = tl.load(outputs, is_row & (columns < width), 0.0)
    piece_stride = num_rows.to(tl.int64) * max_rank
    for part in range(num_parts):
        entry = slot * num_parts + part
        values = _expand_tile(
            values, inner + piece_stride * num_pieces * part + places * max_rank, is_row, num_pieces, piece_stride,
            b + slot * max_rank * width, tl.load(ranks + entry).to(tl.int32), scales + entry, bounds + part, width,
            ROWS, COLUMNS,
        )  # fmt: skip
    if factors is not None:
        values = _rescale_tile(values, factors + 2 * slot * width, columns, width)
    tl.store(outputs, values, is_row & (columns < width))


def shrink_constants(tiles: Tiles, depth: int) -> dict[str, int]:
    tile = tiles.lora
    shape = {"ROWS": tile.rows, "DEPTH": _UNALIGNED_DEPTH if depth % 16 else tile.depth}
    return {**shape, "PIECE": tiles.order.lora_piece_depth, "num_warps": tile.warps, "num_stages": tile.stages}


def expand_constants(tiles: Tiles) -> dict[str, int]:
    return {"ROWS": tiles.lora.rows, "COLUMNS": tiles.lora.columns, "num_warps": tiles.lora.warps}


def add_lora(y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None, tiles: Tiles) -> None:
    assert x.stride(1) == 1 or x.shape[1] == 1
    num_rows, width = y.shape
    num_slots, num_parts, max_rank, depth = stack.a.shape
    if rows.groups is None:
        rows.groups = group(rows.slots, num_slots)
    row_tiles = most_tiles_of(num_rows, num_slots, tiles.lora.rows)
    num_pieces = triton.cdiv(depth, tiles.order.lora_piece_depth)
    inner = x.new_empty(num_parts, num_pieces, num_rows, max_rank, dtype=torch.float32)
    padded_slots = max(_MIN_SLOTS, triton.next_power_of_2(num_slots))
    launch(
        _shrink_kernel, (row_tiles, num_pieces, num_parts), x, stack.a, stack.ranks, *rows.groups, inner,
        num_rows, num_slots, x.stride(0), depth, max_rank, SLOTS=padded_slots, **shrink_constants(tiles, depth),
    )  # fmt: skip
    launch(
        _expand_kernel, (row_tiles, triton.cdiv(width, tiles.lora.columns)), inner, stack.b, stack.ranks, stack.scales,
        stack.bounds, factors, *rows.groups, y, num_rows, num_slots, num_parts, num_pieces, max_rank, width,
        SLOTS=padded_slots, **expand_constants(tiles),
    )  # fmt: skip
