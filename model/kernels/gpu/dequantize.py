"""These functions widen a tile of quantized weights in registers, to the left operand of a `tl.dot`.

The codes stay in the rows that grouping.py made, and are read as 32-bit words. Each integer instruction then works on
a *pair*, which is two 16-bit floats in one register. That shuffles a tile's codes, so `lay_out` stores them in the
order that the shuffle undoes.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Weight
from ..quantized import Encoding
from .tiles import Tiles

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The largest group scale of a row is brought just below 2 to this power. No code's value then overflows float16, and
# a scale that is 500,000 times smaller is still a normal number.
_SCALE_EXPONENT = 6
_MIN_EXPONENT = -100  # A row's own scale stays a normal float32.
_LOOKED_UP = (Encoding.E2M1, Encoding.NF4, Encoding.FP4)
Tables = dict[tuple[Encoding, torch.dtype], Tensor]


@triton.jit
def _permute_bytes(low, high, selectors):
    """Works as PTX's `prmt`: each of the four lowest nibbles of `selectors` picks one of the operands' eight bytes."""
    if _IS_INTERPRETED:  # The interpreter runs no assembly.
        picked = tl.zeros_like(selectors)
        for place in tl.static_range(4):
            selector = selectors >> 4 * place & 7
            picked |= (tl.where(selector < 4, low, high) >> 8 * (selector & 3) & 255) << 8 * place
    else:
        operands = [low, high, selectors]
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return picked


@triton.jit
def _mask_and_set(pairs, MASK: tl.constexpr, BITS: tl.constexpr):
    """Returns pairs & MASK | BITS. The compiler would take two instructions for it."""
    if _IS_INTERPRETED:
        result = pairs & MASK | BITS
    else:
        operands = [pairs, tl.full(pairs.shape, MASK, tl.int32), tl.full(pairs.shape, BITS, tl.int32)]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    return result


@triton.jit
def _unpair(pairs, HALF: tl.constexpr):
    """Returns the two floats of each pair, the low one first. With shifts, the compiler would shuffle the halves."""
    if _IS_INTERPRETED:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return tl.interleave(low, high).to(HALF, bitcast=True)


@triton.jit
def _look_up_bytes(codes, table):
    """Returns the bytes that the four lowest nibbles of `codes` select from a table of 16, which is four words."""
    table += tl.zeros((1, 1), tl.int32)  # If the words were scalars, the tile would pass through shared memory.
    lower = _permute_bytes(tl.load(table), tl.load(table + 1), codes & 0x7777)
    upper = _permute_bytes(tl.load(table + 2), tl.load(table + 3), codes & 0x7777)
    return _permute_bytes(lower, upper, _mask_and_set(codes >> 1, 0x4444, 0x3210))


@triton.jit
def _look_up(words, table, HALF: tl.constexpr):
    """Returns the values of the words' 4-bit codes, in order. The table has 16 low bytes and then 16 high bytes."""
    codes = tl.interleave(words, words >> 16)
    low = _look_up_bytes(codes, table)
    high = _look_up_bytes(codes, table + 4)
    first = _permute_bytes(low, high, tl.full(codes.shape, 0x5140, tl.int32))
    second = _permute_bytes(low, high, tl.full(codes.shape, 0x7362, tl.int32))
    return _unpair(tl.interleave(first, second), HALF)


@triton.jit
def _decode(words, table, ENCODING: tl.constexpr, HALF: tl.constexpr, IS_FLOAT32: tl.constexpr):
    """Returns the value of each code plus an offset, and that offset. A word's values stay next to each other."""
    # Where this power of two is the leading bit of a float, the mantissa's bits count whole numbers.
    ONES: tl.constexpr = 1 << HALF.fp_mantissa_width
    ONES_PAIR: tl.constexpr = (HALF.exponent_bias + HALF.fp_mantissa_width) * ONES * 0x10001
    if ENCODING == "INT4":
        pairs = tl.interleave(tl.interleave(words, words >> 8), tl.interleave(words >> 4, words >> 12))
        values = _unpair(_mask_and_set(pairs, 0x000F000F, ONES_PAIR), HALF)
    elif ENCODING == "INT8":  # A bfloat16 mantissa has only 7 bits, so the sign bit's 128 is subtracted separately.
        pairs = tl.interleave(words, words >> 8)
        values = _unpair(_mask_and_set(pairs, 0x007F007F, ONES_PAIR), HALF)
        values -= _unpair(_mask_and_set(pairs, 0x00800080, ONES_PAIR), HALF)
    elif ENCODING == "FP8":  # The fields move to their places in the wider float, and a factor corrects the bias.
        pairs = tl.interleave(words << 8, words)
        signs = pairs & ~0x7FFF7FFF
        values = _unpair(signs | (pairs & 0x7F007F00) >> (11 - HALF.fp_mantissa_width), HALF)
        values *= tl.full((), 2.0 ** (HALF.exponent_bias - 7), tl.float32).to(HALF)
    else:
        values = _look_up(words, table, HALF)
        if IS_FLOAT32:  # The table's second half makes up what 16 bits cannot hold.
            values = values.to(tl.float32) + _look_up(words, table + 8, HALF).to(tl.float32)
    return values, ONES + 8 if ENCODING == "INT4" else 0


