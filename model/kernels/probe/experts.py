"""The probe's cases for a mixture of experts."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..operands import ExpertLora, ExpertLoras, Routing
from ..quantized import Matrix
from ..reference import Kernels
from .inputs import Cases, Inputs
from .lora import ACTIVATION

_EXPERTS = 3
_PER_TOKEN = 2
_LORA_RANK = 4


def cases(inputs: Inputs, layouts: Sequence[str]) -> Cases:
    x = inputs.x
    matrices = inputs.matrix.chunk(_EXPERTS)
    outputs, width = matrices[0].shape
    bias = inputs.normal(_EXPERTS, outputs)
    scales = inputs.normal(_EXPERTS).tanh()

    def route(kernels: Kernels, rows: slice) -> Routing:
        return kernels.route(x[rows, :_EXPERTS], _PER_TOKEN, inputs.metadata(rows), False, scales)

    def mixture(experts: Sequence[Matrix], kernels: Kernels, rows: slice) -> Tensor:
        kernels = kernels.unsplit() if len(x[rows]) == len(x) else kernels
        routing = route(kernels, rows)
        operands = (x[rows], kernels.pack_experts(zip(experts), _EXPERTS), routing, bias)
        y = kernels.combine(kernels.expert_linear(*operands), routing, (x[rows, :outputs].contiguous(), x[rows, -1:]))
        if not inputs.is_for_gpu:  # On CPU, `gated_expert_linear` has no kernel of its own.
            return y
        return torch.cat([y, kernels.gated_expert_linear(*operands, ACTIVATION).float().view(len(y), -1)], dim=1)

    yield "experts", partial(mixture, matrices)
    for layout in layouts:
        quantized = [inputs.quantized(layout, outputs, seed=expert) for expert in range(_EXPERTS)]
        yield f"{layout} experts", partial(mixture, quantized)

    a = (inputs.normal(_EXPERTS, 2, _LORA_RANK, width) * width**-0.5).to(inputs.dtype)
    b = inputs.normal(_EXPERTS, _LORA_RANK, 2 * outputs).to(inputs.dtype)
    lora_scales = inputs.normal(_EXPERTS, 2).tanh() / 2
    loras = ExpertLoras(2, _LORA_RANK, (outputs, outputs), inputs.dtype, inputs.device)
    loras.put(0, ExpertLora(a, b, lora_scales))
    loras.put(1, ExpertLora(a, b, -lora_scales, inputs.normal(_EXPERTS, 2, 2 * outputs).tanh()))

    def lora(kernels: Kernels, rows: slice) -> Tensor:
        operands = (x[rows], loras, route(kernels, rows), inputs.index[rows] % 3 - 1)
        y, gate_up = (x.new_ones(_PER_TOKEN * len(x[rows]), 2 * outputs) for _ in range(2))
        kernels.add_expert_lora(y, *operands)
        activated = kernels.gated_expert_lora(gate_up, *operands, ACTIVATION)
        return torch.cat([y, activated.float()], dim=1).view(len(x[rows]), -1)

    yield "LoRA on experts", lora
