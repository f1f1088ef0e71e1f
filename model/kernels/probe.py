"""The probe checks that a back end is correct and batch-invariant on this device. Each worker runs it at start-up."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..quantization.int8 import quantize
from .noise import noise_key
from .operands import LoraStack, Rows
from .reference import Kernels

_CPU_ROWS = 29
# These ranges of rows cover each tile height up to 6, and a batch of several tiles.
_CPU_SUBSETS = [(0, 1), (28, 29), (3, 5), (5, 8), (8, 12), (12, 17), (0, 6), (4, 28)]
_TILE_ROWS = 64  # A GPU's batch has more rows than this, so that it spans several tiles of rows and of keys.

# A case runs one kernel of the given back end on a slice of the batch's rows.
_Case = Callable[[Kernels, slice], Tensor]


def batches(kernels: Kernels) -> tuple[slice, list[slice]]:
    """Returns the whole batch's rows, and the sub-batches that must get the same bits when they run alone.

    The sizes are chosen so that each of the back end's tiles is used at least once.
    """
    if not kernels.is_capturable:
        return slice(0, _CPU_ROWS), [slice(*ends) for ends in _CPU_SUBSETS]
    end = max((_TILE_ROWS, *kernels.row_limits)) + 6
    larger = [slice(end - limit, end) for limit in kernels.row_limits[1:]]
    return slice(0, end), [slice(0, 1), slice(end - 1, end), slice(end - 9, end - 3), *larger]


def cases(tested: Kernels, dtype: torch.dtype, int8: bool) -> Iterator[tuple[str, _Case]]:
    """Yields a name and a case for each kernel, with shapes that suit the tested back end."""
    device = tested.device
    num_rows = batches(tested)[0].stop
    # On CPU, odd sizes reach every path. Triton compiles other code for multiples of 16, which real models have.
    width, outputs, head_dim = (1024, 144, 128) if tested.is_capturable else (1100, 150, 24)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    x = normal(num_rows, width)
    gain = normal(width)
    matrix = (normal(outputs, width) * width**-0.5).to(dtype)
    yield "matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(matrix), gain[:outputs])
    if int8:
        yield "int8 matmul", lambda kernels, rows: kernels.linear(x[rows], kernels.pack(quantize(matrix)))
    yield "norm", lambda kernels, rows: kernels.rms_norm(x[rows], gain, 1e-5)
    yield "activation", lambda kernels, rows: kernels.silu_mul(x[rows])

    index = torch.arange(num_rows, device=device)
    ranks = torch.full((2,), 4, device=device)
    a = (normal(2, 4, width) * width**-0.5).to(dtype)
    b = normal(2, 4, outputs).to(dtype)
    stack = LoraStack(a, b, ranks, normal(2).tanh() / 2)

    def lora(kernels: Kernels, rows: slice) -> Tensor:
        y = x[rows].clone()
        kernels.add_lora(y, outputs // 3, x[rows], stack, index[rows] % 3 - 1)
        return y

    yield "LoRA", lora

    qkv = normal(num_rows, 8 * head_dim)
    rope = normal(num_rows, 2, head_dim // 2).tanh()
    table = index[None, : -(-num_rows // 8)].flip(1)

    def metadata(rows: slice) -> Rows:
        return Rows(index[rows], index[rows] * 0, table)

    def attention(kernels: Kernels, rows: slice) -> Tensor:
        cache = torch.zeros(table.shape[1], 2, 2, 8, head_dim, dtype=dtype, device=device)
        for part in (slice(0, rows.start + 1), rows):  # The first call fills the cache with the earlier positions.
            y = kernels.attention(qkv[part].clone(), cache, rope, metadata(part), 0)
        return y

    yield "attention", attention

    def experts(kernels: Kernels, rows: slice) -> Tensor:
        weights = kernels.pack_experts(zip(matrix.chunk(3)))
        routing = kernels.route(x[rows, :3], 2, metadata(rows))
        y = kernels.expert_linear(x[rows].repeat_interleave(2, dim=0), weights, routing)
        return y.view(len(routing.weights), -1)

    yield "experts", experts

    scores = normal(num_rows, 2100)
    keys = [noise_key(0, 0, row) if row % 3 else None for row in range(num_rows)]
    yield "sampling", lambda kernels, rows: torch.tensor(kernels.choose(scores[rows], keys[rows]))[:, 0]


def check(kernels: Kernels, dtype: torch.dtype, int8: bool = False) -> Iterator[tuple[str, str | None]]:
    """Yields each kernel's name with its fault, or with None if it passes. `int8` adds the int8 matmul."""
    reference = Kernels(kernels.device, threads=1)
    whole, parts = batches(kernels)
    parts = parts if kernels.is_batch_invariant else []
    for name, run in cases(kernels, dtype, int8):
        batched, expected = (run(back_end, whole) for back_end in (kernels, reference))
        # The tolerance allows a back end to round its inputs to bf16. A wrong index causes a far larger error.
        if not torch.allclose(batched, expected, atol=0.03, rtol=0 if name == "sampling" else 0.01):
            yield name, "disagrees with the reference"
        elif not all(torch.equal(run(kernels, rows), batched[rows]) for rows in parts):
            yield name, "gives a row another result in another batch"
        else:
            yield name, None


def find_fault(kernels: Kernels, dtype: torch.dtype, int8: bool = False) -> str | None:
    """Returns a description of the first kernel that fails, or None if all pass."""
    return next((f"{name} {fault}" for name, fault in check(kernels, dtype, int8) if fault), None)
