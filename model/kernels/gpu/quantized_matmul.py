"""These kernels multiply by quantized weights, for dense layers and for experts.

They compute weight @ x.T, since Hopper's tensor cores take only the left operand from registers, where the weights are
widened. A tile then needs no more than 16 rows of x. The names are those of matmul.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import Routing, Weight
from . import dequantize
from .dequantize import Tables, load_tile
from .experts import pairs_and_rows, tile_for_experts
from .groups import find_tile
from .launch import launch
from .matmul import finish_tile, plan, tile_columns, tile_constants
from .rowwise import activation_arguments
from .tiles import Tiles, tile_for

_ARRANGED_INPUTS = 1024  # A program that arranges x writes this many values.


@triton.jit(do_not_specialize=["pairs_per_row"])
def _arrange_inputs_kernel(
    x, input_order, experts, arranged, num_experts, pairs_per_row, in_features, depth, INPUTS: tl.constexpr,
):  # fmt: skip
    """Casts and pads a part of one row of x, and puts it in the weight's `input_order`."""
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)
    inputs = places
    if experts is not None:  # A padding row's pairs have no expert, and may take any order.
        input_order += tl.minimum(tl.load(experts + row), num_experts - 1) * depth
    if input_order is not None:
        inputs = tl.load(input_order + inputs, places < depth, -1)
    values = tl.load(x + row // pairs_per_row * in_features + inputs, (inputs >= 0) & (inputs < in_features), 0.0)
    tl.store(arranged + row * depth + places, values, places < depth)


@triton.jit
def _add_product(total, weights, rows, is_row, step):
    """Returns total + weights @ x.T for one step along the inputs. `rows` points to the start of each row of x."""
    DEPTH: tl.constexpr = weights.shape[1]
    x = tl.load(rows[None, :] + (tl.arange(0, DEPTH) + step * DEPTH)[:, None], is_row[None, :], 0.0)
    # Adding zero makes Triton wait for the product before the next step overwrites the weights' registers. Without
    # it, the loop has the wgmma race that docs/kernels.md describes.
    return tl.dot(weights, x, total, input_precision="ieee") + 0.0


@triton.jit
def _multiply_quantized_tile(
    x, rows, is_row, words, group_scales, zeros, table, columns, width, depth, piece_steps, program_steps,
    ENCODING: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Returns the sum of the program's pieces, for some rows of x and some output features."""
    ROWS: tl.constexpr = rows.shape[0]
    COLUMNS: tl.constexpr = columns.shape[0]
    first_step = tl.program_id(2) * program_steps
    piece_end = first_step + piece_steps
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    part = tl.zeros((COLUMNS, ROWS), tl.float32)
    # One loop runs through all the pieces, so that the loads stay ahead of the products between them.
    for step in range(first_step, tl.minimum(first_step + program_steps, depth // DEPTH)):
        if step == piece_end:
            total += part
            part = tl.zeros((COLUMNS, ROWS), tl.float32)
            piece_end += piece_steps
        weights = load_tile(
            words, group_scales, zeros, table, columns, step, width, depth, x.dtype.element_ty,
            ENCODING, BITS, GROUP, HALF, DEPTH, RUN,
        )  # fmt: skip
        part = _add_product(part, weights, x + rows * depth, is_row, step)
    return (total + part).T


@triton.jit(do_not_specialize=["num_rows", "piece_steps", "program_steps"])
def _quantized_matmul_kernel(
    x, words, group_scales, zeros, table, scales, bias, activation, y, pieces, arrivals,
    num_rows, width, depth, piece_steps, program_steps,
    ENCODING: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes one tile of y, or one piece of it. The grid is (row tiles, column tiles, pieces or 1)."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    is_row = rows < num_rows
    total = _multiply_quantized_tile(
        x, rows, is_row, words, group_scales, zeros, table, tile_columns(width, activation, COLUMNS), width, depth,
        piece_steps, program_steps, ENCODING, BITS, GROUP, HALF, RUN, DEPTH,
    )  # fmt: skip
    finish_tile(total, rows, is_row, pieces, arrivals, scales, bias, activation, y, width)


@triton.jit(do_not_specialize=["pairs_per_row", "piece_steps", "program_steps"])
def _quantized_expert_matmul_kernel(
    x, words, group_scales, zeros, table, scales, bias, activation, y, pieces, arrivals, order, starts,
    num_experts, pairs_per_row, width, depth, piece_steps, program_steps, words_stride, scales_stride, zeros_stride,
    ENCODING: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Computes one tile of y, or one piece of it. The grid is (tiles of pairs, column tiles, pieces or 1)."""
    expert, start, stop = find_tile(starts, num_experts, ROWS, EXPERTS)
    if start >= stop:
        return
    pairs, rows, is_pair = pairs_and_rows(order, start, stop, pairs_per_row, ROWS)
    words += expert * words_stride
    if group_scales is not None:
        group_scales += expert * scales_stride
    if zeros is not None:
        zeros += expert * zeros_stride
    if scales is not None:
        scales += expert * width
    if bias is not None:
        bias += expert * width
    total = _multiply_quantized_tile(
        x, rows, is_pair, words, group_scales, zeros, table, tile_columns(width, activation, COLUMNS), width, depth,
        piece_steps, program_steps, ENCODING, BITS, GROUP, HALF, RUN, DEPTH,
    )  # fmt: skip
    finish_tile(total, pairs, is_pair, pieces, arrivals, scales, bias, activation, y, width)


def _arrange_inputs(x: Tensor, weight: Weight, routing: Routing | None = None) -> Tensor:
    """Returns x as the matmuls read it. With a routing, each pair gets a row, in its expert's `input_order`."""
    assert weight.scheme is not None and x.is_contiguous()
    depth = weight.scheme.depth
    if weight.input_order is None and x.shape[1] == depth and x.dtype is weight.model_dtype:
        return x
    experts = None if routing is None else routing.experts
    sizes = (0, 1) if routing is None else (routing.num_experts, routing.pairs_per(x))
    arranged = x.new_empty(len(x if experts is None else experts), depth, dtype=weight.model_dtype)
    launch(
        _arrange_inputs_kernel, (len(arranged), triton.cdiv(depth, _ARRANGED_INPUTS)),
        x, weight.input_order, experts, arranged, *sizes, weight.in_features, depth, INPUTS=_ARRANGED_INPUTS,
    )  # fmt: skip
    return arranged


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    activation: Activation | None,
    tiles: Tiles,
    arrivals: Tensor,
    tables: Tables,
) -> Tensor:
    inputs = _arrange_inputs(x, weight)
    num_rows, depth = inputs.shape
    width = weight.out_features
    tile = tile_for(tiles.quantized_matmul, num_rows)
    work = plan(inputs, width, activation is not None, tile, tiles)
    piece_steps = work.piece_depth // tile.depth
    launch(
        _quantized_matmul_kernel, work.grid, inputs, *dequantize.operands(weight, tables), weight.scales, bias,
        activation and activation_arguments(activation), work.y, work.pieces, arrivals,
        num_rows, width, depth, piece_steps, piece_steps * work.pieces_per_program,
        **dequantize.constants(weight, tiles), **tile_constants(tile),
    )  # fmt: skip
    return work.y


def expert_linear(
    x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, activation: Activation | None, tiles: Tiles,
    arrivals: Tensor, tables: Tables,
) -> Tensor:  # fmt: skip
    inputs = _arrange_inputs(x, weight, None if weight.input_order is None else routing)
    width = weight.out_features
    tile = tile_for_experts(tiles.quantized_matmul, routing)
    work = plan(inputs, width, activation is not None, tile, tiles, routing)
    piece_steps = work.piece_depth // tile.depth
    operands = dequantize.operands(weight, tables)
    strides = [0 if part is None else part.stride(0) for part in operands[:3]]
    launch(
        _quantized_expert_matmul_kernel, work.grid, inputs, *operands, weight.scales, bias,
        activation and activation_arguments(activation), work.y, work.pieces, arrivals, routing.order, routing.starts,
        routing.num_experts, routing.pairs_per(inputs), width, inputs.shape[1],
        piece_steps, piece_steps * work.pieces_per_program, *strides,
        EXPERTS=triton.next_power_of_2(routing.num_experts),
        **dequantize.constants(weight, tiles), **tile_constants(tile),
    )  # fmt: skip
    return work.y
