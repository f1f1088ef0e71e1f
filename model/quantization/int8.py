"""Weight-only int8, quantized while a model loads. It halves the memory traffic of a 16-bit draft."""

import torch
from torch import Tensor

from ...core.model_spec import Shapes
from ..checkpoint import Checkpoint, Shard
from ..kernels.operands import Int8Matrix
from .base import WeightFormat


def quantize(matrix: Tensor) -> Int8Matrix:
    """Rounds a matrix symmetrically to int8, with one scale for each output."""
    scales = matrix.abs().amax(dim=1).float().clamp(min=1e-30) / 127
    return Int8Matrix((matrix / scales[:, None]).round_().to(torch.int8), scales, matrix.dtype)


class Int8Format(WeightFormat):
    """Reads a checkpoint in its stored format, and gives the kernels int8 matrices."""

    def __init__(self, stored: WeightFormat) -> None:
        self._stored = stored

    def tensors(self, module: str, shape: tuple[int, ...]) -> Shapes:
        return self._stored.tensors(module, shape)

    def dequantize(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        """Returns the stored values without rounding them, because adapters and speculators are trained on those."""
        return self._stored.dequantize(checkpoint, shard)

    def load(self, checkpoint: Checkpoint, shard: Shard, dtype: torch.dtype) -> Int8Matrix:
        return quantize(self.dequantize(checkpoint, shard).to(dtype))
