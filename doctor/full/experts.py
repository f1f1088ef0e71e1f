"""This part of the stage `shapes` gives the kernels for experts their operands and float64 answers, and times them."""

from functools import partial

import torch
from torch import Tensor

from ...core.model_spec import MoeSpec
from ...model.kernels.operands import ExpertLora, ExpertLoras, Rows
from ...model.kernels.probe.layouts import QuantizedLayout
from .. import timing
from .scale import LORA_RANK
from .stage import Stage

_NUM_SLOTS = 2


class Mixture:
    """Routes random rows, projects them with their experts, and sums the results. Some rows may have an adapter."""

    def __init__(self, stage: Stage, spec: MoeSpec, hidden_size: int, layout: QuantizedLayout | None = None) -> None:
        self._stage = stage
        self._spec = spec
        count = spec.num_experts
        width = spec.intermediate_size
        num_rows = stage.scale.step_tokens
        spread = hidden_size**-0.5
        self._x = stage.normal(num_rows, hidden_size).float()
        self._logits = stage.normal(num_rows, count + bool(spec.shared_size)).float()
        if layout is None:
            self._matrices = stage.normal(count, width, hidden_size, spread=spread)
            self._weight = stage.kernels.pack_experts(zip(self._matrices), count)
        else:
            quantized = [stage.quantized(layout, width, hidden_size) for _ in range(count)]
            self._matrices = torch.stack([matrix.dequantize() for matrix in quantized])
            self._weight = stage.kernels.pack_experts(zip(quantized), count)
        self._bias = stage.normal(count, width).float() if spec.has_bias else None
        self._scales = stage.normal(count).float() if spec.has_expert_scales else None
        self._shared = stage.normal(num_rows, width).float()
        self._positions = torch.arange(num_rows, device=stage.device)
        self._slots = self._positions % (_NUM_SLOTS + 1) - 1
        self._loras = ExpertLoras(_NUM_SLOTS, LORA_RANK, [width], stage.dtype, stage.device)
        for slot in range(_NUM_SLOTS):
            a = stage.normal(count, 1, LORA_RANK, hidden_size, spread=spread)
            b = stage.normal(count, LORA_RANK, width)
            self._loras.put(slot, ExpertLora(a, b, torch.full((count, 1), 0.25, device=stage.device)))

    def run(self, has_adapters: bool, rows: slice) -> Tensor:
        kernels = self._stage.kernels
        spec = self._spec
        x = self._x[rows]
        positions = self._positions[rows].clone()
        logits, gates = self._logits[rows].tensor_split([spec.num_experts], dim=1)
        metadata = Rows(positions, positions, positions)
        routing = kernels.route(logits, spec.experts_per_token, metadata, spec.renormalizes, self._scales)
        y = kernels.expert_linear(x, self._weight, routing, self._bias)
        if has_adapters:
            kernels.add_expert_lora(y, x, self._loras, routing, self._slots[rows].clone())
        return kernels.combine(y, routing, (self._shared[rows], gates) if spec.shared_size else None)

    def exact(self, has_adapters: bool, rows: Tensor) -> Tensor:
        return torch.stack([self._exact_row(has_adapters, row) for row in rows.tolist()])

    def _choices(self, rows: int | slice) -> Tensor:
        ranked = self._logits[rows, : self._spec.num_experts].sort(descending=True, stable=True)
        return ranked.indices[..., : self._spec.experts_per_token]

    def _exact_row(self, has_adapters: bool, row: int) -> Tensor:
        spec = self._spec
        x = self._x[row].double()
        logits = self._logits[row].double()
        experts = self._choices(row)
        weights = logits[experts].softmax(0) if spec.renormalizes else logits[: spec.num_experts].softmax(0)[experts]
        if self._scales is not None:
            weights *= self._scales[experts]
        y = self._matrices[experts].double() @ x
        if self._bias is not None:
            y += self._bias[experts]
        if has_adapters and (lora := self._loras.by_slot.get(int(self._slots[row]))):
            inner = lora.a[experts, 0].double() @ x * lora.scales[experts]
            y += (inner[:, None] @ lora.b[experts].double())[:, 0]
        return weights @ y + (self._shared[row] * logits[-1].sigmoid() if spec.shared_size else 0)

    def measure(self, name: str) -> None:
        """Times some batch sizes. A small one repeats its experts, which the device's cache may then hold."""
        stage = self._stage
        matrix = self._matrices[0]
        expert_bytes = sum(tensor[0].nbytes for tensor in self._weight.tensors().values())
        for count in (*stage.scale.batch_sizes, stage.scale.step_tokens):
            rows = slice(0, count)
            chosen = self._choices(rows)
            floor_s = stage.roofline.floor_s(len(chosen.unique()) * expert_bytes, 2 * chosen.numel() * matrix.numel())
            figures = {"floor_ms": 1e3 * floor_s}
            for figure, has_adapters in (("ms", False), ("with_lora_ms", True)):
                work = timing.replayed(partial(self.run, has_adapters, rows), stage.kernels)
                figures[figure] = 1e3 * timing.seconds(work, stage.device, stage.scale.rounds)
            stage.measure(f"{name}, {count} rows", **figures)