@triton.jit
def _load_groups(terms, columns, record, width, GROUPS: tl.constexpr):
    """Returns the [columns, GROUPS, 1] scales or zero points of one record, which `_in_records` has laid out."""
    DTYPE: tl.constexpr = terms.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    WORDS: tl.constexpr = (GROUPS * BITS + 31) // 32
    places = (record * WORDS + tl.arange(0, WORDS))[None, :] * width + columns[:, None]
    fields = tl.load(terms.to(tl.pointer_type(tl.int32)) + places, (columns < width)[:, None])
    if GROUPS == 4 * WORDS:
        fields = tl.interleave(fields, fields >> 16)
    if GROUPS > WORDS:
        fields = tl.interleave(fields, fields >> BITS)
    return fields.to(tl.core.get_int_dtype(BITS, True)).to(DTYPE, bitcast=True)[:, :, None]


@triton.jit
def load_tile(
    words, group_scales, zeros, table, columns, step, width, depth, DTYPE: tl.constexpr, ENCODING: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Returns the [columns, DEPTH] weights of one step along the inputs, times their group scales and in DTYPE."""
    COLUMNS: tl.constexpr = columns.shape[0]
    WORDS: tl.constexpr = DEPTH * BITS // 32
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    rows = tl.minimum(columns, width - 1).to(tl.int64) * (depth // DEPTH)
    packed = tl.load(words + (rows[:, None] + step) * WORDS + tl.arange(0, WORDS)[None, :])
    values, offset = _decode(packed, table, ENCODING, HALF, DTYPE.is_fp32())
    # Four threads take turns at holding RUN values of a row for the tensor cores. This order leaves each thread with
    # the words that it has decoded, so that no weight passes through shared memory.
    values = values.reshape(COLUMNS, 4, DEPTH // 4 // RUN, RUN).permute(0, 2, 1, 3)
    values = values.reshape(COLUMNS, GROUPS, DEPTH // GROUPS)
    record = step // ((GROUP + DEPTH - 1) // DEPTH)
    if zeros is not None:
        values -= (_load_groups(zeros, columns, record, width, GROUPS).to(tl.float32) + offset).to(values.dtype)
    elif ENCODING == "INT4":
        values -= tl.cast(offset, tl.float32).to(HALF)
    if group_scales is not None:
        scales = _load_groups(group_scales, columns, record, width, GROUPS)
        values = values.to(scales.dtype) * scales
    return values.to(DTYPE).reshape(COLUMNS, DEPTH)


def code_places(encoding: Encoding, tiles: Tiles) -> Tensor:
    """Returns, for each input of a tile, the place in the stored tile from which `load_tile` takes its code."""
    places = torch.arange(tiles.quantized_depth)
    if encoding not in _LOOKED_UP:  # A pair has one code from each half of its word.
        places = places.view(-1, 2, 16 // encoding.bits).mT
    return places.reshape(4, -1, tiles.order.quantized_run).transpose(0, 1).flatten()


def _half(weight: Weight) -> torch.dtype:
    """Returns the 16-bit dtype in which a weight's codes are decoded."""
    products = weight.model_dtype if weight.group_scales is None else weight.group_scales.dtype
    return torch.bfloat16 if products is torch.bfloat16 else torch.float16


def make_tables(device: torch.device) -> Tables:
    """Returns the tables of `_look_up`. Each has the bytes of the rounded values, then those of the rounding errors."""
    tables = {}
    for encoding in _LOOKED_UP:
        for half in (torch.bfloat16, torch.float16):
            rounded = encoding.table.to(half)
            terms = torch.stack([rounded, (encoding.table - rounded).to(half)])
            tables[encoding, half] = terms.view(torch.uint8).view(2, 16, 2).mT.flatten().view(torch.int32).to(device)
    return tables


def operands(weight: Weight, tables: Tables) -> tuple[Tensor | None, ...]:
    """Returns the first arguments of `load_tile`."""
    assert weight.scheme is not None
    table = tables.get((weight.scheme.encoding, _half(weight)))
    return weight.data.view(torch.int32), weight.group_scales, weight.zeros, table


def constants(weight: Weight, tiles: Tiles) -> dict[str, Any]:
    """Returns the constants of `load_tile`, apart from DTYPE and DEPTH."""
    assert weight.scheme is not None
    encoding = weight.scheme.encoding
    return {
        "ENCODING": "TABLE" if encoding in _LOOKED_UP else encoding.name,
        "BITS": encoding.bits,
        "RUN": tiles.order.quantized_run,
        "GROUP": tiles.quantized_depth if weight.group_scales is None else weight.scheme.group_size,
        "HALF": tl.bfloat16 if _half(weight) is torch.bfloat16 else tl.float16,
    }


def _normalize_scales(weight: Weight) -> Weight:
    """Moves a power of two from each row's group scales into its own scale, which keeps float16 within its range.

    The group scales get the model's dtype if that holds them exactly. Otherwise they are applied in float32.
    """
    if weight.group_scales is None:
        return weight
    stored = weight.group_scales.dtype
    dtype = weight.model_dtype if stored is weight.model_dtype or stored.itemsize == 1 else torch.float32
    group_scales = weight.group_scales.float()
    exponents = group_scales.abs().amax(dim=1).frexp().exponent.clamp(min=_MIN_EXPONENT) - _SCALE_EXPONENT
    powers = (exponents + 127 << 23).view(torch.float32)  # These are the bits of 2 ** exponents.
    scales = powers if weight.scales is None else weight.scales * powers
    return replace(weight, scales=scales, group_scales=(group_scales / powers[:, None]).to(dtype))


def _in_records(terms: Tensor | None, num_groups: int, per_record: int) -> Tensor | None:
    """Returns [outputs, groups] scales or zero points as [records, words, outputs, terms in a word].

    A *record* has the groups of one tile, padded to whole 32-bit words. Triton loads nothing narrower ahead of its use.
    """
    if terms is None:
        return None
    per_word = 4 // terms.dtype.itemsize
    records = F.pad(terms, (0, num_groups - terms.shape[1])).unflatten(1, (-1, per_record))
    words: Tensor = F.pad(records, (0, -per_record % per_word)).unflatten(2, (-1, per_word))
    return words.permute(1, 2, 0, 3)


def _shuffled(data: Tensor, encoding: Encoding, tiles: Tiles) -> Tensor:
    """Returns rows of whole tiles, given as bytes, with each code moved to its place in `code_places`."""
    codes = torch.stack([data & 15, data >> 4], dim=2) if encoding.bits == 4 else data
    sources = code_places(encoding, tiles).argsort().to(data.device)
    codes = codes.reshape(-1, len(sources)).index_select(1, sources).view(len(data), -1)
    return codes[:, 1::2] << 4 | codes[:, ::2] if encoding.bits == 4 else codes


def lay_out(weight: Weight, tiles: Tiles) -> Weight:
    """Pads a row-major weight to whole tiles, shuffles those, and puts its group scales and zero points in records."""
    tile_depth = tiles.quantized_depth
    weight = _normalize_scales(weight)
    scheme = weight.scheme
    assert scheme is not None
    missing = -scheme.depth % tile_depth
    depth = scheme.depth + missing
    counts = (depth // scheme.group_size, max(1, tile_depth // scheme.group_size))
    padded = F.pad(weight.data.view(torch.uint8), (0, missing * scheme.encoding.bits // 8))
    return replace(
        weight,
        data=_shuffled(padded, scheme.encoding, tiles).view(weight.data.dtype),
        scheme=replace(scheme, depth=depth),
        group_scales=_in_records(weight.group_scales, *counts),
        zeros=_in_records(weight.zeros, *counts),
        input_order=None if weight.input_order is None else F.pad(weight.input_order, (0, missing), value=-1),
    )
