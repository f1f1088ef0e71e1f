"""Worker actors for the gap suite. They do a real worker's host work, and only sleep where a GPU would compute."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

import torch
from torch import Tensor

from ..actors.channel import Endpoint, serve_calls
from ..actors.target import TargetActor
from ..actors.worker import Worker
from ..core import wire
from ..core.config import RunnerConfig
from ..core.messages import DraftBatch, DraftOutput, DraftReply, VerifyBatch, VerifyReply
from ..model.batch import Batch, BlockTables, flatten
from ..model.decoder import Decoder
from ..model.kernels.reference import Kernels
from ..model.kernels.select import requested_back_end, select_kernels
from ..model.parallel import Group
from ..model.target_runner import TargetRunner

_FREE_ROWS = 256  # Up to about this many rows, a GPU's step takes as long as reading the weights and the caches.
_DRAFT_PASS_S = 0.001
_DRAFT_ACCURACY = 0.7


def _sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.perf_counter()))


class _StubRunner(TargetRunner):
    """The real runner, but its forward pass only takes a place in the queue of a simulated device.

    The hidden states are zero, so a greedy request gets token 0 every time, and a sampled one gets random tokens.
    """

    def __init__(self, decoder: Decoder, step_s: float) -> None:
        super().__init__(decoder)
        self._step_s = step_s
        self._idle_from = 0.0
        self.gaps: list[tuple[int, float]] = []  # Each step has its number of sequences, and the idle time before it.

    def _forward(self, batch: Batch, tapped_layers: tuple[int, ...]) -> Sequence[Tensor]:
        batch.rows.block_tables.clone()  # On a GPU, the host copies the tables once more, into pinned memory.
        num_rows = len(batch.token_ids)
        begins_at = max(time.perf_counter(), self._idle_from)
        self.gaps.append((len(batch.ends), begins_at - self._idle_from))
        self._idle_from = begins_at + self._step_s * max(1, num_rows / _FREE_ROWS)
        return [torch.zeros(num_rows, self.decoder.config.spec.hidden_size)]

    def launch(self, message: VerifyBatch) -> Callable[[], VerifyReply | None]:
        await_reply = super().launch(message)
        ends_at = self._idle_from

        def await_device() -> VerifyReply | None:
            _sleep_until(ends_at)
            return await_reply()

        return await_device


class StubTargetActor(TargetActor):
    _runner: _StubRunner

    def load_stub(self, config: RunnerConfig, step_s: float) -> None:
        kernels = select_kernels(torch.device("cpu"), torch.float32, 1, requested_back_end()).kernels
        self._runner = _StubRunner(Decoder(config, kernels, Group(kernels)), step_s)

    def gaps(self) -> list[tuple[int, float]]:
        return self._runner.gaps


class StubDraftActor(Worker):
    """A draft for greedy requests. It builds each call's batch, sleeps for its passes, and mostly guesses right."""

    def open_channel(self, max_sequences: int) -> Endpoint:
        decoder = wire.BatchDecoder(DraftBatch, max_sequences)
        kernels = Kernels(torch.device("cpu"), 1)
        tables = BlockTables()
        rng = Random(0)

        def guesses(count: int) -> DraftOutput:
            token_ids = tuple(int(rng.random() > _DRAFT_ACCURACY) for _ in range(count))
            return DraftOutput(token_ids, (_DRAFT_ACCURACY,) * count)

        def propose(message: bytes) -> bytes:
            started = time.perf_counter()
            batch = decoder.decode(message)
            flatten([item.chunk for item in batch.items], kernels, block_tables=tables)
            counts = [min(item.max_tokens, batch.planned_tokens or item.max_tokens) for item in batch.items]
            time.sleep(max(1, *counts) * _DRAFT_PASS_S)
            return wire.encode(DraftReply(batch.tag, tuple(map(guesses, counts)), time.perf_counter() - started))

        return self._listen(partial(serve_calls, handler=propose))
