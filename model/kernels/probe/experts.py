"""The probe's cases for a mixture of experts."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..operands import ExpertLora, ExpertLoras, Routing
from ..quantized import Matrix
from ..reference import Kernels
from .inputs import Cases, Inputs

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
        routing = route(kernels, rows)
        y = kernels.expert_linear(x[rows], kernels.pack_experts(zip(experts), _EXPERTS), routing, bias)
        return kernels.combine(y, routing, (x[rows, :outputs].contiguous(), x[rows, -1:]))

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
        y = torch.ones(_PER_TOKEN * len(x[rows]), 2 * outputs, device=inputs.device)
        kernels.add_expert_lora(y, x[rows], loras, route(kernels, rows), inputs.index[rows] % 3 - 1)
        return y.view(len(x[rows]), -1)

    yield "LoRA on experts", lora
