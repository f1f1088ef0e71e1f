"""Calls the kernels of csrc/experts.h."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from ..library import DTYPE_CODES
from ..operands import ExpertLoras, Routing, Rows, Weight, dense, row_stride
from .base import NativeBase


class NativeExperts(NativeBase):
    def _pack_plain_experts(self, experts: Iterator[Sequence[Tensor]], num_experts: int) -> Weight:
        """Packs each expert straight into its place, because the arena would never free a copy."""
        first = next(experts)
        weight = self._allocate_weight(first, num_experts)
        for index, parts in zip(range(num_experts), chain([first], experts), strict=True):
            self._pack_into(weight.map(itemgetter(index)), parts)
        return weight

    def _indices(self, count: int) -> Tensor:
        return self._scratch.allocate(1, 2 * count)[0].view(torch.int64)

    def route(
        self, logits: Tensor, per_token: int, rows: Rows, renormalizes: bool = True, scales: Tensor | None = None
    ) -> Routing:
        num_rows, num_experts = logits.shape
        weights = self._scratch.allocate(num_rows, per_token)
        experts = self._indices(num_rows * per_token)
        order = self._indices(num_rows * per_token)
        starts = self._indices(num_experts + 1)
        self._call(
            "route", logits, rows.positions, scales, weights, experts, order, starts,
            num_rows, row_stride(logits), num_experts, per_token, renormalizes,
        )  # fmt: skip
        return Routing(weights, experts, order, starts)

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None = None) -> Tensor:
        assert x.shape[1] == weight.in_features
        y = self._scratch.allocate(len(routing.experts), weight.out_features)
        pairs = (routing.order, routing.starts, routing.num_experts, routing.pairs_per(x))
        operands = (dense(x), bias, y, *pairs, weight.in_features, weight.out_features)
        self._multiply("expert_linear", operands, weight)
        return y

    def add_expert_lora(self, y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor) -> None:
        self._call(
            "add_expert_lora", dense(y), dense(x), loras.table, loras.bounds, slots, routing.experts, routing.order,
            routing.starts, DTYPE_CODES[loras.dtype], routing.num_experts, routing.weights.shape[1],
            routing.pairs_per(x), x.shape[1], y.shape[1], loras.num_parts,
        )  # fmt: skip

    def combine(self, y: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None) -> Tensor:
        num_rows, per_token = routing.weights.shape
        total = self._scratch.allocate(num_rows, y.shape[1])
        of_shared = (None, None, 0) if shared is None else (dense(shared[0]), shared[1], row_stride(shared[1]))
        self._call(
            "combine", dense(y), routing.weights, routing.experts, *of_shared, total,
            *total.shape, routing.num_experts, per_token,
        )  # fmt: skip
        return total
