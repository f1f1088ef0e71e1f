"""The probe's case for LoRA."""

import torch
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import LoraStack, RowSlots
from ..reference import Kernels
from .inputs import Cases, Inputs

_RANKS = [[9, 0, 4], [2, 16, 16]]  # Each slot has a rank for each of three parts.
_MAX_RANK = 16
ACTIVATION = Activation(limit=1.5)  # The limit keeps the errors of rounding within the probe's tolerance.


def cases(inputs: Inputs) -> Cases:
    x = inputs.x
    outputs = inputs.outputs
    widths = (outputs // 2, outputs // 3, outputs // 6)
    stack = LoraStack.empty(len(_RANKS), _MAX_RANK, inputs.width, widths, inputs.dtype, inputs.device)
    stack.ranks[:] = torch.tensor(_RANKS)
    stack.scales[:] = inputs.normal(*stack.scales.shape).tanh() / 2
    is_rank = torch.arange(_MAX_RANK, device=inputs.device) < stack.ranks[..., None]
    stack.a[:] = inputs.normal(*stack.a.shape) * inputs.width**-0.5 * is_rank[..., None]
    stack.b[:] = inputs.normal(*stack.b.shape) / 2
    factors = inputs.normal(len(_RANKS), 2, outputs).tanh()

    def lora(kernels: Kernels, rows: slice) -> Tensor:
        slots = RowSlots(inputs.index[rows] % 3 - 1)
        y, gate_up = (x[rows, :outputs].clone() for _ in range(2))
        kernels.add_lora(y, x[rows], stack, slots)
        activated = kernels.gated_lora(gate_up, x[rows], stack, slots, factors, ACTIVATION)
        return torch.cat([y, activated.float()], dim=1)

    yield "LoRA", lora
