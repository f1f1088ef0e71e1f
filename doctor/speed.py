"""How fast the kernels read their operands in a decoding step, beside a bare pass over memory."""

from collections.abc import Iterator
from functools import partial

import torch

from ..model.kernels.noise import noise_key
from ..model.kernels.operands import LoraStack, Rows
from ..model.kernels.reference import Kernels
from . import timing
from .models import LLAMA_8B

_WIDTH, _VOCAB = LLAMA_8B.hidden_size, LLAMA_8B.vocab_size
_HEADS, _KV_HEADS, _HEAD_DIM = LLAMA_8B.num_heads, LLAMA_8B.num_kv_heads, LLAMA_8B.head_dim
_BLOCK_SIZE, _CONTEXT, _LORA_RANK = 16, 2048, 64


def kernel_speeds(kernels: Kernels, dtype: torch.dtype, num_bytes: int) -> Iterator[tuple[str, float]]:
    """Bytes a second, over operands of about that size, which should be far more than any cache holds."""
    device = kernels.device

    def seconds(work: timing.Work) -> float:
        return timing.seconds(timing.replayed(work, kernels), device)

    def filled(*shape: int) -> torch.Tensor:
        """Random values, since a GPU runs faster on constant ones. One random part is repeated, to save time."""
        return kernels.empty(shape, dtype).copy_(0.01 * torch.randn(shape[1:], device=device))

    def rows(count: int, width: int) -> torch.Tensor:
        return torch.randn(count, width, device=device)

    def multiply(x: torch.Tensor) -> None:
        for weight in weights:
            kernels.linear(x, weight)

    matrix = (0.01 * torch.randn(_WIDTH, _WIDTH, device=device)).to(dtype)
    weights = [kernels.pack(matrix) for _ in range(max(1, num_bytes // matrix.nbytes))]
    for name, count in (("matmul, 1 row", 1), ("matmul, 4 rows", 4)):
        yield name, len(weights) * matrix.nbytes / seconds(partial(multiply, rows(count, _WIDTH)))

    count = max(1, num_bytes // (2 * _KV_HEADS * _CONTEXT * _HEAD_DIM * dtype.itemsize))
    cache = filled(count * _CONTEXT // _BLOCK_SIZE, _KV_HEADS, 2, _BLOCK_SIZE, _HEAD_DIM)
    index, tables = torch.arange(count, device=device), torch.arange(len(cache), device=device).view(count, -1)
    places, qkv = Rows(index * 0 + _CONTEXT - 1, index, tables), rows(count, (_HEADS + 2 * _KV_HEADS) * _HEAD_DIM)
    rope = torch.full((_CONTEXT, 2, _HEAD_DIM // 2), 0.5**0.5, device=device)
    yield "attention", cache.nbytes / seconds(lambda: kernels.attention(qkv, cache, rope, places, 0))

    count = max(1, num_bytes // 4 // (2 * _LORA_RANK * _WIDTH * dtype.itemsize))  # adapters, each with one row
    slots, (a, b) = torch.arange(count, device=device), (filled(count, _LORA_RANK, _WIDTH) for _ in "ab")
    stack, x, y = LoraStack(a, b, slots * 0 + _LORA_RANK, slots * 0.0), rows(count, _WIDTH), rows(count, _WIDTH)
    yield "LoRA", 2 * a.nbytes / seconds(lambda: kernels.add_lora(y, 0, x, stack, slots))

    scores = 3 * rows(max(1, num_bytes // 16 // (4 * _VOCAB)), _VOCAB)
    keys = [noise_key(0, 0, row) for row in range(len(scores))]
    choose = partial(kernels.argmax, scores, kernels.upload(keys)) if kernels.is_capturable else None
    yield "sampling", scores.nbytes / seconds(choose or partial(kernels.choose, scores, keys))
