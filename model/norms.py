"""RMS norms, whose gains an adapter may replace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .adapters.slots import Work, with_rows
from .adapters.weights import Adapter, from_bits
from .batch import RowAdapters
from .kernels.reference import Kernels


class _Gains:
    def __init__(self, kernels: Kernels, names: Sequence[str], gains: Tensor, dtype: torch.dtype, eps: float) -> None:
        """`gains` has a row for each of these tensor names."""
        self._kernels, self._names, self._gains, self._dtype, self._eps = kernels, names, gains, dtype, eps
        self._own: dict[int, Tensor] = {}

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> Work:
        self._own.pop(slot, None)
        if adapter.tensors.keys().isdisjoint(self._names):
            return Work.NONE
        self._own[slot] = gains = self._gains.clone()
        for row, name in enumerate(self._names):
            if name in adapter.tensors:
                gains[row] = from_bits(adapter.tensors[name], self._dtype)
        return Work.OWN_WEIGHTS


class Norm(_Gains):
    def __call__(self, x: Tensor, adapters: RowAdapters, addend: Tensor | None = None) -> Tensor:
        """First adds `addend` to x in place."""
        y = self._kernels.rms_norm(x, self._gains[0], self._eps, addend)
        for gains, rows in with_rows(self._own, adapters.slots, adapters.in_use):
            y[rows] = self._kernels.rms_norm(x[rows], gains[0], self._eps)
        return y


class HeadNorms(_Gains):
    def __call__(self, x: Tensor, adapters: RowAdapters) -> None:
        """In place, on the heads that a row starts with."""
        apart = [(gains, rows, x[rows]) for gains, rows in with_rows(self._own, adapters.slots, adapters.in_use)]
        self._kernels.norm_heads(x, self._gains, self._eps)
        for gains, rows, own in apart:
            self._kernels.norm_heads(own, gains, self._eps)
            x[rows] = own
