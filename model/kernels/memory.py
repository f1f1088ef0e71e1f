"""These allocators give the native CPU kernels their memory for weights, KV caches and activations."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Arena:
    """A bump allocator of zeroed memory, which is freed only with the arena and the tensors made from it.

    It asks for huge pages, which save a pass over the weights a page-table walk every 4 KiB. A page takes physical
    memory only once it has been written.
    """

    _REGION_BYTES = 2**28

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, self._REGION_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # A system without huge pages is only slower.
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        allocated = self._free[:size]
        self._free = self._free[size + -size % 64 :]  # The next allocation starts on a cache line.
        return allocated.view(dtype).view(shape)


class Scratch:
    """A pool of float32 buffers for activations. A buffer returns to the pool when its tensor is garbage-collected.

    Memory goes back to the system only with the pool: fresh pages for every activation would cost a tenth of a
    prefill's time, and a recorded tape needs addresses that stay valid.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        # Free buffers are listed by their size, which is a power of two.
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def allocate(self, num_rows: int, width: int) -> Tensor:
        size = 1 << (num_rows * width - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else self._arena.allocate((size,), torch.float32).numpy()
        rows = buffer[: num_rows * width].reshape(num_rows, width)
        weakref.finalize(rows, free.append, buffer)  # The tensor and all its views hold this array.
        return torch.from_numpy(rows)
