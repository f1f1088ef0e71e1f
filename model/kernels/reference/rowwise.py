"""The reference kernels that transform each row alone: norms, scales and activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import Weight
from .base import BaseKernels, tree_sum


class RowwiseKernels(BaseKernels):
    """A method's `dtype` is the model's if only matmuls read its result, and otherwise float32.

    A back end whose matmuls round their inputs to that dtype may return it, which saves a cast. The others ignore it.
    """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        """Returns the RMS norm of x. An `addend` is first added to x in place, which fuses the residual connection."""
        if addend is not None:
            x += addend
        return _normalize(x, weight, eps)

    def sum_parts(self, parts: Tensor) -> Tensor:
        """Returns the sum of the ranks' parts, [num_ranks, ...], added in rank order. It may overwrite them."""
        total, *others = parts.unbind()
        for part in others:
            total += part
        return total

    def add_and_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None, dtype: torch.dtype, spare_rows: int = 0
    ) -> Tensor:
        """Does what `rms_norm` does, and first runs `sum_parts` on an addend of [num_ranks, num_rows, width].

        The result ends in `spare_rows` more rows of any value, since an all-gather needs parts of one size.
        """
        if addend is not None and addend.dim() == 3:
            addend = self.sum_parts(addend)
        y = self.rms_norm(x, weight, eps, addend)
        return F.pad(y, (0, 0, 0, spare_rows)) if spare_rows else y

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """Applies an RMS norm in place to each of a row's first heads (QK-norm). weights: [num_heads, head_dim]"""
        heads = x[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(_normalize(heads, weights, eps))

    def add_and_scale(self, x: Tensor, addend: Tensor, scale: Tensor) -> None:
        """Replaces x with (x + addend) * scale. The scale is a tensor with one element."""
        x.add_(addend).mul_(scale)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces x with cap * tanh(x / cap), which lies between -cap and cap."""
        x.div_(cap).tanh_().mul_(cap)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values times the activation of the gates. Either may be some columns of a wider tensor."""
        gates = gates.clamp(max=activation.limit)
        values = values.clamp(-activation.limit, activation.limit) + activation.shift
        # torch's sigmoid is avoided, because it rounds the last few elements of a tensor differently from the others.
        denominator = 1 + (-gates * (activation.slope + activation.cubic * gates * gates)).exp()
        return (1 if activation.is_sigmoid else gates) / denominator * values

    def activate(self, gate_up: Tensor, activation: Activation, dtype: torch.dtype = torch.float32) -> Tensor:
        """Runs `gate` on the two halves of each row."""
        gates, values = gate_up.chunk(2, dim=1)
        return self.gate(gates, values, activation, dtype)

    def gated_linear(self, x: Tensor, weight: Weight, bias: Tensor | None, activation: Activation) -> Tensor:
        """Runs `linear` with the gate and up projections, and then `activate`. Only matmuls may read the result."""
        return self.activate(self.linear(x, weight, bias), activation, weight.model_dtype or torch.float32)


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (tree_sum(x * x)[..., None] / x.shape[-1] + eps).sqrt() * weight
