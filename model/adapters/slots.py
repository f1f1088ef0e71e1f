"""One rank's part of the adapter slots over each module. What few adapters use is allocated only once one does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntFlag
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..checkpoint import ALL
from ..kernels.operands import LoraStack, Weight
from ..kernels.reference import Kernels
from .weights import Adapter, Floats, from_bits

T = TypeVar("T")


class Work(IntFlag):
    """What a slot's adapter adds to a module."""

    NONE = 0
    LORA = 1
    RESCALING = 2
    OWN_WEIGHTS = 4  # the host picks their rows, so neither a recording nor a graph can hold the step


class Adaptable(Protocol):
    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> Work:
        """Steps on the other slots may be running meanwhile, so these kernels are the loading thread's."""


@dataclass(frozen=True, slots=True)
class Shard:
    """The part of a module's [out, in] weight that this rank holds."""

    module: str
    outputs: slice
    inputs: slice | None = None  # when set, the ranks' results are partial sums

    @property
    def width(self) -> int:
        return int(self.outputs.stop - self.outputs.start)


def with_rows(by_slot: Mapping[int, T], slots: Tensor, in_use: frozenset[int]) -> Iterator[tuple[T, Tensor]]:
    """Each value whose slot some rows have, and those rows."""
    for slot in in_use:
        if slot in by_slot and len(rows := (slots == slot).nonzero()[:, 0]):
            yield by_slot[slot], rows


class ModuleSlots:
    """Each adapter is sliced like the base weight: B by its outputs, and A by its inputs."""

    def __init__(self, shard: Shard, first_column: int, stack: LoraStack, bias: Tensor | None, adds_bias: bool) -> None:
        """`bias` is the base model's, if this rank adds it: of partial sums, only one may."""
        self._shard, self._first_column, self._stack = shard, first_column, stack
        self._bias, self._adds_bias = bias, adds_bias
        self._adapted: set[int] = set()
        self._rescaled: set[int] = set()
        self._factors: Tensor | None = None
        self._own: dict[int, tuple[Weight, Tensor]] = {}  # with the columns that it gives

    def _outputs(self, values: Floats) -> Tensor:
        """A head's may end early, where the adapter's vocabulary is smaller than the model's."""
        own = values[self._shard.outputs]
        padded = torch.zeros(self._shard.width, *own.shape[1:])
        padded[: len(own)] = torch.tensor(own)
        return padded

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> Work:
        work = self._load_lora(slot, adapter) | self._load_factors(slot, adapter)
        return work | self._load_own(slot, adapter, kernels)

    def _load_lora(self, slot: int, adapter: Adapter) -> Work:
        stack = self._stack
        if (matrices := adapter.modules.get(self._shard.module)) is None:
            if slot in self._adapted:
                self._adapted.remove(slot)
                stack.ranks[slot] = 0
            return Work.NONE
        lora_rank = len(matrices.a)
        stack.a[slot, lora_rank:], stack.b[slot, lora_rank:] = 0, 0
        stack.a[slot, :lora_rank] = torch.tensor(matrices.a[:, self._shard.inputs or ALL])
        stack.b[slot, :lora_rank] = self._outputs(matrices.b).T
        stack.ranks[slot], stack.scales[slot] = lora_rank, matrices.scale
        self._adapted.add(slot)
        return Work.LORA

    def _load_own(self, slot: int, adapter: Adapter, kernels: Kernels) -> Work:
        shard = self._shard
        self._own.pop(slot, None)
        if (whole := adapter.tensors.get(f"{shard.module}.weight")) is not None:
            values, outputs = whole[shard.outputs, shard.inputs or ALL], torch.arange(shard.width)
        elif shard.module in adapter.tables:
            rows = adapter.tables[shard.module].between(shard.outputs.start, shard.outputs.stop)
            values, outputs = rows.values, torch.tensor(rows.token_ids) - shard.outputs.start
        else:
            return Work.NONE
        if len(values):
            weight = kernels.pack(from_bits(values, self._stack.a.dtype))
            self._own[slot] = weight, (self._first_column + outputs).to(kernels.device)
        return Work.OWN_WEIGHTS  # on every rank alike

    def _load_factors(self, slot: int, adapter: Adapter) -> Work:
        shard, stack = self._shard, self._stack
        gain, shift = adapter.gains.get(shard.module), adapter.shifts.get(shard.module)
        own_bias = adapter.tensors.get(f"{shard.module}.bias")
        is_needed = any(part is not None for part in (gain, shift, own_bias))
        if not (is_needed or slot in self._rescaled):
            return Work.NONE
        gains = torch.ones(shard.width) if gain is None else self._outputs(gain)
        shifts = torch.zeros(shard.width)
        if self._bias is not None:
            included = self._bias.cpu()
            wanted = included if own_bias is None else from_bits(own_bias[shard.outputs], stack.a.dtype).float()
            shifts = wanted - gains * included
        if shift is not None and self._adds_bias:
            shifts += self._outputs(shift)
        if self._factors is None:
            neutral = torch.tensor([1.0, 0.0])[None, :, None]
            self._factors = neutral.repeat(len(stack.ranks) + 1, 1, shard.width).to(stack.a.device)
        self._factors[slot] = torch.stack([gains, shifts])
        (self._rescaled.add if is_needed else self._rescaled.discard)(slot)
        return Work.RESCALING if is_needed else Work.NONE

    def is_used(self, in_use: frozenset[int]) -> bool:
        return any(slot in self._adapted or slot in self._rescaled or slot in self._own for slot in in_use)

    def apply(self, kernels: Kernels, y: Tensor, x: Tensor, slots: Tensor, in_use: frozenset[int]) -> None:
        """Turns the base model's outputs into those of each row's adapter."""
        for (weight, columns), rows in with_rows(self._own, slots, in_use):
            y[rows[:, None], columns] = kernels.linear(x[rows], weight, self._bias)
        if not self._adapted.isdisjoint(in_use):
            kernels.add_lora(y, self._first_column, x, self._stack, slots)
        if self._factors is not None and not self._rescaled.isdisjoint(in_use):
            kernels.rescale(y, self._first_column, self._factors, slots)
