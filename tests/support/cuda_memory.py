"""A stand-in for CUDA's memory statistics, which counts the CPU tensors that are really allocated."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Allocations(TorchDispatchMode):
    """Counts each storage that an operation creates, until that storage is freed."""

    def __init__(self):
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        known = {storage.data_ptr() for storage in _storages((arguments, options))}
        for storage in _storages(result):
            if storage.data_ptr() not in known:
                known.add(storage.data_ptr())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, num_bytes):
        self.live_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def reset_peak(self):
        self.peak_bytes = self.live_bytes


@contextmanager
def cpu_memory_as_cuda():
    """Inside it, torch.cuda's statistics of reserved memory describe the CPU tensors that this thread allocates."""
    allocations = _Allocations()
    statistics = mock.patch.multiple(
        torch.cuda,
        empty_cache=lambda: None,
        synchronize=lambda: None,
        reset_peak_memory_stats=allocations.reset_peak,
        memory_reserved=lambda: allocations.live_bytes,
        max_memory_reserved=lambda: allocations.peak_bytes,
    )
    with statistics, allocations:
        yield
