"""These functions convert between floats and the elements of a KV cache.

An fp8 cache is passed as bytes and converted with integer instructions, because Triton has no e4m3 type on the A100.
"""

import triton
import triton.language as tl

E4M3_PER_HALF = tl.constexpr(256.0)  # An e4m3 number is this multiple of the float16 with its exponent and mantissa.


@triton.jit
def to_cache(x, scales, dtype: tl.constexpr):
    """Rounds float32 to a cache's elements. With `scales`, those are the e4m3 codes of x / scales, which saturate."""
    if scales is None:
        elements = x.to(dtype)
    else:
        scaled = tl.div_rn(x, tl.broadcast_to(scales, x.shape))
        magnitude = tl.minimum(tl.abs(scaled), 448.0)
        power = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
        # Floats from 2^20 times this power on are as far apart as e4m3's numbers are here, so the sum rounds.
        offset = power + (20 << 23)
        steps = (magnitude + offset.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - offset
        codes = ((power >> 20) - (121 << 3) + steps) | (scaled.to(tl.int32, bitcast=True) >> 24 & 0x80)
        elements = tl.where(x != x, 0x7F, codes).to(dtype)
    return elements


@triton.jit
def load_cached(pointers, mask, dtype: tl.constexpr):
    """Loads a cache's elements in `dtype`. Those of an fp8 cache come divided by E4M3_PER_HALF."""
    elements = tl.load(pointers, mask, 0)
    if elements.dtype == tl.int8:
        # The shift leaves a copy of the sign in the exponent's top bit. That bit must be set only for NaN, which is
        # the one code whose increment carries into it.
        shifted = elements.to(tl.int16) << 7
        elements = (shifted ^ ((shifted + 0x80) & 0x4000)).to(tl.float16, bitcast=True).to(dtype)
    return elements
