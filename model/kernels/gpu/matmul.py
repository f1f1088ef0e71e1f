"""This kernel computes x @ weight.T, and may end with a bias and a gated activation.

`width` is the number of output features (N), and `depth` is the number of input features (K). If the depth is split
among programs, the one that finishes last adds the pieces, so a matmul is always one launch.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import Routing, Weight
from .groups import most_tiles
from .launch import MAX_REGISTERS, launch
from .rowwise import activation_arguments, gated
from .tiles import MatmulTile, Tiles, tile_for

# Weights are padded with zeros to a multiple of this depth. At any other, Triton loses its wide loads and spills.
DEPTH_MULTIPLE = 16
_PIECE_COLUMNS = 128  # Pieces are counted as if tiles were this wide, so that the tile cannot change them.
_MIN_PIECE = 256
_MAX_TILE_DEPTH = 128
_MAX_SPLIT_TILES = 2**14
_FULL_SHARE = 0.75  # Tiles that occupy this share of the multiprocessors are not split, since pieces cost traffic.
_FULL_SHARE_OF_EXPERTS = 2  # This is higher, because some tiles in a grid for experts get no pairs.


@triton.jit
def _scale_and_bias(total, scales, bias, columns, width):
    if scales is not None:
        total *= tl.load(scales + columns, columns < width, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < width, 0.0)[None, :]
    return total


@triton.jit
def tile_columns(width, activation, COLUMNS: tl.constexpr):
    """Returns the program's columns. With an activation, they are some gates and then the values that those gate."""
    HALF: tl.constexpr = COLUMNS // 2
    offsets = tl.arange(0, COLUMNS)
    if activation is None:
        columns = tl.program_id(1) * COLUMNS + offsets
    else:
        features = tl.program_id(1) * HALF + offsets % HALF
        columns = features + tl.where(features < width // 2, offsets // HALF, 2) * (width // 2)
    return columns


@triton.jit
def _store_half(values, y, rows, is_row, index, width):
    columns = index * values.shape[1] + tl.arange(0, values.shape[1])
    tl.store(y + rows[:, None] * width + columns[None, :], values, is_row[:, None] & (columns < width)[None, :])


@triton.jit
def store_tile(total, activation, y, rows, is_row, width):
    """Stores the results for `tile_columns`. With an activation, y is half as wide as the matrix."""
    HALF: tl.constexpr = total.shape[1] // 2
    first, second = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
    if activation is None:  # At an odd width each value has its own address, and a whole tile's would spill.
        _store_half(first, y, rows, is_row, 2 * tl.program_id(1), width)
        _store_half(second, y, rows, is_row, 2 * tl.program_id(1) + 1, width)
    else:
        _store_half(gated(first, second, activation), y, rows, is_row, tl.program_id(1), width // 2)


@triton.jit
def finish_tile(total, rows, is_row, pieces, arrivals, scales, bias, activation, y, width):
    """Stores a program's sum, which is only one piece of its tile if the grid has a third axis.

    Each such program writes its piece and counts itself in `arrivals`. The last one adds all the pieces, in the order
    that an unsplit program uses, and resets the count. No program waits for another.
    """
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    columns = tile_columns(width, activation, COLUMNS)
    num_pieces = tl.num_programs(2)
    if num_pieces == 1:
        store_tile(_scale_and_bias(total, scales, bias, columns, width), activation, y, rows, is_row, width)
    else:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        pieces += tile.to(tl.int64) * num_pieces * ROWS * COLUMNS
        places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(pieces + tl.program_id(2) * ROWS * COLUMNS + places, total, is_row[:, None])
        # One thread does the atomic. The barriers extend its release and its acquire to the program's other threads.
        tl.debug_barrier()
        num_earlier = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu")
        tl.debug_barrier()
        if num_earlier == num_pieces - 1:
            tl.store(arrivals + tile, 0)
            whole = tl.zeros((ROWS, COLUMNS), tl.float32)
            for piece in range(num_pieces):  # These loads bypass the L1 cache, which does not see others' writes.
                whole += tl.load(pieces + piece * ROWS * COLUMNS + places, is_row[:, None], 0.0, cache_modifier=".cg")
            store_tile(_scale_and_bias(whole, scales, bias, columns, width), activation, y, rows, is_row, width)


@triton.jit
def multiply_tile(x, rows, is_row, weight, columns, width, depth, piece_depth, pieces_per_program, DEPTH: tl.constexpr):
    """Returns the sum of the program's pieces, for some rows of x and some output features."""
    ROWS: tl.constexpr = rows.shape[0]
    COLUMNS: tl.constexpr = columns.shape[0]
    first_piece = tl.program_id(2)
    weight_rows = columns.to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for piece in range(first_piece, first_piece + pieces_per_program):
        part = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, piece_depth, DEPTH):
            ks = piece * piece_depth + offset + tl.arange(0, DEPTH)
            a = tl.load(x + rows[:, None] * depth + ks[None, :], is_row[:, None] & (ks < depth)[None, :], 0.0)
            is_weight = (ks < depth)[:, None] & (columns < width)[None, :]
            b = tl.load(weight + weight_rows[None, :] * depth + ks[:, None], is_weight, 0)
            part = tl.dot(a, b, part, input_precision="ieee")
        total += part
    return total


@triton.jit(do_not_specialize=["num_rows", "pieces_per_program"])
def _matmul_kernel(
    x, weight, bias, activation, y, pieces, arrivals, num_rows, width, depth, piece_depth, pieces_per_program,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one tile of y, or one piece of it. The grid is (row tiles, column tiles, pieces or 1)."""
    row_offsets = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = row_offsets.to(tl.int64)
    is_row = row_offsets < num_rows
    columns = tile_columns(width, activation, COLUMNS)
    total = multiply_tile(x, rows, is_row, weight, columns, width, depth, piece_depth, pieces_per_program, DEPTH)
    finish_tile(total, rows, is_row, pieces, arrivals, None, bias, activation, y, width)


def inputs_for(x: Tensor, weight: Weight) -> Tensor:
    """Returns x in the dtype of the products, and padded like the weight. A layer's inputs usually are already.

    The cast must not move into the kernel. On Hopper, Triton would then hand x to `wgmma` in registers, and ptxas
    before 13.3 can overwrite those while the instruction still reads them.
    """
    dtype = weight.model_dtype
    missing = weight.data.shape[-1] - x.shape[1]
    return torch.nn.functional.pad(x.to(dtype), (0, missing)) if missing else x.to(dtype)


def tile_constants(tile: MatmulTile) -> dict[str, int]:
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    return {**shape, "num_warps": tile.warps, "num_stages": tile.stages}


def piece_depth_of(width: int, depth: int, wanted_programs: int) -> int:
    """Returns the depth of one piece. It depends only on the matrix's shape, so that the batch cannot change a sum."""
    piece_depth = _MIN_PIECE * triton.cdiv(depth * triton.cdiv(width, _PIECE_COLUMNS), wanted_programs * _MIN_PIECE)
    return int(min(piece_depth, _MAX_TILE_DEPTH * triton.cdiv(depth, _MAX_TILE_DEPTH)))


def new_arrivals(device: torch.device) -> Tensor:
    """Returns the counts of `finish_tile`. They are zero between launches, so all of a stream's matmuls share them."""
    return torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@dataclass(frozen=True, slots=True)
class Plan:
    """How one matmul is divided among programs, and the buffers that they write."""

    grid: tuple[int, int, int]
    piece_depth: int
    pieces_per_program: int
    y: Tensor
    pieces: Tensor  # [tiles, pieces, rows of a tile, columns of a tile], or empty if the depth is not split


def plan(x: Tensor, width: int, is_gated: bool, tile: MatmulTile, tiles: Tiles, routing: Routing | None = None) -> Plan:
    """x is as the kernel reads it. The result is float32, unless it is gated: it is then the next matmul's input.

    With a routing, the result has a row for each pair.
    """
    num_rows, depth = x.shape
    if routing is None:
        matrices_per_row = 1
        row_tiles = triton.cdiv(num_rows, tile.rows)
        enough_tiles = _MAX_SPLIT_TILES if tile.split else _FULL_SHARE * tiles.multiprocessors
    else:
        num_rows = len(routing.experts)
        matrices_per_row = routing.weights.shape[1]
        row_tiles = most_tiles(routing.order, routing.starts, tile.rows)
        enough_tiles = _FULL_SHARE_OF_EXPERTS * tiles.multiprocessors
    piece_depth = piece_depth_of(width * matrices_per_row, depth, tiles.order.matmul_programs)
    num_pieces = triton.cdiv(depth, piece_depth)
    column_tiles = triton.cdiv(width, tile.columns)
    num_tiles = row_tiles * column_tiles
    is_split = num_pieces > 1 and num_tiles < enough_tiles
    y = x.new_empty(num_rows, width // 2) if is_gated else x.new_empty(num_rows, width, dtype=torch.float32)
    pieces = x.new_empty(num_tiles if is_split else 0, num_pieces, tile.rows, tile.columns, dtype=torch.float32)
    grid = (row_tiles, column_tiles, num_pieces if is_split else 1)
    return Plan(grid, piece_depth, 1 if is_split else num_pieces, y, pieces)


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, activation: Activation | None, tiles: Tiles, arrivals: Tensor
) -> Tensor:
    inputs = inputs_for(x, weight)
    width, depth = weight.data.shape
    tile = tile_for(tiles.matmul, len(x))
    work = plan(inputs, width, activation is not None, tile, tiles)
    launch(
        _matmul_kernel, work.grid, inputs, weight.data, bias, activation and activation_arguments(activation), work.y,
        work.pieces, arrivals, len(x), width, depth, work.piece_depth, work.pieces_per_program, **tile_constants(tile),
        maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return work.y
