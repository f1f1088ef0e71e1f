"""Decides at start-up which of the settings under `if_same_bits` in tiles.toml this card may use.

Tensor cores may round the same sum differently in another tile, and only the card can show whether they do. A setting
is adopted only if it changes no bit, so the ranks of a group need not agree.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ..gpu.back_end import TritonKernels

_WIDTH = 256
_DEPTH = 1024


def _matmul(kernels: "TritonKernels", dtype: torch.dtype) -> list[Tensor]:
    limits = [tile.max_rows for tile in kernels.tiles.with_trials().matmul if tile.max_rows]
    row_counts = [*limits, 2 * limits[-1] + 1]
    generator = torch.Generator().manual_seed(0)
    weight = kernels.pack(torch.randn(_WIDTH, _DEPTH, generator=generator).to(dtype))
    x = torch.randn(row_counts[-1], _DEPTH, generator=generator).to(kernels.device, dtype)
    return [kernels.linear(x[:num_rows], weight) for num_rows in row_counts]


# A key is a field of `Tiles`. Its function repeats one computation, in steps that reach every tile on trial.
TRIALS: dict[str, Callable[["TritonKernels", torch.dtype], list[Tensor]]] = {"matmul": _matmul}


def adopt_trials(kernels: "TritonKernels", dtype: torch.dtype) -> "TritonKernels":
    """Returns the kernels with each setting on trial that runs on this card, and that gives the same bits there."""
    from triton.runtime.errors import OutOfResources

    for name, value in kernels.tiles.on_trial.items():
        expected = TRIALS[name](kernels, dtype)
        candidate = kernels.with_tiles(replace(kernels.tiles, **{name: value}))
        try:
            is_equal = all(map(torch.equal, TRIALS[name](candidate, dtype), expected))
        except OutOfResources:  # A card without an entry of its own may have less shared memory.
            is_equal = False
        if is_equal:
            kernels = candidate
        else:
            kernels.refused_trials += (name,)
    return kernels
