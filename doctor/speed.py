"""This module measures how fast each kernel reads its operands in a decoding step, at an 8B model's shapes."""

from collections.abc import Iterator
from functools import partial

import torch

from ..model.kernels.noise import noise_key
from ..model.kernels.operands import LoraStack, Rows, RowSlots
from ..model.kernels.reference import Kernels
from . import timing
from .models import LLAMA_8B, attention_of

_WIDTH = LLAMA_8B.hidden_size
_VOCAB = LLAMA_8B.vocab_size
_HEADS = attention_of(LLAMA_8B).num_heads
_KV_HEADS = attention_of(LLAMA_8B).num_kv_heads
_HEAD_DIM = attention_of(LLAMA_8B).head_dim
_BLOCK_SIZE = 16
_CONTEXT = 2048
_LORA_RANK = 64


def kernel_speeds(kernels: Kernels, dtype: torch.dtype, num_bytes: int) -> Iterator[tuple[str, float]]:
    """Yields each kernel's name and its bytes per second. `num_bytes` sizes the operands, and must exceed any cache."""
    device = kernels.device

    def seconds(work: timing.Work) -> float:
        return timing.seconds(timing.replayed(work, kernels), device)

    def random_operand(*shape: int) -> torch.Tensor:
        """Returns random values, because a GPU runs faster on constant ones. One slice is repeated, to save time."""
        return kernels.empty(shape, dtype).copy_(0.01 * torch.randn(shape[1:], device=device))

    def random_rows(count: int, width: int) -> torch.Tensor:
        return torch.randn(count, width, device=device)

    def multiply(x: torch.Tensor) -> None:
        for weight in weights:
            kernels.linear(x, weight)

    matrix = (0.01 * torch.randn(_WIDTH, _WIDTH, device=device)).to(dtype)
    weights = [kernels.pack(matrix) for _ in range(max(1, num_bytes // matrix.nbytes))]
    for name, count in (("matmul, 1 row", 1), ("matmul, 4 rows", 4)):
        yield name, len(weights) * matrix.nbytes / seconds(partial(multiply, random_rows(count, _WIDTH)))

    count = max(1, num_bytes // (2 * _KV_HEADS * _CONTEXT * _HEAD_DIM * dtype.itemsize))
    cache = random_operand(count * _CONTEXT // _BLOCK_SIZE, _KV_HEADS, 2, _BLOCK_SIZE, _HEAD_DIM)
    index = torch.arange(count, device=device)
    tables = torch.arange(len(cache), device=device).view(count, -1)
    metadata = Rows(index * 0 + _CONTEXT - 1, index, tables)
    qkv = random_rows(count, (_HEADS + 2 * _KV_HEADS) * _HEAD_DIM)
    rope = torch.full((_CONTEXT, 2, _HEAD_DIM // 2), 0.5**0.5, device=device)
    yield "attention", cache.nbytes / seconds(lambda: kernels.attention(qkv, cache, rope, metadata, 0))

    count = max(1, num_bytes // 4 // (2 * _LORA_RANK * _WIDTH * dtype.itemsize))  # Each row has its own adapter.
    slots = torch.arange(count, device=device)
    a, b = (random_operand(count, _LORA_RANK, _WIDTH) for _ in range(2))
    stack = LoraStack.full(a[:, None], b, slots[:, None] * 0.0, torch.tensor([0, _WIDTH], device=device))
    rows = RowSlots(slots)
    x, y = random_rows(count, _WIDTH), random_rows(count, _WIDTH)
    yield "LoRA", 2 * a.nbytes / seconds(lambda: kernels.add_lora(y, x, stack, rows))

    scores = 3 * random_rows(max(1, num_bytes // 16 // (4 * _VOCAB)), _VOCAB)
    keys = [noise_key(0, 0, row) for row in range(len(scores))]
    choose = partial(kernels.argmax, scores, kernels.upload(keys)) if kernels.is_capturable else None
    yield "sampling", scores.nbytes / seconds(choose or partial(kernels.choose, scores, keys))
