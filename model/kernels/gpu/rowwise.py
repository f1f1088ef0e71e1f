"""These are the norm, scale and activation kernels. They are batch-invariant, as no program sees more than one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....core.model_spec import Activation
from .launch import launch

_BLOCK = 1024


@triton.jit
def _add_parts(pointers, stride, mask, PARTS: tl.constexpr):
    """Returns the sum of the ranks' parts, which are `stride` apart, in rank order."""
    total = tl.load(pointers, mask, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def _sum_parts_kernel(parts, y, count, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = _add_parts(parts + indices, tl.cast(count, tl.int64), indices < count, PARTS)
    tl.store(y + indices, total, indices < count)


@triton.jit
def _rms_norm_kernel(x, addend, gains, y, row_width, width, eps, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    """Normalizes one segment of `width` features, such as a head. The grid is (rows, segments)."""
    offsets = tl.arange(0, BLOCK)
    is_inside = offsets < width
    columns = tl.program_id(1) * width + offsets
    indices = tl.program_id(0).to(tl.int64) * row_width + columns
    values = tl.load(x + indices, is_inside, 0.0)
    if addend is not None:
        values += _add_parts(addend + indices, tl.num_programs(0).to(tl.int64) * row_width, is_inside, PARTS)
        tl.store(x + indices, values, is_inside)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(y + indices, values * scale * tl.load(gains + columns, is_inside, 0.0), is_inside)


@triton.jit
def _add_and_scale_kernel(x, addend, scale, width, BLOCK: tl.constexpr):
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    indices = tl.program_id(0).to(tl.int64) * width + offsets
    total = tl.load(x + indices, offsets < width, 0.0) + tl.load(addend + indices, offsets < width, 0.0)
    tl.store(x + indices, total * tl.load(scale), offsets < width)


@triton.jit
def _soft_cap_kernel(x, width, cap, BLOCK: tl.constexpr):
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    indices = tl.program_id(0).to(tl.int64) * width + offsets
    values = tl.load(x + indices, offsets < width, 0.0)
    power = tl.exp(tl.abs(values) * (-2 / cap))  # The exponent is never positive, so this cannot overflow.
    magnitudes = (1 - power) / (1 + power) * cap
    tl.store(x + indices, tl.where(values < 0, -magnitudes, magnitudes), offsets < width)


@triton.jit
def gated(gates, values, activation):
    """Returns the values times the activation of the gates. `activation` comes from `activation_arguments`."""
    slope, cubic, shift, limit, is_sigmoid = activation
    # A NaN fails these comparisons, and so stays a NaN.
    g = tl.where(gates > limit, limit, gates)
    u = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values)) + shift
    return tl.where(is_sigmoid > 0, 1.0, g) / (1 + tl.exp(-g * (slope + cubic * g * g))) * u


@triton.jit
def _gate_kernel(gates, values, y, width, gate_stride, value_stride, activation, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gates + row * gate_stride + offsets, offsets < width, 0.0).to(tl.float32)
    u = tl.load(values + row * value_stride + offsets, offsets < width, 0.0).to(tl.float32)
    tl.store(y + row * width + offsets, gated(g, u, activation), offsets < width)


def activation_arguments(activation: Activation) -> tuple[float, ...]:
    """Returns an activation as one kernel argument. It holds only floats, so all activations share the machine code."""
    fields = (activation.slope, activation.cubic, activation.shift, activation.limit, activation.is_sigmoid)
    return tuple(map(float, fields))


def sum_parts(parts: Tensor) -> Tensor:
    y = parts.new_empty(parts.shape[1:])
    launch(_sum_parts_kernel, (triton.cdiv(y.numel(), _BLOCK),), parts, y, y.numel(), PARTS=len(parts), BLOCK=_BLOCK)
    return y


def normalize(x: Tensor, addend: Tensor | None, gains: Tensor, eps: float, y: Tensor) -> None:
    """Writes to y the RMS norm of each of a row's first segments. gains: [num_segments, width]"""
    num_segments, width = gains.shape
    block = triton.next_power_of_2(width)
    num_parts = len(addend) if addend is not None and addend.dim() == 3 else 1
    launch(
        _rms_norm_kernel, (len(x), num_segments), x, addend, gains, y, x.shape[1], width, float(eps),
        PARTS=num_parts, BLOCK=block, num_warps=max(1, min(8, block // 256)),
    )  # fmt: skip


def _grid(x: Tensor) -> tuple[int, int]:
    """Returns the grid of an elementwise kernel, in which each program has one block of one row."""
    return len(x), triton.cdiv(x.shape[1], _BLOCK)


def add_and_scale(x: Tensor, addend: Tensor, scale: Tensor) -> None:
    launch(_add_and_scale_kernel, _grid(x), x, addend, scale, x.shape[1], BLOCK=_BLOCK)


def soft_cap(x: Tensor, cap: float) -> None:
    launch(_soft_cap_kernel, _grid(x), x, x.shape[1], float(cap), BLOCK=_BLOCK)


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    num_rows, width = gates.shape
    assert width == 1 or gates.stride(1) == values.stride(1) == 1
    y = gates.new_empty(num_rows, width, dtype=dtype)
    launch(
        _gate_kernel, _grid(y), gates, values, y, width, gates.stride(0), values.stride(0),
        activation_arguments(activation), BLOCK=_BLOCK,
    )  # fmt: skip
    return y
