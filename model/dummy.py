"""Random weights in place of a checkpoint's, for `load_format="dummy"`."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_VECTOR_SPREAD = 0.1


@dataclass(frozen=True, slots=True)
class DummyTensor:
    """A tensor that is made on the device, one slice at a time.

    Each value is the product, modulo 2^32, of a random odd word for its row and one for its column. The tensor's name
    seeds the words. So every device and every way of slicing gives the same model, which torch's generators would not.
    """

    name: str
    shape: tuple[int, ...]
    device: torch.device

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        slices = index if isinstance(index, tuple) else (index,)
        generator = np.random.default_rng(zlib.crc32(self.name.encode()))
        words = torch.ones((), dtype=torch.int32, device=self.device)
        for axis, length in enumerate(self.shape):
            own = generator.integers(-(2**31), 2**31, length, dtype=np.int32) | 1
            words = words[..., None] * torch.tensor(own[slices[axis]] if axis < len(slices) else own).to(self.device)
        uniform = words.float().mul_(2.0**-31)  # from -1 to 1
        if len(self.shape) > 1:  # a matrix keeps the size of its inputs, so that no dtype overflows in a deep model
            return uniform.mul_((3 / self.shape[-1]) ** 0.5)
        is_gain = self.name.endswith(".weight")
        return uniform.mul_(_VECTOR_SPREAD).add_(float(is_gain))
