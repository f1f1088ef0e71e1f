"""Unquantized weights."""

from torch import Tensor

from ...core.model_spec import Shapes
from ..checkpoint import ALL, Checkpoint, Shard
from .base import WeightFormat


class PlainFormat(WeightFormat):
    """Stores a matrix as one floating-point tensor of at least 16 bits a value."""

    def tensors(self, module: str, shape: tuple[int, ...]) -> Shapes:
        return {f"{module}.weight": shape}

    def dequantize(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        return checkpoint.read_unquantized(f"{shard.module}.weight", shard.outputs, shard.inputs or ALL)


PLAIN = PlainFormat()
