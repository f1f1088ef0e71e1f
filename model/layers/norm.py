"""RMS norms. An adapter may replace their weights through `modules_to_save`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...core.model_spec import NormSpec
from ..adapters.slots import AdapterOps, rows_by_slot
from ..adapters.weights import Adapter, from_bits
from ..batch import RowAdapters
from ..kernels.operands import HeadNorm
from ..kernels.reference import Kernels
from ..loader import Loader
from ..parallel import Addend, Parts


class _NormWeights:
    """The weights of some norm modules, one row for each, and the replacements that the adapter slots hold."""

    def __init__(self, loader: Loader, modules: Sequence[str], spec: NormSpec, scale: float = 1.0) -> None:
        """`scale` is a constant that multiplies the norms' outputs."""
        self._kernels = loader.kernels
        self._dtype = loader.dtype
        self._eps = spec.eps
        self._offset = spec.offset
        self._scale = scale
        self._names = [f"{module}.weight" for module in modules]
        self._weights = self._gains(torch.stack([loader.vector(name) for name in self._names]))
        self._replacements: dict[int, Tensor] = {}  # The key is a slot.
        loader.adaptables.append(self)

    def _gains(self, stored: Tensor) -> Tensor:
        return (stored + self._offset) * self._scale

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> AdapterOps:
        self._replacements.pop(slot, None)
        if adapter.tensors.keys().isdisjoint(self._names):
            return AdapterOps.NONE
        self._replacements[slot] = weights = self._weights.clone()
        for row, name in enumerate(self._names):
            if name in adapter.tensors:
                weights[row] = self._gains(from_bits(adapter.tensors[name], self._dtype).float())
        return AdapterOps.REPLACED_WEIGHTS


class ResidualNorm(_NormWeights):
    """An RMS norm of the residual stream, fused with the addition of the previous block's output.

    The decoder stores the stream divided by the model's `residual_scale`, so that it can add each output unscaled.
    Normalizing cancels that division, provided that eps is divided by the square of the scale.
    """

    def __init__(
        self, loader: Loader, module: str, spec: NormSpec, scale: float = 1.0, feeds_matmuls: bool = False
    ) -> None:
        """With `feeds_matmuls`, nothing else reads the result, so it may be in the model's dtype."""
        super().__init__(loader, [module], replace(spec, eps=spec.eps / loader.spec.residual_scale**2), scale)
        self._group = loader.group
        self._result_dtype = loader.dtype if feeds_matmuls else torch.float32

    def __call__(self, x: Tensor, adapters: RowAdapters, addend: Addend | None = None) -> Tensor:
        """Adds `addend` to x in place, and returns the normalized sum.

        Given `Parts`, it updates only their rows of x, and takes the other rows of its result from the other ranks.
        """
        if not isinstance(addend, Parts):
            return self._normalize(x, adapters.weight_slots, adapters.in_use, addend)
        rows = addend.rows
        y = self._normalize(x[rows], adapters.weight_slots[rows], adapters.in_use, addend.values, addend.spare_rows)
        return self._group.join_rows(y, addend)

    def _normalize(
        self, x: Tensor, slots: Tensor, in_use: frozenset[int], addend: Tensor | None, spare_rows: int = 0
    ) -> Tensor:
        y = self._kernels.add_and_norm(x, self._weights[0], self._eps, addend, self._result_dtype, spare_rows)
        for weights, rows in rows_by_slot(self._replacements, slots, in_use):
            y[rows] = self._kernels.add_and_norm(x[rows], weights[0], self._eps, None, self._result_dtype)
        return y


class HeadNorms(_NormWeights):
    """An RMS norm of each attention head. It is built from a list that names the norm module of each head."""

    def __init__(self, loader: Loader, modules: Sequence[str], spec: NormSpec, num_weightless: int = 0) -> None:
        """`num_weightless` more heads follow those of the list, and their norms have no weight."""
        super().__init__(loader, modules, spec)
        self._weights = torch.cat([self._weights, self._weights.new_ones(num_weightless, self._weights.shape[1])])

    def for_batch(self, adapters: RowAdapters) -> HeadNorm:
        """Returns the kernels' operand, with the weights that this batch's adapters replace."""
        replaced = tuple(rows_by_slot(self._replacements, adapters.weight_slots, adapters.in_use))
        return HeadNorm(self._weights, self._eps, replaced)

    def __call__(self, x: Tensor, adapters: RowAdapters) -> None:
        """Normalizes, in place, the heads at the start of each row."""
        self._kernels.apply_head_norm(x, self.for_batch(adapters))
