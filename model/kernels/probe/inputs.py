"""The batches and the random operands that the probe's cases share."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..operands import Rows
from ..quantized import QuantizedMatrix
from ..reference import Kernels
from .layouts import LAYOUTS

_CPU_ROWS = 29
# These ranges of rows cover each tile height up to 6, and a batch of several tiles.
_CPU_SUBSETS = [(0, 1), (28, 29), (3, 5), (5, 8), (8, 12), (12, 17), (0, 6), (4, 28)]
_TILE_ROWS = 64  # A GPU's batch has more rows than this, so that it spans several tiles of rows and of keys.

# A case runs one kernel of the given back end on a slice of the batch's rows.
Case = Callable[[Kernels, slice], Tensor]
Cases = Iterator[tuple[str, Case]]  # Each case comes with its name.


def batches(kernels: Kernels) -> tuple[slice, list[slice]]:
    """Returns the whole batch's rows, and the sub-batches that must get the same bits when they run alone.

    The sizes are chosen so that each of the back end's tiles is used at least once.
    """
    if not kernels.is_capturable:
        return slice(0, _CPU_ROWS), [slice(*ends) for ends in _CPU_SUBSETS]
    end = max((_TILE_ROWS, *kernels.row_limits)) + 6
    larger = [slice(end - limit - 1, end) for limit in kernels.row_limits[:-1]]
    return slice(0, end), [slice(0, 1), slice(end - 1, end), slice(end - 9, end - 3), *larger]


class Inputs:
    """Random operands, in shapes that suit the tested back end."""

    def __init__(self, tested: Kernels, dtype: torch.dtype) -> None:
        self.device = tested.device
        self.dtype = dtype
        self.is_for_gpu = tested.is_capturable
        self.num_rows = batches(tested)[0].stop
        # On CPU, odd sizes reach every path. Triton compiles other code for multiples of 16, which real models have.
        self.width, self.outputs, self.head_dim = (1024, 144, 128) if tested.is_capturable else (1100, 150, 24)
        self._generator = torch.Generator().manual_seed(0)
        self.x = self.normal(self.num_rows, self.width)
        self.gain = self.normal(self.width)
        self.matrix = (self.normal(self.outputs, self.width) * self.width**-0.5).to(dtype)
        self.index = torch.arange(self.num_rows, device=self.device)
        self.block_table = self.index[None, : -(-self.num_rows // 8)].flip(1)  # A block holds 8 positions.

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device)

    def quantized(self, layout: str, outputs: int, seed: int = 0) -> QuantizedMatrix:
        """Returns a matrix in the named layout, on the host. It leaves the other operands as they would be."""
        return LAYOUTS[layout].random_matrix(outputs, self.width, self.dtype, torch.Generator().manual_seed(seed))

    def metadata(self, rows: slice) -> Rows:
        """Returns the metadata of these rows, which are positions of one sequence."""
        return Rows(self.index[rows], self.index[rows] * 0, self.block_table)
