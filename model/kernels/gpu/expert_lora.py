"""These kernels add each pair's LoRA delta, in a shrink and an expand as lora.py does for rows.

A program gets a tile of one expert's pairs, and serves the adapters among them in turn. It reads where an adapter's
matrices are from `ExpertLoras.table`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..operands import ExpertLoras, Routing
from .experts import _find_tile, most_tiles
from .launch import launch
from .lora import _expand_tile, _rescale_tile, _shrink_tile, expand_constants, shrink_constants
from .tiles import Tiles

# These are the columns of `ExpertLoras.table`, and their number.
_RANK, _A, _B, _SCALES, _FACTORS, _ENTRIES = map(tl.constexpr, range(6))


@triton.jit
def _pairs_of_tile(order, starts, slots, num_experts, per_token, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """Returns the program's expert, its tile of pairs, and their slots, which are -1 beyond the expert's pairs."""
    expert, start, stop = _find_tile(starts, num_experts, ROWS, EXPERTS)
    is_pair = start + tl.arange(0, ROWS) < stop
    pairs = tl.load(order + start + tl.arange(0, ROWS), is_pair, 0)
    return expert, pairs, tl.load(slots + pairs.to(tl.int32) // per_token, is_pair, -1)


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


@triton.jit(do_not_specialize=["num_pairs", "per_token", "num_parts", "num_pieces"])
def _expert_expand_kernel(
    inner, table, slots, order, starts, bounds, y, num_experts, num_pairs, per_token, num_parts, num_pieces, max_rank,
    width, DTYPE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """Adds the deltas to a tile of y, and then applies gains and shifts. The grid is (tiles of pairs, column tiles)."""
    expert, pairs, pair_slots = _pairs_of_tile(order, starts, slots, num_experts, per_token, ROWS, EXPERTS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    outputs = y + pairs[:, None] * width + columns
    piece_stride = num_pairs.to(tl.int64) * max_rank
    slot = tl.max(pair_slots)
    while slot >= 0:
        in_slot = (pair_slots == slot)[:, None]
        entries = table + slot * _ENTRIES
        lora_rank = tl.load(entries + _RANK).to(tl.int32)
        b = _address(entries + _B, DTYPE) + expert * lora_rank * width
        scales = _address(entries + _SCALES, tl.float32) + expert * num_parts
        values = tl.load(outputs, in_slot & (columns < width), 0.0)
        for part in range(num_parts):
            values = _expand_tile(
                values, inner + piece_stride * num_pieces * part + pairs[:, None] * max_rank, in_slot, num_pieces,
                piece_stride, b, lora_rank, scales + part, bounds + part, width, ROWS, COLUMNS,
            )  # fmt: skip
        if tl.load(entries + _FACTORS) != 0:
            values = _rescale_tile(
                values, _address(entries + _FACTORS, tl.float32) + 2 * expert * width, columns, width
            )
        tl.store(outputs, values, in_slot & (columns < width))
        slot = tl.max(tl.where(pair_slots < slot, pair_slots, -1))


def add_expert_lora(y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor, tiles: Tiles) -> None:
    assert x.stride(1) == 1 or x.shape[1] == 1
    depth = x.shape[1]
    num_pairs, width = y.shape
    num_pieces = triton.cdiv(depth, tiles.order.lora_piece_depth)
    num_tiles = most_tiles(routing, tiles.lora.rows)
    inner = y.new_empty(loras.num_parts, num_pieces, num_pairs, loras.max_rank)
    tensors = (loras.table, slots, routing.order, routing.starts)
    sizes = (routing.num_experts, num_pairs, routing.weights.shape[1])
    dtype = getattr(tl, str(loras.dtype).removeprefix("torch."))
    constants = {"DTYPE": dtype, "EXPERTS": triton.next_power_of_2(routing.num_experts)}
    launch(
        _expert_shrink_kernel, (num_tiles, num_pieces, loras.num_parts), x, *tensors, inner, *sizes,
        routing.pairs_per(x), x.stride(0), depth, loras.max_rank, **constants, **shrink_constants(tiles, depth),
    )  # fmt: skip
    launch(
        _expert_expand_kernel, (num_tiles, triton.cdiv(width, tiles.lora.columns)), inner, *tensors, loras.bounds, y,
        *sizes, loras.num_parts, num_pieces, loras.max_rank, width, **constants, **expand_constants(tiles),
    )  # fmt: skip
