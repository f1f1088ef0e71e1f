"""The probe's cases for the matmul and sampling."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ....core.model_spec import Activation
from ..noise import noise_key
from ..quantized import Matrix
from ..reference import Kernels
from .inputs import Cases, Inputs


def cases(inputs: Inputs, layouts: Sequence[str]) -> Cases:
    x = inputs.x
    matrix = inputs.matrix
    outputs = len(matrix)

    def matmul(operand: Matrix, kernels: Kernels, rows: slice) -> Tensor:
        kernels = kernels.unsplit() if len(x[rows]) == len(x) else kernels
        operands = (x[rows], kernels.pack(operand), inputs.gain[:outputs])
        y = kernels.linear(*operands)
        if not inputs.is_for_gpu:  # On CPU, `gated_linear` has no kernel of its own.
            return y
        return torch.cat([y, kernels.gated_linear(*operands, Activation(limit=1.5)).float()], dim=1)

    yield "matmul", partial(matmul, matrix)
    for layout in layouts:
        yield f"{layout} matmul", partial(matmul, inputs.quantized(layout, outputs))

    scores = inputs.normal(inputs.num_rows, 2100)
    keys = [noise_key(0, 0, row) if row % 3 else None for row in range(inputs.num_rows)]
    yield "sampling", lambda kernels, rows: torch.tensor(kernels.choose(scores[rows], keys[rows]))[:, 0]
