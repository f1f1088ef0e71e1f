"""The adapter slots over one fused projection of all the experts in a layer, on one rank.

Slots on every expert at `max_lora_rank` could outgrow the model, and most adapters leave the experts alone. So a slot
takes memory only while its adapter changes these experts, and only for that adapter's own LoRA rank. That memory is
counted before the adapter is loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core.errors import AdapterError
from ...core.model_spec import Activation
from .. import host
from ..batch import RowAdapters
from ..checkpoint import ALL, Shard
from ..kernels.operands import ExpertLora, ExpertLoras, Routing, Weight
from ..kernels.reference import Kernels
from ..kernels.reference.experts import group_pairs
from .slots import Adaptable, AdapterOps, columns_of, no_factors, output_factors, rows_by_slot
from .weights import Adapter, Bits, from_bits


@dataclass(frozen=True, slots=True)
class _Replacement:
    """The experts in which an adapter replaces the matrix of one part."""

    columns: slice  # These are the part's columns of the fused projection's output.
    weight: Weight  # The weight holds only those experts.
    bias: Tensor | None  # These are the base model's biases of those experts.
    places: Tensor  # [num_experts + 1], each expert's index in the weight, or -1; the last entry is for padding rows

    def apply(self, kernels: Kernels, y: Tensor, x: Tensor, routing: Routing, pairs: Tensor) -> None:
        """Computes the part's outputs again, for those of the adapter's pairs whose expert it replaces."""
        places = self.places[routing.experts[pairs]]
        if len(pairs := pairs[places >= 0]):
            own = group_pairs(routing.weights.view(-1, 1)[pairs], places[places >= 0], len(self.weight.data))
            y[pairs, self.columns] = kernels.expert_linear(
                x[pairs // routing.pairs_per(x)], self.weight, own, self.bias
            )


class ExpertSlots:
    """The counterpart of `LinearSlots` for the same shards of every expert."""

    def __init__(
        self, experts: Sequence[Sequence[Shard]], loras: ExpertLoras, in_features: int, bias: Tensor | None,
        adds_bias: bool,
    ) -> None:  # fmt: skip
        """`experts` has the shards of each expert, and `bias` is [num_experts, out_features]."""
        self._experts = experts
        self._columns = columns_of(experts[0])
        self._width = self._columns[-1].stop
        self._loras = loras
        self._in_features = in_features
        self._bias = bias
        self._adds_bias = adds_bias
        self._replacements: dict[int, list[_Replacement]] = {}  # The key is a slot.

    def added_bytes(self, slot: int, adapter: Adapter) -> int:
        """Returns how much more memory the slot's matrices would take with this adapter than they do now."""
        held = self._loras.by_slot.get(slot)
        added_rank = self._lora_rank(adapter) - (held.lora_rank if held else 0)
        lora_values = added_rank * len(self._experts) * (len(self._columns) * self._in_features + self._width)
        parts = range(len(self._columns))
        wanted_rows = sum(len(values) for part in parts for values in self._replaced(adapter, part).values())
        held_rows = sum(len(own.weight.data) * own.weight.out_features for own in self._replacements.get(slot, ()))
        return int(lora_values + (wanted_rows - held_rows) * self._in_features) * self._loras.dtype.itemsize

    def _lora_rank(self, adapter: Adapter) -> int:
        """Returns the highest LoRA rank among these shards, to which the others are padded."""
        found = (adapter.modules.get(shard.module) for shards in self._experts for shard in shards)
        return max((len(matrices.a) for matrices in found if matrices is not None), default=0)

    def _replaced(self, adapter: Adapter, part: int) -> dict[int, Bits]:
        """Returns this rank's shard of one part's matrix, for each expert in which the adapter replaces it."""
        return {
            expert: whole[shard.outputs, shard.inputs or ALL]
            for expert, shard in enumerate(shards[part] for shards in self._experts)
            if (whole := adapter.tensors.get(f"{shard.module}.weight")) is not None
        }

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> AdapterOps:
        # The previous adapter's memory is freed first, so that this one can reuse it.
        self._loras.remove(slot)
        self._replacements.pop(slot, None)
        ops = self._load_lora(slot, adapter, kernels)
        for part in range(len(self._columns)):
            ops |= self._load_replacement(slot, adapter, part, kernels)
        return ops

    def _load_lora(self, slot: int, adapter: Adapter, kernels: Kernels) -> AdapterOps:
        lora_rank = self._lora_rank(adapter)
        factors = self._factors(adapter)
        if not lora_rank and factors is None:
            return AdapterOps.NONE
        scales = np.zeros((len(self._experts), len(self._columns)), np.float32)
        a = np.zeros((*scales.shape, lora_rank, self._in_features), np.float32)
        b = np.zeros((len(self._experts), lora_rank, self._width), np.float32)
        for expert, part in np.ndindex(scales.shape):
            shard = self._experts[expert][part]
            if (matrices := adapter.modules.get(shard.module)) is not None:
                a[expert, part, : len(matrices.a)] = matrices.a[:, shard.inputs or ALL]
                b[expert, : len(matrices.a), self._columns[part]] = matrices.b[shard.outputs].T
                scales[expert, part] = matrices.scale
        device = kernels.device
        lora = ExpertLora(
            a=torch.from_numpy(a).to(device, self._loras.dtype),
            b=torch.from_numpy(b).to(device, self._loras.dtype),
            scales=torch.from_numpy(scales).to(device),
            factors=None if factors is None else factors.to(device),
        )
        self._loras.put(slot, lora)
        return AdapterOps.LORA  # The same kernel applies the factors.

    def _factors(self, adapter: Adapter) -> Tensor | None:
        """Returns the experts' gains and shifts, as [num_experts, 2, out_features], or None if the adapter has none."""
        biases = [None] * len(self._experts) if self._bias is None else self._bias.cpu().unbind()
        found = [
            output_factors(shards, adapter, bias, self._adds_bias, self._loras.dtype)
            for shards, bias in zip(self._experts, biases, strict=True)
        ]
        if all(factors is None for factors in found):
            return None
        return torch.stack([no_factors(self._width) if factors is None else factors for factors in found])

    def _load_replacement(self, slot: int, adapter: Adapter, part: int, kernels: Kernels) -> AdapterOps:
        if not (replaced := self._replaced(adapter, part)):
            return AdapterOps.NONE
        columns = self._columns[part]
        matrices = ([from_bits(values, self._loras.dtype)] for values in replaced.values())
        places = torch.full((len(self._experts) + 1,), -1)
        places[list(replaced)] = torch.arange(len(replaced))
        bias = None if self._bias is None else self._bias[list(replaced), columns]
        weight = kernels.pack_experts(matrices, len(replaced))
        self._replacements.setdefault(slot, []).append(_Replacement(columns, weight, bias, places.to(kernels.device)))
        return AdapterOps.REPLACED_WEIGHTS

    def is_active(self, adapters: RowAdapters) -> bool:
        """True if any adapter in the batch changes this projection."""
        return any(slot in self._loras.by_slot or slot in self._replacements for slot in adapters.in_use)

    def apply(
        self, kernels: Kernels, y: Tensor, x: Tensor, routing: Routing, adapters: RowAdapters,
        activation: Activation | None = None,
    ) -> Tensor:  # fmt: skip
        """Does what `LinearSlots.apply` does, for each pair."""
        per_token = routing.weights.shape[1]
        for replacements, rows in rows_by_slot(self._replacements, adapters.weight_slots, adapters.in_use):
            pairs = (rows[:, None] * per_token + torch.arange(per_token, device=rows.device)).flatten()
            for replacement in replacements:
                replacement.apply(kernels, y, x, routing, pairs)
        if activation is not None:
            return kernels.gated_expert_lora(y, x, self._loras, routing, adapters.slots, activation)
        if any(slot in self._loras.by_slot for slot in adapters.in_use):
            kernels.add_expert_lora(y, x, self._loras, routing, adapters.slots)
        return y


def check_room(
    adaptables: Sequence[Adaptable], slot: int, adapter: Adapter, device: torch.device, working_bytes: int
) -> None:
    """Refuses an adapter whose matrices on experts would not leave `working_bytes` of the device for the steps."""
    needed = sum(slots.added_bytes(slot, adapter) for slots in adaptables if isinstance(slots, ExpertSlots))
    if needed > 0 and needed > (room := max(0, host.unused_bytes(device) - working_bytes)):
        budget = "gpu_memory_utilization" if device.type == "cuda" else "kv_cache_memory_bytes"
        raise AdapterError(
            f"its matrices on the experts need {needed / 2**30:.3g} GiB more on each rank, but only "
            f"{room / 2**30:.3g} GiB is free; lower {budget} or max_loras"
        )
