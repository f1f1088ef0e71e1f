"""Calls the kernels of csrc/rowwise.h."""

import torch
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import dense, row_stride
from .base import NativeBase


class NativeRowwise(NativeBase):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        y = self._scratch.allocate(*x.shape)
        self._call("rms_norm", dense(x), addend, weight, y, *x.shape, float(eps))
        return y

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        self._call("norm_heads", dense(x), weights, *x.shape, *weights.shape, float(eps))

    def add_and_scale(self, x: Tensor, addend: Tensor, scale: Tensor) -> None:
        self._call("add_and_scale", dense(x), dense(addend), scale, *x.shape)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._call("soft_cap", dense(x), *x.shape, float(cap))

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype = torch.float32) -> Tensor:
        y = self._scratch.allocate(*gates.shape)
        constants = (activation.slope, activation.cubic, activation.shift, activation.limit)
        self._call(
            "gate", gates, values, y, *gates.shape, row_stride(gates), row_stride(values), *map(float, constants),
            activation.is_sigmoid,
        )  # fmt: skip
        return y
