"""A start-up check, on this very processor, that a back end is right and batch-invariant."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .operands import LoraStack, Rows
from .reference import Kernels

_NUM_ROWS = 29
# One of each tile height up to 6, and a batch of several tiles.
_SUBSETS = [
    slice(0, 1),
    slice(28, 29),
    slice(3, 5),
    slice(5, 8),
    slice(8, 12),
    slice(12, 17),
    slice(0, 6),
    slice(4, 28),
]

_Case = Callable[[Kernels, slice], Tensor]


def _cases(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, _Case]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    width = 1100  # more than one block of the matmul's depth, and no multiple of a vector
    x, gain, matrix = normal(_NUM_ROWS, width), normal(width), (normal(150, width) * width**-0.5).to(dtype)
    yield "matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(matrix))
    yield "int8 matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(matrix, int8=True))
    yield "norm", lambda kernels, rows: kernels.rms_norm(x[rows], gain, 1e-5)
    yield "activation", lambda kernels, rows: kernels.silu_mul(x[rows])

    index = torch.arange(_NUM_ROWS, device=device)
    ranks = torch.full((2,), 4, device=device)
    stack = LoraStack((normal(2, 4, width) * width**-0.5).to(dtype), normal(2, 4, 75).to(dtype), ranks, normal(2))

    def lora(kernels: Kernels, rows: slice) -> Tensor:
        y = x[rows].clone()
        kernels.add_lora(y, 3, x[rows], stack, index[rows] % 3 - 1)
        return y

    yield "LoRA", lora

    qkv, rope, table = normal(_NUM_ROWS, 8 * 24), normal(_NUM_ROWS, 2, 12).tanh(), index[None, :4].flip(1)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        cache = torch.zeros(4, 2, 2, 8, 24, dtype=dtype, device=device)
        for part in (slice(0, rows.start + 1), rows):  # the earlier positions first, to fill the cache
            y = kernels.attention(qkv[part].clone(), cache, rope, Rows(index[part], index[part] * 0, table), 0)
        return y

    yield "attention", attention


def find_fault(kernels: Kernels, dtype: torch.dtype) -> str | None:
    """Describes the first kernel that fails, if any does."""
    reference = Kernels(kernels.device, threads=1)
    everything = slice(0, _NUM_ROWS)
    for name, run in _cases(kernels.device, dtype):
        together = run(kernels, everything)
        # Loose enough for a back end that rounds its inputs to bf16, and far tighter than any wrong index.
        if not torch.allclose(together, run(reference, everything), atol=0.03, rtol=0.01):
            return f"{name} disagrees with the reference"
        if not all(torch.equal(run(kernels, rows), together[rows]) for rows in _SUBSETS):
            return f"{name} gives a row another result in another batch"
    return None
