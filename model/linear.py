"""A rank's slice of one or more projections that share an input, with the adapter slots over each."""

from collections.abc import Sequence

from torch import Tensor

from .adapters.slots import ModuleSlots
from .batch import RowAdapters
from .kernels.operands import Routing, Weight
from .kernels.reference import Kernels


class Linear:
    def __init__(self, kernels: Kernels, weight: Weight, bias: Tensor | None, modules: Sequence[ModuleSlots]) -> None:
        self._kernels, self._weight, self._bias, self._modules = kernels, weight, bias, modules

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        y = self._kernels.linear(x, self._weight, self._bias)
        for module in self._modules if adapters.in_use else ():
            module.apply(self._kernels, y, x, adapters.slots, adapters.in_use)
        return y


class ExpertLinear:
    """The same projections of every expert. Its rows are the routing's pairs."""

    def __init__(self, kernels: Kernels, weights: Sequence[Weight], modules: Sequence[Sequence[ModuleSlots]]) -> None:
        self._kernels, self._weights, self._modules = kernels, weights, modules

    def __call__(self, x: Tensor, routing: Routing, adapters: RowAdapters) -> Tensor:
        y = self._kernels.expert_linear(x, self._weights, routing)
        for expert, modules in enumerate(self._modules if adapters.in_use else ()):
            if used := [module for module in modules if module.is_used(adapters.in_use)]:
                slots = adapters.slots[:, None].expand_as(routing.weights).flatten()
                slots = slots.masked_fill(routing.experts != expert, -1)
                for module in used:
                    module.apply(self._kernels, y, x, slots, adapters.in_use)
        return y
