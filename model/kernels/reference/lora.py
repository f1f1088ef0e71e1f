"""The reference kernels of LoRA."""

from itertools import pairwise

from torch import Tensor

from ....core.model_spec import Activation
from ..operands import LoraStack, RowSlots
from .base import SCRATCH_ELEMENTS, tree_sum
from .rowwise import RowwiseKernels


class LoraKernels(RowwiseKernels):
    def add_lora(self, y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None = None) -> None:
        """Adds each row's LoRA deltas to y, which is the output of a fused projection of x.

        It then multiplies each row that has an adapter by its slot's gains, and adds its shifts.
        factors: [num_slots, 2, out_features] float32, gains then shifts.
        """
        slots = rows.slots
        max_rank = stack.b.shape[1]
        for part, (left, right) in enumerate(pairwise(stack.bounds.tolist()) if max_rank else ()):
            targeted = ((slots >= 0) & (stack.ranks[slots, part] > 0)).nonzero()[:, 0]
            for some in targeted.split(max(1, SCRATCH_ELEMENTS // (max_rank * max(right - left, x.shape[1])))):
                own = slots[some]
                inner = tree_sum(stack.a[own, part] * x[some, None].float()) * stack.scales[own, part, None]
                y[some, left:right] += tree_sum(stack.b[own, :, left:right] * inner[..., None], dim=1)
        if factors is not None:
            adapted = (slots >= 0).nonzero()[:, 0]
            gains, shifts = factors[slots[adapted]].unbind(1)
            y[adapted] = y[adapted] * gains + shifts

    def gated_lora(
        self, y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None, activation: Activation
    ) -> Tensor:
        """Runs `add_lora` on the gate and up projections, and then `activate`. It may or may not change y."""
        self.add_lora(y, x, stack, rows, factors)
        return self.activate(y, activation, stack.a.dtype)
