"""The native CPU back end runs the C++ kernels of csrc/."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..reference import Kernels
from .attention import NativeAttention
from .experts import NativeExperts
from .recurrent import NativeRecurrent
from .rowwise import NativeRowwise
from .sampling import NativeSampling


class NativeKernels(NativeAttention, NativeExperts, NativeRecurrent, NativeRowwise, NativeSampling):
    """The kernels of one C++ back end, such as `avx2`. They are the CPU's counterpart of `TritonKernels`."""

    @contextmanager
    def for_loading_thread(self) -> Iterator[Kernels]:
        yield _LoadingKernels(self.name, self._library_path, threads=1)


class _LoadingKernels(NativeKernels):
    """The kernels for the thread that loads adapters.

    They have their own `Library`, since one is not thread-safe. They allocate outside the arena, which never frees.
    """

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)
