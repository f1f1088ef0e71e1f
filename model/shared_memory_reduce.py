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

_HEADER_BYTES = 64  # struct SharedReduce in kernels/csrc/all_reduce.h
_SLOT_FLOATS = 2**16  # a longer message goes in several rounds
_INVITATION = struct.Struct("qq32s")  # rank 0's process, its descriptor, and the memory's name


class SharedMemoryAllReduce:
    def __init__(self, kernels: NativeKernels, memory: mmap.mmap, rank: int, size: int, timeout_s: float) -> None:
        self._library, self._memory = kernels.library, memory
        self._start = torch.frombuffer(memory, dtype=torch.uint8)
        self._rank, self._size, self._timeout_s = rank, size, float(timeout_s)

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place. It is a kernel, and cannot raise: `check` says whether the result is whole."""
        self._library.call(
            "all_reduce", self._start, dense(x), x.numel(), self._rank, self._size, _SLOT_FLOATS, self._timeout_s
        )
        return x

    def check(self) -> None:
        if self._memory[0]:
            raise EngineError(f"a rank of the target kept the others waiting for more than {self._timeout_s:g} s")


def open_exchange(
    kernels: Kernels, rank: int, size: int, all_gather: Callable[[Tensor], Tensor], timeout_s: float
) -> SharedMemoryAllReduce | None:
    """Every rank calls it. Either all get an exchange, or none does.

    The memory is an anonymous file, so it needs no room in /dev/shm and nothing is left behind if a rank is killed.
    """
    num_bytes = _HEADER_BYTES + 2 * size * _SLOT_FLOATS * 4
    invitation, exchange = bytearray(_INVITATION.size), None
    with ExitStack() as stack:
        if rank == 0 and isinstance(kernels, NativeKernels):
            with suppress(OSError, AttributeError):  # some builds of Python lack memfd_create
                name = uuid.uuid4().hex
                stack.callback(os.close, descriptor := os.memfd_create(name))
                os.ftruncate(descriptor, num_bytes)
                _INVITATION.pack_into(invitation, 0, os.getpid(), descriptor, name.encode())
        received = all_gather(torch.frombuffer(invitation, dtype=torch.uint8))[0]
        process, descriptor, expected = _INVITATION.unpack(received.numpy().tobytes())
        path = f"/proc/{process}/fd/{descriptor}"
        with suppress(OSError):
            # On another node, that path is missing or is some other file.
            if isinstance(kernels, NativeKernels) and expected in os.fsencode(os.readlink(path)):
                with open(path, "r+b") as file:
                    exchange = SharedMemoryAllReduce(
                        kernels, mmap.mmap(file.fileno(), num_bytes), rank, size, timeout_s
                    )
        return exchange if all(all_gather(torch.tensor([int(exchange is not None)]))) else None
