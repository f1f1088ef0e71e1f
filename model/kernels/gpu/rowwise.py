"""These are the RMS norm and SiLU kernels. They are batch-invariant because no program sees more than one row."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch


@triton.jit
def _rms_norm_kernel(x, addend, gains, y, row_width, width, eps, BLOCK: tl.constexpr):
    """Normalizes one segment of `width` features, such as a head. The grid is (rows, segments)."""
    offsets = tl.arange(0, BLOCK)
    is_inside = offsets < width
    columns = tl.program_id(1) * width + offsets
    indices = tl.program_id(0).to(tl.int64) * row_width + columns
    values = tl.load(x + indices, is_inside, 0.0)
    if addend is not None:
        values += tl.load(addend + indices, is_inside, 0.0)
        tl.store(x + indices, values, is_inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(y + indices, values * scale * tl.load(gains + columns, is_inside, 0.0), is_inside)


@triton.jit
def _silu_mul_kernel(gate_up, y, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * width + offsets, offsets < width, 0.0)
    up = tl.load(gate_up + (row * 2 + 1) * width + offsets, offsets < width, 0.0)
    tl.store(y + row * width + offsets, gate / (1 + tl.exp(-gate)) * up, offsets < width)


def normalize(x: Tensor, addend: Tensor | None, gains: Tensor, eps: float, y: Tensor) -> None:
    """Writes to y the RMS norm of each of a row's first segments. gains: [num_segments, width]"""
    num_segments, width = gains.shape
    block = triton.next_power_of_2(width)
    launch(
        _rms_norm_kernel, (len(x), num_segments), x, addend, gains, y, x.shape[1], width, float(eps),
        BLOCK=block, num_warps=max(1, min(8, block // 256)),
    )  # fmt: skip


def silu_mul(gate_up: Tensor) -> Tensor:
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    y = gate_up.new_empty(num_rows, width)
    launch(_silu_mul_kernel, (num_rows, triton.cdiv(width, 1024)), gate_up, y, width, BLOCK=1024)
    return y
