"""Norms and the activation. No program sees more than one row."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch


@triton.jit
def _normalize(x, addend, gains, y, row_width, width, eps, BLOCK: tl.constexpr):
    """The grid is rows, and stretches of `width` from each row's start, which have gains of their own."""
    at = tl.arange(0, BLOCK)
    is_inside, own = at < width, tl.program_id(1) * width + at
    places = tl.program_id(0).to(tl.int64) * row_width + own
    values = tl.load(x + places, is_inside, 0.0)
    if addend is not None:
        values += tl.load(addend + places, is_inside, 0.0)
        tl.store(x + places, values, is_inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(y + places, values * scale * tl.load(gains + own, is_inside, 0.0), is_inside)


@triton.jit
def _silu_mul(gate_up, y, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * width + at, at < width, 0.0)
    up = tl.load(gate_up + (row * 2 + 1) * width + at, at < width, 0.0)
    tl.store(y + row * width + at, gate / (1 + tl.exp(-gate)) * up, at < width)


def normalize(x: Tensor, addend: Tensor | None, gains: Tensor, eps: float, y: Tensor) -> None:
    """gains: [num_stretches, width]"""
    num_stretches, width = gains.shape
    block = triton.next_power_of_2(width)
    launch(
        _normalize, (len(x), num_stretches), x, addend, gains, y, x.shape[1], width, float(eps),
        BLOCK=block, num_warps=max(1, min(8, block // 256)),
    )  # fmt: skip


def silu_mul(gate_up: Tensor) -> Tensor:
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(num_rows, width)
    launch(_silu_mul, (num_rows, triton.cdiv(width, 1024)), gate_up, y, width, BLOCK=1024)
    return y
