"""These helpers compare a kernel's result with a float64 answer, or bit for bit with another run."""

from collections.abc import Callable

import torch
from torch import Tensor

from .stage import Failure, Stage

_FLOAT32_TOLERANCE = 1e-4  # The tolerance covers the relative error of a float32 sum over thousands of terms.


def check_close(actual: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """Returns the largest relative error of any row, or raises Failure if it exceeds a few roundings to the dtype."""
    error = float(((actual.double() - exact).norm(dim=1) / exact.norm(dim=1)).max())
    limit = max(2 * torch.finfo(dtype).eps, _FLOAT32_TOLERANCE)
    if not error <= limit:  # A NaN fails too.
        raise Failure(f"a row's relative error is {error:.2g}, above the limit of {limit:.2g}")
    return error


def check_equal(actual: Tensor, expected: Tensor, what: str) -> None:
    if not torch.equal(actual, expected):
        raise Failure(f"{what}: {int((actual != expected).sum())} of {actual.numel()} values differ")


def in_graph(stage: Stage, function: Callable[[], Tensor]) -> Tensor:
    """Captures the function in a CUDA graph, and returns the result of a replay."""
    recorder = stage.require_graphs()
    function()  # Kernels compile at their first launch, which a capture does not allow.
    replay, [output] = recorder.capture(lambda: [function()])
    output.fill_(torch.nan)
    replay()
    return output.clone()
