"""A rank's slice of one or more projections that share an input, with the adapter slots over each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .adapter import LoraMatrices
from .batch import RowAdapters
from .checkpoint import ALL
from .kernels.operands import LoraStack, Routing, Weight
from .kernels.reference import Kernels


@dataclass(frozen=True, slots=True)
class Shard:
    """The part of a module's [out, in] weight that this rank holds."""

    module: str
    outputs: slice
    inputs: slice | None = None  # when set, the ranks' results are partial sums


class LoraSlots:
    """Each adapter is sliced like the base weight: B by its outputs, and A by its inputs."""

    def __init__(self, shard: Shard, first_column: int, stack: LoraStack) -> None:
        self.shard, self.first_column, self.stack = shard, first_column, stack
        self.filled: set[int] = set()

    def load(self, slot: int, matrices: LoraMatrices | None) -> None:
        stack = self.stack
        self.filled.discard(slot)
        stack.ranks[slot] = 0
        if matrices is None:
            return
        lora_rank = len(matrices.a)
        stack.a[slot], stack.b[slot] = 0, 0
        stack.a[slot, :lora_rank] = torch.tensor(matrices.a[:, self.shard.inputs or ALL])
        stack.b[slot, :lora_rank] = torch.tensor(matrices.b[self.shard.outputs].T)
        stack.ranks[slot], stack.scales[slot] = lora_rank, matrices.scale
        self.filled.add(slot)

    def is_used(self, adapters: RowAdapters) -> bool:
        return not self.filled.isdisjoint(adapters.in_use)


class Linear:
    def __init__(self, kernels: Kernels, weight: Weight, bias: Tensor | None, loras: Sequence[LoraSlots]) -> None:
        self._kernels, self._weight, self._bias, self._loras = kernels, weight, bias, loras

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        y = self._kernels.linear(x, self._weight, self._bias)
        for lora in self._loras:
            if lora.is_used(adapters):
                self._kernels.add_lora(y, lora.first_column, x, lora.stack, adapters.slots)
        return y


class ExpertLinear:
    """The same projections of every expert. Its rows are the routing's pairs."""

    def __init__(self, kernels: Kernels, weights: Sequence[Weight], loras: Sequence[Sequence[LoraSlots]]) -> None:
        self._kernels, self._weights, self._loras = kernels, weights, loras

    def __call__(self, x: Tensor, routing: Routing, adapters: RowAdapters) -> Tensor:
        y = self._kernels.expert_linear(x, self._weights, routing)
        for expert, loras in enumerate(self._loras):
            if used := [lora for lora in loras if lora.is_used(adapters)]:
                slots = adapters.slots[:, None].expand_as(routing.weights).flatten()
                slots = slots.masked_fill(routing.experts != expert, -1)
                for lora in used:
                    self._kernels.add_lora(y, lora.first_column, x, lora.stack, slots)
        return y
