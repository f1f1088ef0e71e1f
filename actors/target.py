"""The actor that runs one tensor-parallel rank of the target."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import ray

from ..core import wire
from ..core.cache_layout import PoolSizes
from ..core.config import RunnerConfig, StepLimits
from ..core.draft_spec import DraftSpec
from ..core.heaps import trim_heaps
from ..core.messages import VerifyBatch, VerifyReply
from ..model.file_versions import WeightFiles
from .channel import Endpoint, serve_calls, serve_overlapping_calls
from .worker import LOADING, KernelReport, KernelRequest, Worker

if TYPE_CHECKING:
    from ..model.adapters.base import BaseWeights
    from ..model.adapters.weights import Adapter, Floats
    from ..model.collectives import Address

# This concurrency group has a thread of its own, so that an adapter's copy into its slot never waits while the base
# weights are read for another adapter.
READING = "reading"


class TargetActor(Worker):
    concurrency_groups: ClassVar[dict[str, int]] = {**Worker.concurrency_groups, READING: 1}
    _base: "BaseWeights | None" = None

    def open_rendezvous(self) -> "Address":
        """Opens the store in which the ranks find each other. It is called on rank 0 only."""
        from ..model.collectives import Rendezvous

        # A rank that is killed cannot clean up, so the store's file goes into Ray's session folder, with the logs.
        context = ray.get_runtime_context()
        session_folder = os.path.join(context.get_temp_dir(), context.get_session_name())
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address(), session_folder)
        return self._rendezvous.address

    def choose_kernels(self, config: RunnerConfig, request: KernelRequest) -> KernelReport:
        self._kernels, report = self._select_kernels(config, request)
        return report

    def join(self, rank: int, size: int, address: "Address | None") -> None:
        from ..model.parallel import Group

        self._group = Group(self._kernels, rank, size, address)

    def load(self, config: RunnerConfig, draft_spec: DraftSpec | None) -> None:
        from ..model.decoder import Decoder
        from ..model.target_runner import TargetRunner

        self._runner = TargetRunner(Decoder(config, self._kernels, self._group), draft_spec)
        trim_heaps()

    def profile(self, limits: StepLimits) -> int:
        """Returns the bytes of working memory that the largest step needs."""
        from ..model.profiling import target_working_bytes

        return target_working_bytes(self._runner, limits)

    def allocate_cache(self, sizes: PoolSizes, limits: StepLimits) -> None:
        from ..model.profiling import capture_target_graphs

        self._runner.allocate_cache(sizes)
        capture_target_graphs(self._runner, limits)

    def sleep(self, level: int) -> None:
        from ..model.sleep import return_freed_memory

        self._runner.sleep(level)
        return_freed_memory()

    def wake_weights(self) -> None:
        self._runner.wake_weights()

    def open_channel(self, max_sequences: int, runs_ahead: bool) -> Endpoint:
        decoder = wire.BatchDecoder(VerifyBatch, max_sequences)

        def launch(message: bytes) -> Callable[[], bytes]:
            await_reply = self._runner.launch(decoder.decode(message))
            return lambda: wire.encode(await_reply())

        if runs_ahead:
            return self._listen(partial(serve_overlapping_calls, start=launch))
        return self._listen(partial(serve_calls, handler=lambda message: launch(message)()))

    def _base_weights(self, config: RunnerConfig, files: WeightFiles) -> "BaseWeights":
        """Returns a reader of the checkpoint. It is not part of the runner, which a restarted rank may not have yet."""
        from ..model.adapters.base import BaseWeights

        self._base = self._base or BaseWeights(config, files)
        return self._base

    @ray.method(concurrency_group=READING)
    def table_digests(self, config: RunnerConfig, files: WeightFiles, table: str) -> list[bytes]:
        return self._base_weights(config, files).table_digests(table)

    @ray.method(concurrency_group=READING)
    def merged_norms(self, config: RunnerConfig, files: WeightFiles, adapter: "Adapter") -> dict[str, "Floats"]:
        return self._base_weights(config, files).merged_norms(adapter)

    @ray.method(concurrency_group=LOADING)
    def load_adapter(self, slot: int, adapter: "Adapter") -> None:
        from ..model.host import use_device

        use_device(self._device)
        self._runner.decoder.load_adapter(slot, adapter)

    def verify(self, batch: VerifyBatch) -> VerifyReply | None:
        """Runs a step that comes through Ray. Only rank 0 returns a reply."""
        return self._runner.verify(batch)

    def verify_and_share(self, batch: VerifyBatch) -> tuple[VerifyReply, object]:
        """Runs a step on rank 0, and returns the hidden states as a Ray object of their own.

        The scheduler can then pass a reference to the draft, and never fetches the states itself.
        """
        reply = self._runner.verify(batch)
        assert reply is not None
        return reply.replace(states=None), reply.states
