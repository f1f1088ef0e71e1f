"""Copies KV blocks, so that a prompt's samples can each write on from its last, partly filled block."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..core.cache_layout import CacheKind
from ..core.messages import Chunk
from .kernels.reference import Kernels


def copy_blocks(chunks: Iterable[Chunk], caches_of: Callable[[CacheKind], Iterable[Tensor]], kernels: Kernels) -> None:
    """Makes the copies that the chunks ask for. It runs before their forward pass, and outside any CUDA graph."""
    if not (copies := [copy for chunk in chunks for copy in chunk.copies]):
        return
    for kind in (CacheKind.FULL, CacheKind.WINDOW):
        if pairs := [(copy.source, copy.destination) for copy in copies if copy.kind is kind]:
            sources, destinations = kernels.upload(pairs).T
            for cache in caches_of(kind):
                blocks = cache.view(torch.uint8)  # torch cannot index 8-bit floats on every device.
                blocks[destinations] = blocks[sources]
