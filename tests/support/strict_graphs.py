"""CUDA graphs' rules, on CPU.

A capture notes each torch operation and each Triton launch with its very tensors, and a replay runs that list with
none of the captured Python. So a value that was baked in goes stale, as on a GPU, and a read by the host is refused.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "repeat_interleave")


def _check(operation, arguments):
    name = operation.__name__.partition(".")[0]
    indices = arguments[1] if name in ("index", "index_put_") else ()
    if name in _WAITS or any(index is not None and index.dtype is torch.bool for index in indices):
        raise AssertionError(f"{operation} makes the host wait for the device")


def _redo(operation, arguments, options, outputs):
    for old, new in zip(outputs, tree_leaves(operation(*arguments, **options)), strict=True):
        if old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
            old.copy_(new)


def launch(kernel):
    """Runs a function as one kernel: a watch lists it whole, and does not look at the operations inside."""
    watch = _get_current_dispatch_mode()
    if watch is not None:
        watch.steps.append(kernel)
    if watch is None or not watch.is_capturing:
        with _disable_current_modes():
            kernel()


class Watch(TorchDispatchMode):
    """Refuses the operations that would wait for a GPU, and lists the others."""

    def __init__(self, is_capturing):
        super().__init__()
        self.steps, self.num_reads, self.is_capturing = [], 0, is_capturing

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        _check(operation, arguments)
        assert not (self.is_capturing and "lift_fresh" in operation.__name__), (
            "a graph cannot hold a copy from the host"
        )
        result = operation(*arguments, **(options or {}))
        if "empty" in operation.__name__:
            result.fill_(torch.nan if result.is_floating_point() else 0)
        self.steps.append(partial(_redo, operation, arguments, options or {}, tree_leaves(result)))
        return result

    @contextmanager
    def watching(self):
        run, tolist = InterpretedFunction.run, torch.Tensor.tolist

        def launch_triton(*arguments, **options):
            launch(partial(run, *arguments, **options))

        def read(tensor):
            self.num_reads += 1
            with _disable_current_modes():
                return tolist(tensor)

        with (
            mock.patch.object(InterpretedFunction, "run", launch_triton),
            mock.patch.object(torch.Tensor, "tolist", read),
            self,
        ):
            yield self


class StrictRecorder:
    def __init__(self):
        self._outputs = []

    def capture(self, function):
        with Watch(is_capturing=True).watching() as watch:
            outputs = function()
        assert not watch.num_reads, "a graph cannot hold a read by the host"
        self._outputs += outputs

        def replay():
            for output in self._outputs:  # the graphs share their memory
                output.fill_(torch.nan if output.is_floating_point() else -1)
            for step in watch.steps:
                step()

        return replay, outputs
