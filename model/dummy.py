"""Random weights in place of a checkpoint's, for `load_format="dummy"`."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_VECTOR_SPREAD = 0.1


@dataclass(frozen=True, slots=True)
class DummyTensor:
    """A random tensor that is generated on the device, one slice at a time.

    Each value is the product, modulo 2^32, of a random odd integer for its row and one for its column, seeded by the
    tensor's name. Unlike torch's generators, this gives the same model on every device and under any sharding.
    """

    name: str
    shape: tuple[int, ...]
    device: torch.device

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        slices = index if isinstance(index, tuple) else (index,)
        generator = np.random.default_rng(zlib.crc32(self.name.encode()))
        products = torch.ones((), dtype=torch.int32, device=self.device)
        for axis, length in enumerate(self.shape):
            factors = generator.integers(-(2**31), 2**31, length, dtype=np.int32) | 1
            if axis < len(slices):
                factors = factors[slices[axis]]
            products = products[..., None] * torch.tensor(factors).to(self.device)
        uniform = products.float().mul_(2.0**-31)  # The values range from -1 to 1.
        if len(self.shape) > 1:  # A matrix preserves the variance of its inputs, so that a deep model cannot overflow.
            return uniform.mul_((3 / self.shape[-1]) ** 0.5)
        is_norm_weight = self.name.endswith(".weight")
        return uniform.mul_(_VECTOR_SPREAD).add_(float(is_norm_weight))
