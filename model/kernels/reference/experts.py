"""The reference kernels of a mixture of experts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from operator import itemgetter
from typing import TypeVar, cast

import torch
from torch import Tensor

from ....core.model_spec import Activation
from ..grouping import arrange_alike
from ..operands import ExpertLoras, LoraStack, Routing, Rows, RowSlots, Weight
from ..quantized import Matrix, QuantizedMatrix, join, kind_of
from .base import tree_sum
from .lora import LoraKernels

_Kind = TypeVar("_Kind", Tensor, QuantizedMatrix)


def _of_kind(model: _Kind) -> Callable[[Sequence[Matrix]], Sequence[_Kind]]:
    """Returns a function that passes on an expert's parts after checking that they are of the same kind as `model`."""

    def checked(parts: Sequence[Matrix]) -> Sequence[_Kind]:
        if any(kind_of(part) != kind_of(model) for part in parts):
            raise ValueError("the experts of one layer are not all quantized alike")
        return cast(Sequence[_Kind], parts)

    return checked


def group_pairs(weights: Tensor, experts: Tensor, num_experts: int) -> Routing:
    """Returns the routing in which the pairs have these weights and these experts."""
    ordered, order = experts.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(num_experts + 1, device=experts.device))
    return Routing(weights, experts, order, starts)


class ExpertKernels(LoraKernels):
    """An input x of these kernels has either one row for each pair, or one for each token, which its pairs share."""

    def pack_experts(self, experts: Iterable[Sequence[Matrix]], num_experts: int) -> Weight:
        """Packs each expert's parts as `pack` does, into a weight whose tensors have the expert as first axis.

        The experts are taken one at a time, so that a generator need not hold a whole layer in host memory. Raises
        ValueError if one is not quantized like the first.
        """
        remaining = iter(experts)
        first = next(remaining)
        experts = chain([first], remaining)
        if isinstance(first[0], Tensor):
            return self._pack_plain_experts(map(_of_kind(first[0]), experts), num_experts)
        matrices = (join(parts).to(self.device) for parts in map(_of_kind(first[0]), experts))
        return self._stack(map(self._lay_out_quantized, arrange_alike(matrices)), num_experts)

    def _pack_plain_experts(self, experts: Iterator[Sequence[Tensor]], num_experts: int) -> Weight:
        return self._stack((self.pack(*parts) for parts in experts), num_experts)

    def _stack(self, weights: Iterator[Weight], num_experts: int) -> Weight:
        first = next(weights)
        stack = first.map(lambda tensor: self.empty((num_experts, *tensor.shape), tensor.dtype))
        for expert, weight in enumerate(chain([first], weights)):
            for name, tensor in weight.tensors().items():
                getattr(stack, name)[expert] = tensor
        return stack

    def route(
        self, logits: Tensor, per_token: int, rows: Rows, renormalizes: bool = True, scales: Tensor | None = None
    ) -> Routing:
        """Chooses each row's experts, and groups the pairs by expert. The lowest index wins a tie.

        logits: [num_rows, num_experts], which may be some columns of a wider tensor. `MoeSpec` explains `renormalizes`.
        scales: [num_experts], which multiply the weights last.
        """
        num_experts = logits.shape[1]
        # This is a stable sort, because topk may break a tie differently in another batch.
        ranked, chosen = logits.sort(dim=1, descending=True, stable=True)
        chosen = chosen[:, :per_token]
        terms = (ranked[:, : per_token if renormalizes else None] - ranked[:, :1]).exp()
        weights = terms[:, :per_token] / tree_sum(terms)[:, None]
        experts = chosen.masked_fill(rows.positions[:, None] < 0, num_experts).flatten()
        return group_pairs(weights if scales is None else weights * scales[chosen], experts, num_experts)

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None = None) -> Tensor:
        """Returns each pair's product with its expert's matrix, as [num_pairs, out_features].

        bias: [num_experts, out_features]. The results of a padding row's pairs are undefined.
        """
        y = x.new_empty(len(routing.experts), weight.out_features)
        for expert, (start, stop) in enumerate(pairwise(routing.starts.tolist())):
            if stop > start:
                pairs = routing.order[start:stop]
                own = weight.map(itemgetter(expert))
                y[pairs] = self.linear(x[pairs // routing.pairs_per(x)], own, None if bias is None else bias[expert])
        return y

    def gated_expert_linear(
        self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, activation: Activation
    ) -> Tensor:
        """Does what `gated_linear` does, for each pair."""
        y = self.expert_linear(x, weight, routing, bias)
        return self.activate(y, activation, weight.model_dtype or torch.float32)

    def add_expert_lora(self, y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor) -> None:
        """Adds to y the LoRA deltas of each pair's expert under its token's adapter.

        It then applies that adapter's gains and shifts, if there are any. slots: [num_rows], negative for no adapter.
        """
        pair_slots = slots.repeat_interleave(routing.weights.shape[1])
        pair_slots = pair_slots.masked_fill(routing.experts == routing.num_experts, -1)
        for slot in pair_slots.unique().tolist():
            if (lora := loras.by_slot.get(slot)) is None:
                continue
            pairs = (pair_slots == slot).nonzero()[:, 0]
            outputs = y[pairs]
            # The dense kernel does the work, with the experts in the place of its slots.
            stack = LoraStack.full(lora.a, lora.b, lora.scales, loras.bounds)
            experts = RowSlots(routing.experts[pairs])
            self.add_lora(outputs, x[pairs // routing.pairs_per(x)], stack, experts, lora.factors)
            y[pairs] = outputs

    def gated_expert_lora(
        self, y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor, activation: Activation
    ) -> Tensor:
        """Does what `gated_lora` does, for each pair."""
        self.add_expert_lora(y, x, loras, routing, slots)
        return self.activate(y, activation, loras.dtype)

    def combine(self, y: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Returns the weighted sum of each row's pairs in y, which is zero for a padding row.

        `shared` has a shared expert's output, which is added last, and the [num_rows, 1] logits of its sigmoid gate.
        Those may be a column of a wider tensor.
        """
        num_rows, per_token = routing.weights.shape
        total = tree_sum(y.view(num_rows, per_token, -1) * routing.weights[..., None], dim=1)
        if shared is not None:
            output, logits = shared
            total = total + output / (1 + (-logits).exp())
        return total.masked_fill(routing.experts[::per_token, None] == routing.num_experts, 0)
