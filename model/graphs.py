"""CUDA graphs. A pass is padded to one of a few sizes, captured once over fixed buffers, and then replayed."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.config import ModelConfig
from ..core.messages import Chunk
from .batch import Batch, RowAdapters, flatten
from .host import side_stream
from .kernels.operands import Rows
from .kernels.reference import Kernels

# Few sizes do, because the matmul takes 64 rows at a time and attention skips padding. Larger passes run eagerly.
SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)
MAX_GRAPHS = 96  # beside those that are pinned

Outputs = Sequence[Tensor]
Pass = Callable[..., Outputs]


class Recorder:
    """All its graphs share one pool of memory, so a replay spoils the others' outputs."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = side_stream(device, "capture")  # torch's own belongs to whichever device captured first

    def capture(self, function: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Returns how to replay it, and the outputs that a replay fills."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an older graph would end the capture
        try:
            # In the default mode, so would a CUDA call on any other thread, such as NCCL's watchdog.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay, outputs


def new_recorder(kernels: Kernels) -> Recorder | None:
    return Recorder(kernels.device) if kernels.is_capturable and kernels.device.type == "cuda" else None


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Outputs


class Graphs:
    """Where there are no graphs, it pads nothing and simply runs each pass."""

    def __init__(self, kernels: Kernels, config: ModelConfig) -> None:
        self._kernels, self._recorder = kernels, None if config.enforce_eager else new_recorder(kernels)
        self._graphs: dict[Hashable, _Graph] = {}  # least recently used first
        self._pinned: dict[Hashable, _Graph] = {}
        self._is_pinning = False
        self._max_rows = SIZES[-1]
        self.num_captures = 0
        width = max(1, config.max_blocks_per_sequence)
        width += -width % 16  # Triton compiles attention anew for a width that is not a multiple of 16
        # One table at its widest serves every graph. A step writes only the corner that it reads.
        self._tables = torch.zeros(SIZES[-1] if self._recorder else 0, width, dtype=torch.int64, device=kernels.device)

    def clear(self) -> None:
        self._graphs.clear()
        self._pinned.clear()
        self._max_rows = SIZES[-1]
        if self._recorder is not None:  # a pool cannot be used again once its last graph has gone
            self._recorder = new_recorder(self._kernels)

    @contextmanager
    def pinning(self, max_rows: int) -> Iterator[None]:
        """Keeps the graphs that are captured inside for good. From now on, passes above `max_rows` run eagerly."""
        self._max_rows = self.padded(max_rows)
        self._is_pinning = True
        try:
            yield
        finally:
            self._is_pinning = False

    def holds(self, num_rows: int) -> bool:
        return self._recorder is not None and num_rows <= self._max_rows

    def padded(self, num_rows: int) -> int:
        return next(size for size in SIZES if size >= num_rows) if self.holds(num_rows) else num_rows

    def flatten(self, chunks: Sequence[Chunk], slots: Sequence[int | None] | None = None) -> Batch:
        return flatten(chunks, self._kernels, slots, self.padded(sum(len(chunk.token_ids) for chunk in chunks)))

    def run(self, key: Hashable, function: Pass, *inputs: Tensor) -> Outputs:
        """Replays function(*inputs), whose outputs last until the next run. The inputs may be an earlier run's outputs.

        The key and the tensors' shapes must settle all that the function does on the host.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if (graph := self._pinned.get(key)) is None:
            graph = self._graphs.pop(key) if key in self._graphs else self._capture(function, inputs)
            (self._pinned if self._is_pinning else self._graphs)[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        for own, tensor in zip(graph.inputs, inputs, strict=True):
            own.copy_(tensor)
        graph.replay()
        return graph.outputs

    def run_batch(self, key: Hashable, function: Pass, batch: Batch, *extras: Tensor) -> Outputs:
        """Like `run`, for function(batch, *extras). A batch that no graph holds runs eagerly."""
        if not self.holds(len(batch.token_ids)):
            return function(batch, *extras)
        tables = batch.rows.block_tables[:, : self._tables.shape[1]]
        self._tables[: len(tables), : tables.shape[1]] = tables

        def on_fixed(token_ids: Tensor, positions: Tensor, sequences: Tensor, slots: Tensor, *rest: Tensor) -> Outputs:
            rows, adapters = Rows(positions, sequences, self._tables), RowAdapters(slots, batch.adapters.in_use)
            return function(Batch(token_ids, rows, adapters, []), *rest)

        columns = (batch.token_ids, batch.rows.positions, batch.rows.sequences, batch.adapters.slots)
        return self.run(key, on_fixed, *columns, *extras)

    def _capture(self, function: Pass, given: Sequence[Tensor]) -> _Graph:
        assert self._recorder is not None
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
        function(*inputs)  # kernels compile at their first launch, which a capture does not allow
        self.num_captures += 1
        return _Graph(inputs, *self._recorder.capture(lambda: function(*inputs)))
