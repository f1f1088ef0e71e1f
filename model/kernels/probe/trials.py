"""Decides at start-up which of the settings under `if_same_bits` in tiles.toml this card may use.

Tensor cores may round the same sum differently in another tile, and only the card can show whether they do. A setting
is adopted only if it changes no bit, so the ranks of a group need not agree.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..gpu.tiles import NARROW_HEAD_DIM
from ..operands import Rows

if TYPE_CHECKING:
    from ..gpu.back_end import TritonKernels

_WIDTH = 256
_DEPTH = 1024
_ATTENDING_ROWS = 8
_CONTEXT = 192


def _matmul(kernels: "TritonKernels", dtype: torch.dtype) -> list[Tensor]:
    limits = [tile.max_rows for tile in kernels.tiles.with_trials().matmul if tile.max_rows]
    row_counts = [*limits, 2 * limits[-1] + 1]
    generator = torch.Generator().manual_seed(0)
    weight = kernels.pack(torch.randn(_WIDTH, _DEPTH, generator=generator).to(dtype))
    x = torch.randn(row_counts[-1], _DEPTH, generator=generator).to(kernels.device, dtype)
    return [kernels.linear(x[:num_rows], weight) for num_rows in row_counts]


def _attention(kernels: "TritonKernels", dtype: torch.dtype) -> list[Tensor]:
    """Gives a few rows the tile of the largest steps. The probe's cases repeat that for the model's options."""
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(_ATTENDING_ROWS, 8 * NARROW_HEAD_DIM, generator=generator).to(kernels.device)
    cache = torch.randn(_CONTEXT // 8, 2, 2, 8, NARROW_HEAD_DIM, generator=generator).to(kernels.device, dtype)
    rope = torch.ones(_CONTEXT, 2, NARROW_HEAD_DIM // 2, device=kernels.device)
    positions = torch.arange(_CONTEXT - _ATTENDING_ROWS, _CONTEXT, device=kernels.device)
    rows = Rows(positions, positions * 0, torch.arange(len(cache), device=kernels.device)[None])
    return [kernels.unsplit().attention(qkv, cache, rope / 2, rows, 0)]


# A key is a field of `Tiles`. Its function repeats one computation, in steps that reach every tile on trial.
TRIALS: dict[str, Callable[["TritonKernels", torch.dtype], list[Tensor]]] = {
    "matmul": _matmul,
    "attention": _attention,
}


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
