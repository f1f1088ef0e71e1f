"""x @ weight.T, for one matrix or for each row's own expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Routing, Weight
from .launch import FEW_ROWS, launch

_TILE_ROWS, _TILE_COLUMNS = 64, 128
_TILE_DEPTH_BYTES = 128
_WANTED_PROGRAMS = 192  # somewhat more than a large card has multiprocessors
_MIN_PIECE = 256


@triton.jit
def _finish(total, scales, bias, columns, width):
    if scales is not None:
        total *= tl.load(scales + columns, columns < width, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["num_rows", "pieces_each"])
def _multiply(
    x, weight, scales, bias, y, order, starts, num_rows, width, depth, piece_depth, pieces_each,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The grid is row tiles, column tiles, and either experts or pieces. y: [pieces or 1, num_rows, width]"""
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if order is None:
        first_piece, weight_rows = tl.program_id(2), columns.to(tl.int64)
        rows, is_row = places.to(tl.int64), places < num_rows
    else:
        expert = tl.program_id(2)
        start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
        if start + tl.program_id(0) * ROWS >= stop:  # so an expert that no row chose is never read
            return
        first_piece, weight_rows = expert * 0, expert.to(tl.int64) * width + columns
        is_row = start + places < stop
        rows = tl.load(order + start + places, is_row, 0)
        if scales is not None:
            scales += expert * width

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for piece in range(first_piece, first_piece + pieces_each):
        part = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, piece_depth, DEPTH):
            at = piece * piece_depth + offset + tl.arange(0, DEPTH)
            a = tl.load(x + rows[:, None] * depth + at[None, :], is_row[:, None] & (at < depth)[None, :], 0.0)
            is_weight = (at < depth)[:, None] & (columns < width)[None, :]
            b = tl.load(weight + weight_rows[None, :] * depth + at[:, None], is_weight, 0)
            part = tl.dot(a.to(DTYPE), b.to(DTYPE), part, input_precision="ieee")
        total += part
    if pieces_each * piece_depth >= depth:
        total = _finish(total, scales, bias, columns, width)
    outputs = y + (first_piece * num_rows + rows)[:, None] * width + columns[None, :]
    tl.store(outputs, total, is_row[:, None] & (columns < width)[None, :])


@triton.jit(do_not_specialize=["num_rows", "num_pieces"])
def _add_pieces(pieces, scales, bias, y, num_rows, width, num_pieces, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = (columns < width)[None, :]
    total = tl.zeros((1, COLUMNS), tl.float32)
    for piece in range(num_pieces):
        total += tl.load(pieces + (piece * num_rows + row) * width + columns[None, :], is_column, 0.0)
    tl.store(y + row * width + columns[None, :], _finish(total, scales, bias, columns, width), is_column)


def _tile(weight: Weight) -> tuple[torch.dtype, dict[str, object]]:
    """The type in which products are taken, and the kernel's constants."""
    dtype = torch.float32 if weight.scales is not None else weight.data.dtype  # no 16-bit type holds every input
    name = str(dtype).removeprefix("torch.")
    depth = _TILE_DEPTH_BYTES // dtype.itemsize
    return dtype, {"DTYPE": getattr(tl, name), "ROWS": _TILE_ROWS, "COLUMNS": _TILE_COLUMNS, "DEPTH": depth}


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    (num_rows, depth), width, (dtype, tile) = x.shape, weight.out_features, _tile(weight)
    tiles = (triton.cdiv(num_rows, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS))
    piece_depth = _MIN_PIECE * triton.cdiv(depth * tiles[1], _WANTED_PROGRAMS * _MIN_PIECE)
    piece_depth = min(piece_depth, _TILE_DEPTH_BYTES * triton.cdiv(depth, _TILE_DEPTH_BYTES))
    num_pieces = triton.cdiv(depth, piece_depth)
    y = x.new_empty(num_rows, width)
    is_split = num_rows <= FEW_ROWS and num_pieces > 1
    sums = x.new_empty(num_pieces, num_rows, width) if is_split else y
    if num_rows > FEW_ROWS:  # the same rounding as in the kernel, and each column tile then reads half as much
        x = x.to(dtype)
    launch(
        _multiply, (*tiles, num_pieces if is_split else 1), x, weight.data, weight.scales, bias, sums, None, None,
        num_rows, width, depth, piece_depth, 1 if is_split else num_pieces, **tile,
    )  # fmt: skip
    if is_split:
        grid = (num_rows, triton.cdiv(width, 512))
        launch(_add_pieces, grid, sums, weight.scales, bias, y, num_rows, width, num_pieces, COLUMNS=512)
    return y


def expert_linear(x: Tensor, stacked: Weight, routing: Routing) -> Tensor:
    num_experts, (dtype, tile) = len(routing.starts) - 1, _tile(stacked)
    (num_pairs, depth), width = x.shape, stacked.out_features // num_experts
    y = x.new_empty(num_pairs, width)
    grid = (triton.cdiv(len(routing.weights), _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS), num_experts)
    launch(
        _multiply, grid, x.to(dtype), stacked.data, stacked.scales, None, y, routing.order, routing.starts,
        num_pairs, width, depth, depth, 1, **tile,
    )  # fmt: skip
    return y
