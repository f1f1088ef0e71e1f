"""An adapter in the form that the ranks receive.

It holds numpy arrays, so that the ranks on a node can share one copy in Ray's object store. Every adapted linear module
computes y = gain * (W x + scale * B A x) + bias + shift, where the adapter may also replace W and the bias.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Bits = NDArray[Any]  # Bits are values in the model's dtype, viewed as integers because numpy has no bfloat16.

_INTEGERS = {2: torch.int16, 4: torch.int32}


def to_bits(tensor: Tensor) -> Bits:
    return tensor.view(_INTEGERS[tensor.dtype.itemsize]).numpy().copy()


def from_bits(bits: Bits, dtype: torch.dtype) -> Tensor:
    return torch.tensor(bits).view(dtype)


@dataclass(frozen=True, slots=True)
class LoraMatrices:
    """The LoRA on one module."""

    a: Floats  # [lora_rank, in_features]; the embedding's inputs are the token ids
    b: Floats  # [out_features, lora_rank]
    scale: float


@dataclass(frozen=True, slots=True)
class TableRows:
    """The rows of an embedding or of the head that an adapter replaces or adds."""

    token_ids: NDArray[np.int64]  # The ids are in ascending order.
    values: Bits

    def between(self, start: int, stop: int) -> "TableRows":
        """Returns the rows whose token ids are in range(start, stop)."""
        part = slice(*np.searchsorted(self.token_ids, (start, stop)))
        return TableRows(self.token_ids[part], self.values[part])


@dataclass(frozen=True, slots=True)
class Adapter:
    """A checked adapter. Its modules and tensors have the names that the model's checkpoint gives them."""

    modules: dict[str, LoraMatrices]
    digest: str
    vocab_size: int = 0  # The size is 0 unless it differs from the model's.
    invocation_ids: tuple[int, ...] = ()  # An activated LoRA applies from the last occurrence of these tokens on.
    changes_prefix: bool = False  # True if it replaces weights other than the head's, which apply before them too.
    gains: dict[str, Floats] = field(default_factory=dict)  # A gain is DoRA's magnitude over the merged weight's norm.
    shifts: dict[str, Floats] = field(default_factory=dict)  # A shift is B's bias, multiplied by the LoRA's scale.
    tensors: dict[str, Bits] = field(default_factory=dict)  # These replace tensors other than the tables.
    tables: dict[str, TableRows] = field(default_factory=dict)  # The tables are the embeddings and the head.
