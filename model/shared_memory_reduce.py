"""The all-reduce of CPU ranks on one node, through memory that they share."""

import mmap
import os
import struct
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
from torch import Tensor

from ..core.errors import EngineError
from .kernels.native import NativeKernels
from .kernels.operands import dense
from .kernels.reference import Kernels

_HEADER_BYTES = 64  # The header holds struct SharedReduce, from kernels/csrc/all_reduce.h.
_SLOT_FLOATS = 2**16  # A longer message is sent in several rounds.
_LOCATION = struct.Struct("qq32s")  # A location is rank 0's process id, its file descriptor, and the memory's name.


class SharedMemoryAllReduce:
    """One rank's end of the all-reduce. It is a native kernel, so a recorded step can include it."""

    def __init__(self, kernels: NativeKernels, memory: mmap.mmap, rank: int, size: int, timeout_s: float) -> None:
        self._library = kernels.library
        self._memory = memory
        self._start = torch.frombuffer(memory, dtype=torch.uint8)
        self._rank = rank
        self._size = size
        self._timeout_s = float(timeout_s)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums x over the ranks in place. A kernel cannot raise, so `check` reports a timeout afterwards."""
        self._library.call(
            "all_reduce", self._start, dense(x), x.numel(), self._rank, self._size, _SLOT_FLOATS, self._timeout_s
        )
        return x

    def check(self) -> None:
        if self._memory[0]:
            raise EngineError(f"a rank of the target kept the others waiting for more than {self._timeout_s:g} s")


def open_shared_memory_reduce(
    kernels: Kernels, rank: int, size: int, all_gather: Callable[[Tensor], Tensor], timeout_s: float
) -> SharedMemoryAllReduce | None:
    """Sets up the all-reduce. Every rank must call this, and all get None unless all can map rank 0's memory.

    The memory is an anonymous file, so it needs no room in /dev/shm and nothing is left behind if a rank is killed.
    """
    num_bytes = _HEADER_BYTES + 2 * size * _SLOT_FLOATS * 4
    location = bytearray(_LOCATION.size)
    reducer = None
    with ExitStack() as stack:
        if rank == 0 and isinstance(kernels, NativeKernels):
            with suppress(OSError, AttributeError):  # Some builds of Python lack memfd_create.
                name = uuid.uuid4().hex
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, num_bytes)
                _LOCATION.pack_into(location, 0, os.getpid(), descriptor, name.encode())
        received = all_gather(torch.frombuffer(location, dtype=torch.uint8))[0]
        process, descriptor, expected = _LOCATION.unpack(received.numpy().tobytes())
        path = f"/proc/{process}/fd/{descriptor}"
        with suppress(OSError):
            # On another node, that path is missing or is some other file.
            if isinstance(kernels, NativeKernels) and expected in os.fsencode(os.readlink(path)):
                with open(path, "r+b") as file:
                    reducer = SharedMemoryAllReduce(kernels, mmap.mmap(file.fileno(), num_bytes), rank, size, timeout_s)
        return reducer if all(all_gather(torch.tensor([int(reducer is not None)]))) else None
