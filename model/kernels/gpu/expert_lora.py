"""These kernels add each pair's LoRA delta, in a shrink and an expand as lora.py does for rows.

A program gets a tile of one expert's pairs, and serves the adapters among them in turn. It reads where an adapter's
matrices are from `ExpertLoras.table`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import ExpertLoras, Routing
from .experts import pairs_and_rows
from .groups import find_tile, most_tiles
from .launch import launch
from .lora import _add_deltas, _rescale, _shrink_tile, expand_constants, new_result, shrink_constants
from .rowwise import activation_arguments, gated
from .tiles import Tiles

# These are the columns of `ExpertLoras.table`, and their number.
_RANK, _A, _B, _SCALES, _FACTORS, _ENTRIES = map(tl.constexpr, range(6))
_NO_PAIR = tl.constexpr(-2)  # A tile has this slot beyond its expert's pairs.


@triton.jit
def _pairs_of_tile(order, starts, slots, num_experts, per_token, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """Returns the program's expert, its tile of pairs, and their slots."""
    expert, start, stop = find_tile(starts, num_experts, ROWS, EXPERTS)
    pairs, rows, is_pair = pairs_and_rows(order, start, stop, per_token, ROWS)
    return expert, pairs, tl.load(slots + rows, is_pair, _NO_PAIR)


@triton.jit
def _address(entry, DTYPE: tl.constexpr):
    """Returns the pointer in an entry of the table. It is to a whole allocation, which torch aligns."""
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit(do_not_specialize=["num_pairs", "per_token", "pairs_per_row"])
def _expert_shrink_kernel(
    x, table, slots, order, starts, inner, num_experts, num_pairs, per_token, pairs_per_row, x_stride, depth, max_rank,
    DTYPE: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Writes a tile of inner, which is [parts, pieces, num_pairs, max_rank]. The grid is (tiles, pieces, parts)."""
    expert, pairs, pair_slots = _pairs_of_tile(order, starts, slots, num_experts, per_token, ROWS, EXPERTS)
    inputs = x + (pairs.to(tl.int32) // pairs_per_row).to(tl.int64)[:, None] * x_stride
    part = tl.program_id(2)
    outputs = inner + ((part * tl.num_programs(1) + tl.program_id(1)) * num_pairs + pairs)[:, None] * max_rank
    slot = tl.max(pair_slots)
    while slot >= 0:
        lora_rank = tl.load(table + slot * _ENTRIES + _RANK).to(tl.int32)
        a = _address(table + slot * _ENTRIES + _A, DTYPE) + (expert * tl.num_programs(2) + part) * lora_rank * depth
        _shrink_tile(inputs, (pair_slots == slot)[:, None], a, lora_rank, depth, outputs, PIECE, ROWS, DEPTH)
        slot = tl.max(tl.where(pair_slots < slot, pair_slots, -1))


@triton.jit
def _adapted_pairs(
    y, pair_slots, first_column, expert, inner, piece_stride, num_pieces, table, bounds, num_parts, width,
    DTYPE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Returns some columns of the pairs that y points to, as their adapters change them."""
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    values = tl.load(y + columns, (pair_slots > _NO_PAIR)[:, None] & (columns < width), 0.0)
    slot = tl.max(pair_slots)
    while slot >= 0:
        in_slot = (pair_slots == slot)[:, None]
        entries = table + slot * _ENTRIES
        b = _address(entries + _B, DTYPE) + expert * tl.load(entries + _RANK) * width
        scales = _address(entries + _SCALES, tl.float32) + expert * num_parts
        values = _add_deltas(
            values, in_slot, first_column, inner, piece_stride, num_pieces, b, entries + _RANK, 0, scales, bounds,
            num_parts, width,
        )  # fmt: skip
        if tl.load(entries + _FACTORS) != 0:
            factors = _address(entries + _FACTORS, tl.float32) + 2 * expert * width
            values = tl.where(in_slot, _rescale(values, factors, columns, width), values)
        slot = tl.max(tl.where(pair_slots < slot, pair_slots, -1))
    return values


@triton.jit(do_not_specialize=["num_pairs", "per_token", "num_parts", "num_pieces"])
def _expert_expand_kernel(
    inner, table, slots, order, starts, bounds, activation, y, result,
    num_experts, num_pairs, per_token, num_parts, num_pieces, max_rank, width, result_width,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Writes a tile of the result, which is y unless there is an activation. The grid is (tiles, column tiles)."""
    expert, pairs, pair_slots = _pairs_of_tile(order, starts, slots, num_experts, per_token, ROWS, EXPERTS)
    y += pairs[:, None] * width
    inner += pairs[:, None] * max_rank
    piece_stride = num_pairs.to(tl.int64) * max_rank
    first_column = tl.program_id(1) * COLUMNS
    values = _adapted_pairs(
        y, pair_slots, first_column, expert, inner, piece_stride, num_pieces, table, bounds, num_parts, width,
        DTYPE, COLUMNS,
    )  # fmt: skip
    if activation is not None:
        ups = _adapted_pairs(
            y, pair_slots, first_column + result_width, expert, inner, piece_stride, num_pieces, table, bounds,
            num_parts, width, DTYPE, COLUMNS,
        )  # fmt: skip
        values = gated(values, ups, activation)
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    is_output = (pair_slots > _NO_PAIR)[:, None] & (columns < result_width)
    tl.store(result + pairs[:, None] * result_width + columns, values, is_output)


def add_expert_lora(
    y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor, activation: Activation | None,
    tiles: Tiles,
) -> Tensor:  # fmt: skip
    assert x.stride(1) == 1 or x.shape[1] == 1
    depth = x.shape[1]
    num_pairs, width = y.shape
    num_pieces = triton.cdiv(depth, tiles.order.lora_piece_depth)
    num_tiles = most_tiles(routing.order, routing.starts, tiles.lora.rows)
    inner = y.new_empty(loras.num_parts, num_pieces, num_pairs, loras.max_rank)
    tensors = (loras.table, slots, routing.order, routing.starts)
    sizes = (routing.num_experts, num_pairs, routing.weights.shape[1])
    dtype = getattr(tl, str(loras.dtype).removeprefix("torch."))
    constants = {"DTYPE": dtype, "EXPERTS": triton.next_power_of_2(routing.num_experts)}
    launch(
        _expert_shrink_kernel, (num_tiles, num_pieces, loras.num_parts), x, *tensors, inner, *sizes,
        routing.pairs_per(x), x.stride(0), depth, loras.max_rank, **constants, **shrink_constants(tiles, depth),
    )  # fmt: skip
    result = new_result(y, activation, loras.dtype)
    launch(
        _expert_expand_kernel, (num_tiles, triton.cdiv(width, tiles.lora.columns)), inner, *tensors,
        loras.bounds, activation and activation_arguments(activation), y, result, *sizes, loras.num_parts, num_pieces,
        loras.max_rank, width, result.shape[1], **constants, **expand_constants(tiles, activation),
    )  # fmt: skip
    return result
