"""The part of the kernel interface that every model uses."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from ...host import side_stream
from ..grouping import arrange, choose_grouping, widen
from ..operands import Weight
from ..quantized import Matrix, QuantizedMatrix, join

_CPU_TILE_ROWS = 16
_GPU_TILE_ROWS = 64
_CPU_PANEL_ELEMENTS = 2**18  # A panel of this many weights still fits the cache when widened to float32.
SCRATCH_ELEMENTS = 2**23  # LoRA and attention split a batch so that their temporaries stay near this size.


def tree_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Sums along `dim` in a fixed tree, by adding the upper half onto the lower. Trailing zeros change no bit."""
    while (size := x.shape[dim]) > 1:
        half = 1 << ((size - 1).bit_length() - 1)
        upper = x.narrow(dim, half, size - half)
        x = x.narrow(dim, 0, half).clone()
        x.narrow(dim, 0, size - half).add_(upper)
    return x.squeeze(dim)


class BaseKernels:
    """A back end's traits, its memory and its dense layers, on which the other kernels build."""

    name = "reference"
    has_int8 = True  # True if int8 weights run at a useful speed
    prefers_int8 = False  # True if int8 weights run faster than 16-bit ones
    is_capturable = False  # True if a CUDA graph can hold the kernels: they never synchronize, and skip padding rows
    is_batch_invariant = True
    row_limits: tuple[int, ...] = ()  # Above each of these numbers of rows, some kernel switches to another tile.
    refused_trials: tuple[str, ...] = ()  # The kernels whose faster tiles this card may not use (probe/trials.py)

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._loading_stream = side_stream(device, "loading") if device.type == "cuda" else None
        # A BLAS may split one sum between its threads, which changes the bits. So torch gets one thread, and
        # `linear` gives each of ours a whole panel of output features.
        torch.set_num_threads(1)
        self._panel_threads = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
        self.map = self._panel_threads.map if device.type == "cpu" else map  # Loading runs its torch code through this.

    def unsplit(self) -> Self:
        """Returns kernels that run a small operand the way they would run one that fills the device, for the probe."""
        return self

    def uses_int8(self, quantization: str, dtype: torch.dtype) -> bool:
        """Returns True if a model with this `quantization` setting gets int8 weights."""
        if quantization == "auto":
            return self.prefers_int8 and dtype.itemsize == 2
        return quantization == "int8" and self.has_int8

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates a tensor for the model's lifetime. On CPU, a page takes memory only once it has been written."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates a cache as `empty` does, but apart from the weights, so that it can be freed without them."""
        return self.empty(shape, dtype)

    def release_memory(self) -> None:
        """Lets go of the steps' buffers. From then on, all that was allocated so far is freed with its tensors."""

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """Copies host values to the device without synchronizing."""
        tensor = torch.from_numpy(np.asarray(values, dtype))
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)  # An unpinned copy would synchronize.

    def wait(self) -> None:
        """Waits for the device. A step that reads no result calls it, or its time would be charged to the next step."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def run_or_replay(self, function: Callable[..., Tensor], key: Hashable, *inputs: Tensor) -> Tensor:
        """Returns function(*inputs). A back end may record the call, and replay it for the same key and shapes.

        The function must compute only with these kernels, since nothing else is recorded. It may overwrite its inputs.
        """
        return function(*inputs)

    def pack(self, *parts: Matrix) -> Weight:
        """Copies an [out_features, in_features] matrix to the device, in this back end's layout.

        Several parts, such as the q, k and v projections, are concatenated along the output features. `can_join`
        must hold for them.
        """
        if isinstance(parts[0], Tensor):
            return self._pack_plain(cast(tuple[Tensor, ...], parts))
        matrix = join(cast(tuple[QuantizedMatrix, ...], parts)).to(self.device)
        weight = self._lay_out_quantized(arrange(matrix, choose_grouping([matrix])))
        return weight.map(lambda tensor: self.empty(tensor.shape, tensor.dtype).copy_(tensor))

    def _pack_plain(self, parts: Sequence[Tensor]) -> Weight:
        data = torch.cat(list(parts)).to(self.device, memory_format=torch.contiguous_format)
        return Weight(data, len(data), data.shape[1], model_dtype=data.dtype)

    def _lay_out_quantized(self, weight: Weight) -> Weight:
        """Returns a row-major weight in this back end's layout. The caller copies its tensors to where they stay."""
        return weight

    def embed(self, indices: Tensor, weight: Weight) -> Tensor:
        """Returns these rows of the matrix in float32, as an embedding lookup does."""
        rows = self._gather(indices, weight).float()
        return rows if weight.scales is None else rows * weight.scales[indices, None]

    def _gather(self, indices: Tensor, weight: Weight) -> Tensor:
        return weight.data[indices] if weight.scheme is None else widen(weight, indices)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Returns the columns of all the parts side by side."""
        return torch.cat(list(parts), dim=1)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """Returns x @ weight.T + bias. The rows are padded to whole tiles, so that torch always sees one shape."""
        on_cpu = self.device.type == "cpu"
        height = _CPU_TILE_ROWS if on_cpu else _GPU_TILE_ROWS
        dtype = torch.float32 if on_cpu or weight.scheme is not None else weight.data.dtype
        tiles = F.pad(x, (0, 0, 0, -len(x) % height)).to(dtype).contiguous().split(height)

        def multiply(outputs: slice) -> Tensor:
            panel = weight.data[outputs] if weight.scheme is None else widen(weight, outputs).contiguous()
            width = len(panel)
            if width % 16:  # Given very few outputs, a BLAS sums each row in an order that depends on its alignment.
                panel = F.pad(panel, (0, 0, 0, -width % 16))
            panel = panel.to(dtype)
            return torch.cat([F.linear(tile, panel) for tile in tiles])[: len(x), :width].contiguous()

        step = max(64, _CPU_PANEL_ELEMENTS // weight.in_features) if on_cpu else weight.out_features
        panels = [slice(first, first + step) for first in range(0, weight.out_features, step)]
        if len(panels) == 1:
            y = multiply(panels[0]).float()
        else:
            y = torch.cat(list(self._panel_threads.map(multiply, panels)), dim=1)
        y = y if weight.scales is None else y * weight.scales
        return y if bias is None else y + bias
