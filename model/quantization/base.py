"""The interface of a weight format."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...core.model_spec import Shapes
from ..checkpoint import Checkpoint, Shard
from ..kernels.operands import Matrix


class WeightFormat(ABC):
    """How a checkpoint stores the matrix of a module. Biases and norm weights are always plain tensors.

    Each method is told the module's name, so a format may treat modules differently, as an ignore list requires.
    """

    @abstractmethod
    def tensors(self, module: str, shape: tuple[int, ...]) -> Shapes:
        """Returns the tensors that store a module's [out_features, in_features] matrix. Loading requires them all."""

    @abstractmethod
    def dequantize(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        """Returns a shard's values in any floating-point dtype. The result may be a view of the file.

        A shard may start and end anywhere, including inside a group of values that share a scale.
        """

    def load(self, checkpoint: Checkpoint, shard: Shard, dtype: torch.dtype) -> Matrix:
        """Returns a shard as the operand that `Kernels.pack` takes, for a model that runs in `dtype`.

        The default dequantizes it. A format that the kernels can multiply directly overrides this.
        """
        return self.dequantize(checkpoint, shard).to(dtype)
