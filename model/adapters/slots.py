"""The adapter slots over one fused projection on one rank.

The LoRA matrices of every slot are allocated at start-up. Buffers that few adapters need are allocated on first use.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from itertools import accumulate, pairwise
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ...core.model_spec import Activation
from ..batch import RowAdapters
from ..checkpoint import ALL, Shard
from ..kernels.operands import LoraStack, Weight
from ..kernels.reference import Kernels
from .weights import Adapter, Floats, from_bits

T = TypeVar("T")


class AdapterOps(IntFlag):
    """The operations that an adapter adds to a projection's forward pass."""

    NONE = 0
    LORA = 1
    RESCALING = 2  # DoRA or a bias gives each output a gain and a shift.
    REPLACED_WEIGHTS = 4  # The host selects the rows for these, so the step can be neither recorded nor captured.


@dataclass(frozen=True, slots=True)
class _Replacement:
    """The rows of one module's weight that an adapter replaces."""

    weight: Weight
    bias: Tensor | None  # This is the base model's bias.
    columns: Tensor  # These are the columns of the fused projection's output that the weight computes.


class Adaptable(Protocol):
    """A part of the model that an adapter can change."""

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> AdapterOps:
        """Copies the adapter's share into a slot. `kernels` is the loading thread's, since steps may be running."""


def rows_by_slot(by_slot: Mapping[int, T], slots: Tensor, in_use: frozenset[int]) -> Iterator[tuple[T, Tensor]]:
    """Yields each value whose slot is used in the batch, with the indices of the rows that use it."""
    for slot in in_use:
        if slot in by_slot and len(rows := (slots == slot).nonzero()[:, 0]):
            yield by_slot[slot], rows


def _shard_outputs(shard: Shard, values: Floats) -> Tensor:
    """Returns a shard's part of per-output values, padded with zeros for a head with a smaller vocabulary."""
    part = values[shard.outputs]
    padded = torch.zeros(shard.width, *part.shape[1:])
    padded[: len(part)] = torch.tensor(part)
    return padded


def _shard_factors(
    shard: Shard, adapter: Adapter, bias: Tensor | None, adds_bias: bool, dtype: torch.dtype
) -> Tensor | None:
    """Returns the gains and the shifts that an adapter gives a shard's outputs, as [2, width], or None."""
    gain = adapter.gains.get(shard.module)
    shift = adapter.shifts.get(shard.module)
    new_bias = adapter.tensors.get(f"{shard.module}.bias")
    if gain is None and shift is None and new_bias is None:
        return None
    gains = torch.ones(shard.width) if gain is None else _shard_outputs(shard, gain)
    shifts = torch.zeros(shard.width)
    if bias is not None:
        # The matmul has added the base bias before the gain applies, so the shift takes that product out again.
        included = bias.cpu()
        wanted = included if new_bias is None else from_bits(new_bias[shard.outputs], dtype).float()
        shifts = wanted - gains * included
    if shift is not None and adds_bias:
        shifts += _shard_outputs(shard, shift)
    return torch.stack([gains, shifts])


def no_factors(width: int) -> Tensor:
    """Returns the gains and the shifts that change no output."""
    return torch.tensor([[1.0], [0.0]]).expand(2, width)


def columns_of(shards: Sequence[Shard]) -> list[slice]:
    """Returns the columns of each shard in the output of their fused projection."""
    return [slice(*ends) for ends in pairwise(accumulate((shard.width for shard in shards), initial=0))]


def output_factors(
    shards: Sequence[Shard], adapter: Adapter, bias: Tensor | None, adds_bias: bool, dtype: torch.dtype
) -> Tensor | None:
    """Returns the gains and the shifts that an adapter gives a fused projection, as [2, out_features], or None.

    `adds_bias` is True on the ranks that add the projection's biases, and `bias` is the base model's on those ranks.
    """
    factors = None
    for shard, columns in zip(shards, columns_of(shards), strict=True):
        own = _shard_factors(shard, adapter, None if bias is None else bias[columns], adds_bias, dtype)
        if own is not None:
            if factors is None:
                factors = no_factors(sum(shard.width for shard in shards)).clone()
            factors[:, columns] = own
    return factors


