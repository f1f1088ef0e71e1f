"""What the kernels take and give."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

NO_TOKEN = -1
PADDING = -1
NO_NOISE = (-1, -1)  # in place of a key


def dense(x: Tensor) -> Tensor:
    """Checks activations that a kernel will read by their address alone."""
    assert x.dtype is torch.float32 and x.is_contiguous()
    return x


@dataclass(frozen=True, slots=True)
class Weight:
    """A matrix in the layout of the back end that packed it."""

    data: Tensor
    out_features: int
    in_features: int
    scales: Tensor | None = None  # [out_features] float32, for int8 data
    input_dtype: torch.dtype | None = None  # what a back end rounds the inputs to, where it records that


@dataclass(frozen=True, slots=True)
class LoraStack:
    """One module's part of every adapter slot. Past a slot's rank, a and b are zero."""

    a: Tensor  # [num_slots, max_rank, in_features]
    b: Tensor  # [num_slots, max_rank, out_features]
    ranks: Tensor  # [num_slots] int64; 0 where the slot's adapter leaves this module alone
    scales: Tensor  # [num_slots] float32


@dataclass(frozen=True, slots=True)
class Rows:
    """Where each row of a flat batch stands. All are int64, and a sequence's rows follow each other."""

    positions: Tensor  # [num_rows]; PADDING for a row that a queued back end is to skip
    sequences: Tensor  # [num_rows], an index into block_tables
    block_tables: Tensor  # [num_sequences, widest table]


@dataclass(frozen=True, slots=True)
class Routing:
    """A pair is a row with one of the experts that it chose. The pairs of a row follow each other."""

    weights: Tensor  # [num_rows, experts_per_token] float32
    experts: Tensor  # [num_pairs] int64; the number of experts for a padding row
    order: Tensor  # [num_pairs], sorted by expert
    starts: Tensor  # [num_experts + 1], of each expert's stretch of `order`


class Choice(NamedTuple):
    token_id: int  # NO_TOKEN if the row has a NaN, has overflowed, or allows nothing
    chance: float  # its share of the softmax of the noisy scores, roughly
