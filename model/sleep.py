"""Frees a runner's memory while its engine sleeps, and brings its weights back."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import FunctionType, ModuleType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ..core.cache_layout import PoolSizes
from ..core.heaps import trim_heaps
from ..core.sleep import DROPS_WEIGHTS
from .kernels.reference import Kernels
from .parallel import Group

# What these objects refer to is not the model's own, and outlives it.
_SHARED_TYPES = (type, ModuleType, FunctionType, Kernels, Group)


def _tensors_of(model: object) -> Iterator[Tensor]:
    """Yields each tensor that the model refers to, through any layers, containers and dataclasses."""
    seen = {id(model): model}
    pending = [model]
    while pending:
        for part in gc.get_referents(pending.pop()):
            if isinstance(part, Tensor):
                yield part
            elif id(part) not in seen and not isinstance(part, _SHARED_TYPES):
                seen[id(part)] = part
                pending.append(part)


def return_freed_memory() -> None:
    """Hands what this process no longer uses back to the system and to the GPU."""
    gc.collect()
    torch.cuda.empty_cache()  # This does nothing in a process that has not used a GPU.
    trim_heaps()


class HostCopy:
    """The contents of a model's tensors, in host memory.

    Only the storages shrink and grow again, so views and tied weights stay as they are. Their addresses do change.
    """

    def __init__(self) -> None:
        # The keys are weak, so that dropping the model frees its copy too.
        self._contents: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def offload(self, model: object, device: torch.device) -> None:
        for tensor in _tensors_of(model):
            storage = tensor.untyped_storage()
            if tensor.device.type == device.type and storage.nbytes() and storage.resizable():
                self._contents[storage] = UntypedStorage(storage.nbytes()).copy_(storage)
                storage.resize_(0)

    def restore(self) -> None:
        for storage in list(self._contents):
            storage.resize_(self._contents[storage].nbytes())
            storage.copy_(self._contents.pop(storage))


class SleepingRunner(ABC):
    """The base class of the target's and the draft's runners. No step or load may be under way during its calls.

    The process keeps its kernels and its process group. To wake, call `wake_weights` and then `allocate_cache`.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._host_copy = HostCopy()
        self._has_model = True
        self.offloads = kernels.device.type != "cpu"  # True if level 1 moves the weights to the host

    @abstractmethod
    def allocate_cache(self, sizes: PoolSizes) -> None:
        """Replaces the KV pools and recurrent states, and drops the graphs that hold their addresses."""

    @abstractmethod
    def _current_model(self) -> object:
        """Returns the object that holds the weights and the adapter slots."""

    @abstractmethod
    def _drop_model(self) -> None: ...

    @abstractmethod
    def _load_model(self) -> None: ...

    def sleep(self, level: int) -> None:
        """Drops the pools, the graphs and the steps' buffers, and by level the weights. It may be called again.

        `return_freed_memory` must follow.
        """
        self._kernels.wait()
        self._kernels.release_memory()
        if self._has_model:
            self.allocate_cache(PoolSizes.uniform(0))
            if level == DROPS_WEIGHTS:
                self._drop_model()
                self._has_model = False
            elif self.offloads:
                self._host_copy.offload(self._current_model(), self._kernels.device)

    def wake_weights(self) -> None:
        """Copies the weights back from the host, or reads them from the checkpoint again."""
        self._host_copy.restore()
        if not self._has_model:
            self._load_model()
            self._has_model = True
        self._kernels.wait()
        trim_heaps()
