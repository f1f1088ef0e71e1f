"""A stand-in for CUDA graphs, which enforces their rules on CPU.

A capture lists each torch operation and each Triton launch with the tensors that it used, and a replay runs that list
without the captured Python. So a value that was baked in goes stale, as on a GPU, and a read by the host is refused.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

_SYNCHRONIZING = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "repeat_interleave")


def _check(operation, arguments):
    name = operation.__name__.partition(".")[0]
    indices = arguments[1] if name in ("index", "index_put_") else ()
    if name in _SYNCHRONIZING or any(index is not None and index.dtype is torch.bool for index in indices):
        raise AssertionError(f"{operation} makes the host wait for the device")


def _replay_operation(operation, arguments, options, outputs):
    for old, new in zip(outputs, tree_leaves(operation(*arguments, **options)), strict=True):
        if old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
            old.copy_(new)


def launch(kernel):
    """Runs a function as one kernel: a tracer lists it whole, and does not check the operations inside."""
    tracer = _get_current_dispatch_mode()
    if tracer is not None:
        tracer.steps.append(kernel)
    if tracer is None or not tracer.is_capturing:
        with _disable_current_modes():
            kernel()


class Tracer(TorchDispatchMode):
    """A dispatch mode that refuses the operations that would synchronize with a GPU, and lists the others."""

    def __init__(self, is_capturing):
        super().__init__()
        self.steps = []
        self.num_reads = 0
        self.is_capturing = is_capturing

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        _check(operation, arguments)
        assert not (self.is_capturing and "lift_fresh" in operation.__name__), (
            "a graph cannot hold a copy from the host"
        )
        result = operation(*arguments, **(options or {}))
        if "empty" in operation.__name__:
            result.fill_(torch.nan if result.is_floating_point() else 0)
        self.steps.append(partial(_replay_operation, operation, arguments, options or {}, tree_leaves(result)))
        return result

    @contextmanager
    def tracing(self):
        run = InterpretedFunction.run
        tolist = torch.Tensor.tolist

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
    """The stand-in for `graphs.Recorder`."""

    def __init__(self):
        self._outputs = []

    def capture(self, function):
        with Tracer(is_capturing=True).tracing() as tracer:
            outputs = function()
        assert not tracer.num_reads, "a graph cannot hold a read by the host"
        self._outputs += outputs

        def replay():
            for output in self._outputs:  # Real graphs share their memory, so a replay overwrites the others' outputs.
                output.fill_(torch.nan if output.is_floating_point() else -1)
            for step in tracer.steps:
                step()

        return replay, outputs
