"""Runs passes as CUDA graphs. Each is padded to one of a few sizes, captured once on fixed buffers, and replayed."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.config import ModelConfig
from ..core.messages import Chunk
from .batch import Batch, BlockTables, RowAdapters, flatten, tables_shape
from .host import side_stream
from .kernels.operands import PADDING, Rows
from .kernels.reference import Kernels

# These are the numbers of rows that graphs are captured for. A few are enough, because the matmul takes whole tiles
# of rows and attention skips padding. Larger passes run eagerly.
SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)
MAX_GRAPHS = 96  # Pinned graphs do not count towards this.

Outputs = Sequence[Tensor]
Pass = Callable[..., Outputs]


class Recorder:
    """Captures CUDA graphs. They share one memory pool, so replaying one may overwrite the outputs of the others."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # torch's default capture stream belongs to whichever device captured first.
        self._stream = side_stream(device, "capture")

    def capture(self, function: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Returns a function that replays the graph, and the tensors that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # If the collector freed an older graph, that would abort the capture.
        try:
            # In the default error mode, a CUDA call on another thread, such as NCCL's watchdog, would abort it too.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay, outputs


def new_recorder(kernels: Kernels) -> Recorder | None:
    """Returns a recorder, or None if these kernels cannot be captured."""
    return Recorder(kernels.device) if kernels.is_capturable and kernels.device.type == "cuda" else None


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: Outputs


class Graphs:
    """The CUDA graphs of one runner. On CPU, or with enforce_eager, it pads nothing and runs each pass eagerly."""

    def __init__(self, kernels: Kernels, config: ModelConfig) -> None:
        self._kernels = kernels
        self._recorder = None if config.enforce_eager else new_recorder(kernels)
        self._graphs: dict[Hashable, _Graph] = {}  # The least recently used one comes first.
        self._pinned: dict[Hashable, _Graph] = {}  # These are never evicted.
        self._is_pinning = False
        self._max_rows = SIZES[-1]
        self.num_captures = 0
        self.layout = config.cache_layout()
        self._host_tables = BlockTables()
        width = max(1, config.max_blocks_per_sequence)
        width += -width % 16  # Triton compiles attention again for a width that is not a multiple of 16.
        # Every graph reads its block tables from this buffer. A step fills only the rows and columns that it uses.
        shape = tables_shape(self.layout, SIZES[-1] if self._recorder else 0, width)
        self._tables = torch.zeros(shape, dtype=torch.int64, device=kernels.device)

    def clear(self) -> None:
        """Drops every graph. Graphs hold the addresses of the KV caches, so new caches need new graphs."""
        self._graphs.clear()
        self._pinned.clear()
        self._max_rows = SIZES[-1]
        if self._recorder is not None:  # A memory pool cannot be used again once its last graph has been freed.
            self._recorder = new_recorder(self._kernels)

    @contextmanager
    def pinning(self, max_rows: int) -> Iterator[None]:
        """Pins the graphs that are captured in this context. Passes above `max_rows` run eagerly, also after it."""
        self._max_rows = self.padded(max_rows)
        self._is_pinning = True
        try:
            yield
        finally:
            self._is_pinning = False

    def holds(self, num_rows: int) -> bool:
        """True if a pass over this many rows runs as a graph."""
        return self._recorder is not None and num_rows <= self._max_rows

    def padded(self, num_rows: int) -> int:
        """Returns the number of rows after padding to a graph's size."""
        return next(size for size in SIZES if size >= num_rows) if self.holds(num_rows) else num_rows

    def flatten(
        self, chunks: Sequence[Chunk], slots: Sequence[int | None] | None = None, num_unadapted: Sequence[int] = ()
    ) -> Batch:
        """Returns the chunks as one batch, padded to a graph's size."""
        num_rows = self.padded(sum(len(chunk.token_ids) for chunk in chunks))
        return flatten(chunks, self._kernels, slots, num_rows, self.layout, self._host_tables, num_unadapted)

    def run(self, key: Hashable, function: Pass, *inputs: Tensor, warm_up: Pass | None = None) -> Outputs:
        """Replays function(*inputs), and captures it first if this key and these shapes have no graph yet.

        The outputs are valid until the next run, and may be that run's inputs. The key and the shapes must determine
        all that the function does on the host, since a replay repeats only its kernels. A function that must not
        run twice comes with a `warm_up`, which launches the same kernels without effect.
        """
        key = (key, *(tensor.shape for tensor in inputs))
        if (graph := self._pinned.get(key)) is None:
            graph = self._graphs.pop(key, None) or self._capture(function, warm_up or function, inputs)
            (self._pinned if self._is_pinning else self._graphs)[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return graph.outputs

    def run_batch(self, key: Hashable, function: Pass, batch: Batch, *extras: Tensor) -> Outputs:
        """Replays function(batch, *extras) as `run` does. A batch that is too large for a graph runs eagerly."""
        if not self.holds(len(batch.token_ids)):
            return function(batch, *extras)
        tables = batch.rows.block_tables[..., : self._tables.shape[-1]]
        self._tables[..., : tables.shape[-2], : tables.shape[-1]] = tables

        def on_buffers(
            token_ids: Tensor, positions: Tensor, sequences: Tensor, slots: Tensor, *rest: Tensor
        ) -> Outputs:
            rows = Rows(positions, sequences, self._tables)
            adapters = RowAdapters(slots, batch.adapters.in_use)
            return function(Batch(token_ids, rows, adapters, []), *rest)

        def on_padding(token_ids: Tensor, positions: Tensor, *rest: Tensor) -> Outputs:
            """Runs the pass without a real row, since a recurrent state must not take in the same tokens twice."""
            return on_buffers(token_ids, torch.full_like(positions, PADDING), *rest)

        columns = (batch.token_ids, batch.rows.positions, batch.rows.sequences, batch.adapters.slots)
        return self.run(key, on_buffers, *columns, *extras, warm_up=on_padding if self.layout.state_bytes else None)

    def _capture(self, function: Pass, warm_up: Pass, given: Sequence[Tensor]) -> _Graph:
        assert self._recorder is not None
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
        warm_up(*inputs)  # Kernels compile at their first launch, which is not allowed during a capture.
        self.num_captures += 1
        return _Graph(inputs, *self._recorder.capture(lambda: function(*inputs)))
