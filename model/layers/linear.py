"""Linear layers, with the adapter slots over each of their projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.model_spec import Activation
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import Routing, Weight
from ..loader import Loader


def _with_biases(weights: Sequence[Weight], bias: Tensor | None) -> list[tuple[Weight, Tensor | None]]:
    """Pairs each weight with its columns of the bias."""
    if bias is None:
        return [(weight, None) for weight in weights]
    parts = bias.split([weight.out_features for weight in weights], dim=-1)
    return [(weight, part.contiguous()) for weight, part in zip(weights, parts, strict=True)]


class Linear:
    """One rank's shards of projections that share an input. Its outputs are in their order.

    They are fused into one matmul, unless a checkpoint quantizes them differently.
    """

    def __init__(self, loader: Loader, *shards: Shard, tied_weight: Weight | None = None) -> None:
        self._kernels = loader.kernels
        weights = [tied_weight] if tied_weight else loader.fused_weights(shards)
        bias = loader.bias(shards)
        self._matmuls = _with_biases(weights, bias)
        self._dtype = loader.dtype
        self.slots = loader.adapter_slots(shards, weights[0].in_features, bias)

    def _multiply(self, x: Tensor) -> Tensor:
        parts = [self._kernels.linear(x, weight, bias) for weight, bias in self._matmuls]
        return parts[0] if len(parts) == 1 else self._kernels.concatenate(parts)

    def __call__(self, x: Tensor, adapters: RowAdapters) -> Tensor:
        y = self._multiply(x)
        return self.slots.apply(self._kernels, y, x, adapters) if self.slots and adapters.in_use else y

    def gated(self, x: Tensor, adapters: RowAdapters, activation: Activation) -> Tensor:
        """Returns the second half of the outputs times the activation of the first, as the next matmul's input."""
        if self.slots and self.slots.is_active(adapters):
            return self.slots.apply(self._kernels, self._multiply(x), x, adapters, activation)
        if len(self._matmuls) > 1:
            return self._kernels.activate(self._multiply(x), activation, self._dtype)
        return self._kernels.gated_linear(x, *self._matmuls[0], activation)


class ExpertLinear:
    """The same fused projections of every expert. Its output has a row for each pair of a token and a chosen expert."""

    def __init__(self, loader: Loader, experts: Sequence[Sequence[Shard]]) -> None:
        self._kernels = loader.kernels
        weights = loader.expert_weights(experts)
        biases = [bias for shards in experts if (bias := loader.bias(shards)) is not None]
        bias = torch.stack(biases) if biases else None
        self._matmuls = _with_biases(weights, bias)
        self._dtype = loader.dtype
        self._slots = loader.expert_slots(experts, weights[0].in_features, bias)

    def _multiply(self, x: Tensor, routing: Routing) -> Tensor:
        parts = [self._kernels.expert_linear(x, weight, routing, bias) for weight, bias in self._matmuls]
        return parts[0] if len(parts) == 1 else self._kernels.concatenate(parts)

    def __call__(self, x: Tensor, routing: Routing, adapters: RowAdapters) -> Tensor:
        """x has a row either for each token or for each pair."""
        y = self._multiply(x, routing)
        return self._slots.apply(self._kernels, y, x, routing, adapters) if self._slots and adapters.in_use else y

    def gated(self, x: Tensor, routing: Routing, adapters: RowAdapters, activation: Activation) -> Tensor:
        """Does what `Linear.gated` does, for each pair."""
        if self._slots and self._slots.is_active(adapters):
            return self._slots.apply(self._kernels, self._multiply(x, routing), x, routing, adapters, activation)
        if len(self._matmuls) > 1:
            return self._kernels.activate(self._multiply(x, routing), activation, self._dtype)
        [(weight, bias)] = self._matmuls
        return self._kernels.gated_expert_linear(x, weight, routing, bias, activation)
