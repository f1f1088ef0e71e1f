"""A rank's slice of one or more projections that share an input, with the adapter slots over each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .adapter import LoraMatrices
from .batch import RowAdapters
from .checkpoint import ALL
from .kernels.operands import LoraStack, Weight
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


class Linear:
    def __init__(self, kernels: Kernels, weight: Weight, bias: Tensor | None, loras: Sequence[LoraSlots]) -> None:
        self._kernels, self._weight, self._bias, self._loras = kernels, weight, bias, loras

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        y = self._kernels.linear(x, self._weight, self._bias)
        for lora in self._loras:
            if not lora.filled.isdisjoint(adapters.in_use):
                self._kernels.add_lora(y, lora.first_column, x, lora.stack, adapters.slots)
        return y

    def load_adapter(self, slot: int, modules: Mapping[str, LoraMatrices]) -> None:
        for lora in self._loras:
            lora.load(slot, modules.get(lora.shard.module))
