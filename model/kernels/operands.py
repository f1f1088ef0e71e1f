"""What the kernels take and give, besides activations."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

NO_TOKEN = -1


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix in the layout of the back end that packed it."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # [out_features] float32, for int8 data


@dataclass(frozen=True, slots=True)
class LoraStack:
    """One module's part of every adapter slot. Past a slot's rank, a and b are zero."""

    a: Tensor  # [num_slots, max_rank, in_features]
    b: Tensor  # [num_slots, max_rank, out_features]
    ranks: Tensor  # [num_slots] int64; 0 where the slot's adapter leaves this module alone
    scales: Tensor  # [num_slots] float32


@dataclass(frozen=True, slots=True)
class Rows:
    """Where each row of a flat batch stands. All are int64."""

    positions: Tensor  # [num_rows]
    sequences: Tensor  # [num_rows], an index into block_tables
    block_tables: Tensor  # [num_sequences, widest table]


class Choice(NamedTuple):
    token_id: int  # NO_TOKEN if the row has a NaN, has overflowed, or allows nothing
    chance: float  # its share of the softmax of the noisy scores, roughly
