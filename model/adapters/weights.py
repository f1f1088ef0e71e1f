"""An adapter as it reaches the ranks: arrays, which those on a node read from one copy in the object store.

Every linear module comes down to y = gain * (W x + scale * B A x) + bias + shift, where W and the bias may be its own.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Bits = NDArray[Any]  # values in the model's dtype, as integers of that size, since numpy has no bfloat16

_INTEGERS = {2: torch.int16, 4: torch.int32}


def to_bits(tensor: Tensor) -> Bits:
    return tensor.view(_INTEGERS[tensor.dtype.itemsize]).numpy().copy()


def from_bits(bits: Bits, dtype: torch.dtype) -> Tensor:
    return torch.tensor(bits).view(dtype)


@dataclass(frozen=True, slots=True)
class LoraMatrices:
    a: Floats  # [lora_rank, in_features]; the embedding's inputs are the token ids
    b: Floats  # [out_features, lora_rank]
    scale: float


@dataclass(frozen=True, slots=True)
class TableRows:
    """The rows of the embedding or the head that are not the base model's."""

    token_ids: NDArray[np.int64]  # ascending
    values: Bits

    def between(self, start: int, stop: int) -> "TableRows":
        own = slice(*np.searchsorted(self.token_ids, (start, stop)))
        return TableRows(self.token_ids[own], self.values[own])


@dataclass(frozen=True, slots=True)
class Adapter:
    modules: dict[str, LoraMatrices]
    digest: str
    vocab_size: int = 0  # 0 unless it differs from the model's
    gains: dict[str, Floats] = field(default_factory=dict)  # DoRA's, by module
    shifts: dict[str, Floats] = field(default_factory=dict)  # B's bias, scaled
    tensors: dict[str, Bits] = field(default_factory=dict)  # in place of the checkpoint's, but for the two tables
    tables: dict[str, TableRows] = field(default_factory=dict)
