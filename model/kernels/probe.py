"""A check, on this very device, that a back end is right and batch-invariant. It runs at each start."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .noise import noise_key
from .operands import LoraStack, Rows
from .reference import Kernels

_CPU_ROWS = 29
_QUEUED_ROWS = 70  # more than a tile of rows or of keys, so that the whole batch takes the other route through a kernel
# One of each tile height up to 6, and a batch of several tiles.
_CPU_SUBSETS = [(0, 1), (28, 29), (3, 5), (5, 8), (8, 12), (12, 17), (0, 6), (4, 28)]
_QUEUED_SUBSETS = [(0, 1), (69, 70), (61, 67)]

_Case = Callable[[Kernels, slice], Tensor]


def cases(device: torch.device, dtype: torch.dtype, is_queued: bool) -> Iterator[tuple[str, _Case]]:
    # On CPU, odd sizes reach every path. Triton compiles other code for multiples of 16, which real models have.
    num_rows, width, outputs, head_dim = (_QUEUED_ROWS, 1024, 144, 128) if is_queued else (_CPU_ROWS, 1100, 150, 24)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    x, gain, matrix = normal(num_rows, width), normal(width), (normal(outputs, width) * width**-0.5).to(dtype)
    yield "matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(matrix), gain[:outputs])
    yield "int8 matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(matrix, int8=True))
    yield "norm", lambda kernels, rows: kernels.rms_norm(x[rows], gain, 1e-5)
    yield "activation", lambda kernels, rows: kernels.silu_mul(x[rows])

    index = torch.arange(num_rows, device=device)
    ranks = torch.full((2,), 4, device=device)
    a, b = (normal(2, 4, width) * width**-0.5).to(dtype), normal(2, 4, outputs).to(dtype)
    stack = LoraStack(a, b, ranks, normal(2).tanh() / 2)

    def lora(kernels: Kernels, rows: slice) -> Tensor:
        y = x[rows].clone()
        kernels.add_lora(y, outputs // 3, x[rows], stack, index[rows] % 3 - 1)
        return y

    yield "LoRA", lora

    qkv, rope = normal(num_rows, 8 * head_dim), normal(num_rows, 2, head_dim // 2).tanh()
    table = index[None, : -(-num_rows // 8)].flip(1)

    def places(rows: slice) -> Rows:
        return Rows(index[rows], index[rows] * 0, table)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        cache = torch.zeros(table.shape[1], 2, 2, 8, head_dim, dtype=dtype, device=device)
        for part in (slice(0, rows.start + 1), rows):  # the earlier positions first, to fill the cache
            y = kernels.attention(qkv[part].clone(), cache, rope, places(part), 0)
        return y

    yield "attention", attention

    def experts(kernels: Kernels, rows: slice) -> Tensor:
        weights, routing = kernels.pack_experts(zip(matrix.chunk(3))), kernels.route(x[rows, :3], 2, places(rows))
        return kernels.expert_linear(x[rows].repeat_interleave(2, dim=0), weights, routing).view(
            len(routing.weights), -1
        )

    yield "experts", experts

    scores, keys = normal(num_rows, 2100), [noise_key(0, 0, row) if row % 3 else None for row in range(num_rows)]
    yield "sampling", lambda kernels, rows: torch.tensor(kernels.choose(scores[rows], keys[rows]))[:, 0]


def check(kernels: Kernels, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
    """Each kernel's name, and what is wrong with it if anything is."""
    reference = Kernels(kernels.device, threads=1)
    num_rows, subsets = (_QUEUED_ROWS, _QUEUED_SUBSETS) if kernels.is_queued else (_CPU_ROWS, _CPU_SUBSETS)
    parts = [slice(*ends) for ends in subsets] if kernels.is_batch_invariant else []
    for name, run in cases(kernels.device, dtype, kernels.is_queued):
        together, expected = (run(own, slice(0, num_rows)) for own in (kernels, reference))
        # Loose enough for a back end that rounds its inputs to bf16, and far tighter than any wrong index.
        if not torch.allclose(together, expected, atol=0.03, rtol=0 if name == "sampling" else 0.01):
            yield name, "disagrees with the reference"
        elif not all(torch.equal(run(kernels, rows), together[rows]) for rows in parts):
            yield name, "gives a row another result in another batch"
        else:
            yield name, None


def find_fault(kernels: Kernels, dtype: torch.dtype) -> str | None:
    """Describes the first kernel that fails, if any does."""
    return next((f"{name} {fault}" for name, fault in check(kernels, dtype) if fault), None)
