"""The probe's cases for norms, scales and activations."""

import torch
from torch import Tensor

from ....core.model_spec import Activation
from ..reference import Kernels
from .inputs import Cases, Inputs


def cases(inputs: Inputs) -> Cases:
    x = inputs.x
    yield "norm", lambda kernels, rows: kernels.rms_norm(x[rows], inputs.gain, 1e-5)

    def summed_norm(kernels: Kernels, rows: slice) -> Tensor:
        parts = torch.stack([x[rows] ** 2, -x[rows] / 2, x[rows].abs()])
        total = kernels.sum_parts(parts.clone())
        return total + kernels.add_and_norm(x[rows].clone(), inputs.gain.tanh(), 1e-5, parts, inputs.dtype)

    if inputs.is_for_gpu:
        yield "norm of the ranks' parts", summed_norm
    yield "activation", lambda kernels, rows: kernels.activate(x[rows], Activation(1.5, 0.1, 1.0, 2.0))

    def capped_sum(kernels: Kernels, rows: slice) -> Tensor:
        y = x[rows].clone()
        kernels.add_and_scale(y, x[rows] ** 2, inputs.gain[:1])
        kernels.soft_cap(y, 2.0)
        return y

    yield "sum and soft cap", capped_sum
