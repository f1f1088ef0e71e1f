"""Each row's own adapter. A program serves the rows of one tile that have one slot, so they share its matrices."""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import LoraStack
from .launch import launch
from .tiles import Tiles

_TILE = {"ROWS": 16, "RANKS": 16}
_TILE_COLUMNS = 128


@triton.jit
def _own_rows(slots, ranks, num_rows, ROWS: tl.constexpr):
    """The program's rows, which of them have its slot, that slot, and its rank: 0 if there is nothing to do."""
    rows, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    is_own = tl.load(slots + rows, rows < num_rows, -1) == slot
    return rows, is_own, slot, tl.load(ranks + slot).to(tl.int32) * tl.max(is_own.to(tl.int32))


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    x, a, ranks, slots, inner, num_rows, depth, max_rank,
    PIECE: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """inner: [pieces, num_rows, max_rank]"""
    rows, is_own, slot, lora_rank = _own_rows(slots, ranks, num_rows, ROWS)
    piece = tl.program_id(1)
    for first in range(0, lora_rank, RANKS):
        ranked = first + tl.arange(0, RANKS)
        is_rank = (ranked < lora_rank)[None, :]
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(piece * PIECE, tl.minimum(depth, (piece + 1) * PIECE), DEPTH):
            at = start + tl.arange(0, DEPTH)
            inputs = tl.load(x + rows[:, None] * depth + at[None, :], is_own[:, None] & (at < depth)[None, :], 0.0)
            weights = a + (slot * max_rank + ranked)[None, :] * depth + at[:, None]
            down = tl.load(weights, (at < depth)[:, None] & is_rank, 0.0)
            total = tl.dot(inputs.to(down.dtype), down, total, input_precision="ieee")
        outputs = inner + (piece * num_rows + rows)[:, None] * max_rank + ranked[None, :]
        tl.store(outputs, total, is_own[:, None] & is_rank)


@triton.jit(do_not_specialize=["num_rows", "num_pieces"])
def _expand(
    inner, b, ranks, scales, slots, y, num_rows, num_pieces, max_rank, first_column, width, y_width,
    ROWS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, is_own, slot, lora_rank = _own_rows(slots, ranks, num_rows, ROWS)
    if lora_rank == 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = (columns < width)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, lora_rank, RANKS):
        ranked = first + tl.arange(0, RANKS)
        is_rank = ranked < lora_rank
        shrunk = tl.zeros((ROWS, RANKS), tl.float32)
        for piece in range(num_pieces):
            parts = inner + (piece * num_rows + rows)[:, None] * max_rank + ranked[None, :]
            shrunk += tl.load(parts, is_own[:, None] & is_rank[None, :], 0.0)
        weights = b + (slot * max_rank + ranked)[:, None] * width + columns[None, :]
        up = tl.load(weights, is_rank[:, None] & is_column, 0.0)
        total = tl.dot(shrunk.to(up.dtype), up, total, input_precision="ieee")
    outputs, is_output = y + rows[:, None] * y_width + first_column + columns[None, :], is_own[:, None] & is_column
    tl.store(outputs, tl.load(outputs, is_output, 0.0) + total * tl.load(scales + slot), is_output)


def add_lora(y: Tensor, first_column: int, x: Tensor, stack: LoraStack, slots: Tensor, tiles: Tiles) -> None:
    (num_rows, depth), (num_slots, max_rank, width) = x.shape, stack.b.shape
    piece_depth = tiles.order.lora_piece_depth
    row_tiles, num_pieces = triton.cdiv(num_rows, _TILE["ROWS"]), triton.cdiv(depth, piece_depth)
    inner = x.new_empty(num_pieces, num_rows, max_rank)
    launch(
        _shrink, (row_tiles, num_pieces, num_slots), x, stack.a, stack.ranks, slots, inner, num_rows, depth, max_rank,
        PIECE=piece_depth, DEPTH=tiles.lora_depth, **_TILE,
    )  # fmt: skip
    launch(
        _expand, (row_tiles, triton.cdiv(width, _TILE_COLUMNS), num_slots), inner, stack.b, stack.ranks,
        stack.scales, slots, y, num_rows, num_pieces, max_rank, first_column, width, y.shape[1],
        COLUMNS=_TILE_COLUMNS, **_TILE,
    )  # fmt: skip
