"""These kernels add each row's LoRA delta, in a shrink (x @ A.T) and an expand (@ B) as in Punica.

A program serves those rows of one tile that use one adapter slot, so that they share the loads of its matrices.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import LoraStack
from .launch import launch
from .tiles import Tiles

_TILE = {"ROWS": 16, "RANKS": 16}
_TILE_COLUMNS = 128


@triton.jit
def _rows_of_slot(slots, ranks, num_rows, ROWS: tl.constexpr):
    """Returns the tile's rows, a mask of those in the program's slot, the slot, and its rank (0 if no row uses it)."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.program_id(2).to(tl.int64)
    in_slot = tl.load(slots + rows, rows < num_rows, -1) == slot
    return rows, in_slot, slot, tl.load(ranks + slot).to(tl.int32) * tl.max(in_slot.to(tl.int32))


@triton.jit(do_not_specialize=["num_rows"])
def _shrink_kernel(
    x, a, ranks, slots, inner, num_rows, depth, max_rank,
    PIECE: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Writes one piece of x @ A.T to inner: [pieces, num_rows, max_rank]. The grid is (row tiles, pieces, slots)."""
    rows, in_slot, slot, lora_rank = _rows_of_slot(slots, ranks, num_rows, ROWS)
    piece = tl.program_id(1)
    for first in range(0, lora_rank, RANKS):
        rank_ids = first + tl.arange(0, RANKS)
        is_rank = (rank_ids < lora_rank)[None, :]
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(piece * PIECE, tl.minimum(depth, (piece + 1) * PIECE), DEPTH):
            ks = start + tl.arange(0, DEPTH)
            inputs = tl.load(x + rows[:, None] * depth + ks[None, :], in_slot[:, None] & (ks < depth)[None, :], 0.0)
            weights = a + (slot * max_rank + rank_ids)[None, :] * depth + ks[:, None]
            down = tl.load(weights, (ks < depth)[:, None] & is_rank, 0.0)
            total = tl.dot(inputs.to(down.dtype), down, total, input_precision="ieee")
        outputs = inner + (piece * num_rows + rows)[:, None] * max_rank + rank_ids[None, :]
        tl.store(outputs, total, in_slot[:, None] & is_rank)


@triton.jit(do_not_specialize=["num_rows", "num_pieces"])
def _expand_kernel(
    inner, b, ranks, scales, slots, y, num_rows, num_pieces, max_rank, first_column, width, y_width,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Sums the pieces, multiplies by B, and adds the scaled result to y. The grid is (row tiles, col tiles, slots)."""
    rows, in_slot, slot, lora_rank = _rows_of_slot(slots, ranks, num_rows, ROWS)
    if lora_rank == 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = (columns < width)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, lora_rank, RANKS):
        rank_ids = first + tl.arange(0, RANKS)
        is_rank = rank_ids < lora_rank
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for piece in range(num_pieces):
            parts = inner + (piece * num_rows + rows)[:, None] * max_rank + rank_ids[None, :]
            shrunk += tl.load(parts, in_slot[:, None] & is_rank[None, :], 0.0)
        weights = b + (slot * max_rank + rank_ids)[:, None] * width + columns[None, :]
        up = tl.load(weights, is_rank[:, None] & is_column, 0.0)
        total = tl.dot(shrunk.to(up.dtype), up, total, input_precision="ieee")
    outputs = y + rows[:, None] * y_width + first_column + columns[None, :]
    is_output = in_slot[:, None] & is_column
    tl.store(outputs, tl.load(outputs, is_output, 0.0) + total * tl.load(scales + slot), is_output)


def add_lora(y: Tensor, first_column: int, x: Tensor, stack: LoraStack, slots: Tensor, tiles: Tiles) -> None:
    num_rows, depth = x.shape
    num_slots, max_rank, width = stack.b.shape
    piece_depth = tiles.order.lora_piece_depth
    row_tiles = triton.cdiv(num_rows, _TILE["ROWS"])
    num_pieces = triton.cdiv(depth, piece_depth)
    inner = x.new_empty(num_pieces, num_rows, max_rank)
    launch(
        _shrink_kernel, (row_tiles, num_pieces, num_slots), x, stack.a, stack.ranks, slots, inner,
        num_rows, depth, max_rank, PIECE=piece_depth, DEPTH=tiles.lora_depth, **_TILE,
    )  # fmt: skip
    launch(
        _expand_kernel, (row_tiles, triton.cdiv(width, _TILE_COLUMNS), num_slots), inner, stack.b, stack.ranks,
        stack.scales, slots, y, num_rows, num_pieces, max_rank, first_column, width, y.shape[1],
        COLUMNS=_TILE_COLUMNS, **_TILE,
    )  # fmt: skip