class LinearSlots:
    """The slots over the shards of one fused projection.

    An adapter is sharded like the base weight, B by its outputs and A by its inputs, so it needs no collective.
    """

    def __init__(self, shards: Sequence[Shard], stack: LoraStack, bias: Tensor | None, adds_bias: bool) -> None:
        """`output_factors` explains `bias` and `adds_bias`."""
        self._shards = shards
        self._columns = columns_of(shards)
        self._stack = stack
        self._bias = bias
        self._adds_bias = adds_bias
        self._lora_slots: set[int] = set()
        self._rescaled_slots: set[int] = set()
        self._factors: Tensor | None = None  # The factors are the operand of `Kernels.add_lora`.
        self._replacements: dict[int, list[_Replacement]] = {}  # The key is a slot.

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> AdapterOps:
        ops = self._load_loras(slot, adapter) | self._load_factors(slot, adapter)
        self._replacements.pop(slot, None)
        for shard, columns in zip(self._shards, self._columns, strict=True):
            ops |= self._load_replacement(slot, adapter, shard, columns, kernels)
        return ops

    def _load_loras(self, slot: int, adapter: Adapter) -> AdapterOps:
        stack = self._stack
        if slot in self._lora_slots:
            self._lora_slots.remove(slot)
            stack.ranks[slot] = 0
        if not any(shard.module in adapter.modules for shard in self._shards):
            return AdapterOps.NONE
        stack.a[slot] = 0
        stack.b[slot] = 0
        for part, (shard, columns) in enumerate(zip(self._shards, self._columns, strict=True)):
            if (matrices := adapter.modules.get(shard.module)) is not None:
                lora_rank = len(matrices.a)
                stack.a[slot, part, :lora_rank] = torch.tensor(matrices.a[:, shard.inputs or ALL])
                b = torch.from_numpy(matrices.b[shard.outputs].T.copy())  # numpy transposes faster than torch.
                stack.b[slot, :lora_rank, columns][:, : b.shape[1]] = b  # A smaller vocabulary leaves zeros.
                stack.ranks[slot, part] = lora_rank
                stack.scales[slot, part] = matrices.scale
        self._lora_slots.add(slot)
        return AdapterOps.LORA

    def _load_replacement(
        self, slot: int, adapter: Adapter, shard: Shard, columns: slice, kernels: Kernels
    ) -> AdapterOps:
        if (whole := adapter.tensors.get(f"{shard.module}.weight")) is not None:
            values = whole[shard.outputs, shard.inputs or ALL]
            outputs = torch.arange(shard.width)
        elif shard.module in adapter.tables:
            rows = adapter.tables[shard.module].between(shard.outputs.start, shard.outputs.stop)
            values = rows.values
            outputs = torch.tensor(rows.token_ids) - shard.outputs.start
        else:
            return AdapterOps.NONE
        if len(values):
            weight = kernels.pack(from_bits(values, self._stack.a.dtype))
            bias = None if self._bias is None else self._bias[columns].clone()
            replacement = _Replacement(weight, bias, (columns.start + outputs).to(kernels.device))
            self._replacements.setdefault(slot, []).append(replacement)
        return AdapterOps.REPLACED_WEIGHTS  # All ranks must run a step the same way, even those with no such rows.

    def _load_factors(self, slot: int, adapter: Adapter) -> AdapterOps:
        b = self._stack.b
        factors = output_factors(self._shards, adapter, self._bias, self._adds_bias, b.dtype)
        if factors is None and slot not in self._rescaled_slots:
            return AdapterOps.NONE
        identity = no_factors(b.shape[2])
        if self._factors is None:
            self._factors = identity.repeat(len(b), 1, 1).to(b.device)
        if factors is None:
            self._factors[slot] = identity
            self._rescaled_slots.remove(slot)
            return AdapterOps.NONE
        self._factors[slot] = factors
        self._rescaled_slots.add(slot)
        return AdapterOps.RESCALING

    def is_active(self, adapters: RowAdapters) -> bool:
        """True if any adapter in the batch changes this projection."""
        changed = (self._lora_slots, self._rescaled_slots, self._replacements)
        return any(slot in slots for slots in changed for slot in adapters.in_use)

    def apply(
        self, kernels: Kernels, y: Tensor, x: Tensor, adapters: RowAdapters, activation: Activation | None = None
    ) -> Tensor:
        """Returns the outputs of each row's adapter, gated if there is an activation. It overwrites the base's, y."""
        for replacements, rows in rows_by_slot(self._replacements, adapters.weight_slots, adapters.in_use):
            for replacement in replacements:
                y[rows[:, None], replacement.columns] = kernels.linear(x[rows], replacement.weight, replacement.bias)
        factors = None if self._rescaled_slots.isdisjoint(adapters.in_use) else self._factors
        if activation is not None:
            return kernels.gated_lora(y, x, self._stack, adapters.row_slots, factors, activation)
        if factors is not None or not self._lora_slots.isdisjoint(adapters.in_use):
            kernels.add_lora(y, x, self._stack, adapters.row_slots, factors)
        return y
