"""An engine whose scheduler and workers all run in the calling process.

It runs the same step loop and runners as `RayEngine`, but nothing replaces a worker that fails. The doctor uses it on
machines that have neither Ray nor transformers, so it must not import them.
"""

import asyncio
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from ..core.cache_layout import PoolSizes
from ..core.config import EngineConfig, EngineInfo, ModelConfig, RunnerConfig, SchedulerConfig, StepLimits
from ..core.draft_pool import DraftPool, DraftRoom
from ..core.errors import ModelError, first_line
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef, DraftRef, PastAnswer, Request, Update
from ..core.siblings import sibling_rows
from ..core.sleep import DROPS_WEIGHTS, Tag
from ..core.stats import EngineStats
from ..model import profiling
from ..model.adapters.base import BaseWeights
from ..model.adapters.weights import Adapter, Floats
from ..model.collectives import Rendezvous
from ..model.decoder import Decoder
from ..model.draft_runner import DraftRunner
from ..model.drafts.own import OwnDraft
from ..model.file_versions import WeightFiles
from ..model.kernels.reference import Kernels
from ..model.kernels.select import requested_back_end, select_kernels
from ..model.parallel import Group
from ..model.resident_drafts import ResidentDrafts
from ..model.sleep import return_freed_memory
from ..model.target_runner import TargetRunner
from ..scheduler.engine_core import EngineCore
from ..scheduler.executor import TimedExecutor
from ..scheduler.workers import WorkerKind
from . import capacity

T = TypeVar("T")


class RankThreads:
    """The target's decoders, one for each rank. Each rank runs on a thread of its own, in a real process group."""

    def __init__(self, config: RunnerConfig, kernels: Sequence[Kernels], blocking: bool = False) -> None:
        """`kernels` has one entry for each rank. With `blocking`, a single rank runs on the caller's thread."""
        size = len(kernels)
        self.is_blocking = blocking and size == 1
        self._threads = [ThreadPoolExecutor(1, f"outrider-rank-{rank}") for rank in range(size)]
        address = None
        if size > 1:
            self._rendezvous_folder = tempfile.TemporaryDirectory(prefix="outrider-ranks-", ignore_cleanup_errors=True)
            address = Rendezvous("127.0.0.1", self._rendezvous_folder.name).address

        def load(rank: int) -> Decoder:
            return Decoder(config, kernels[rank], Group(kernels[rank], rank, size, address))

        self.decoders: list[Decoder] = self.run(load, range(size))

    def run(self, function: Callable[[Any], T], arguments: Sequence[Any] | None = None) -> list[T]:
        """Calls the function on all ranks at once. Each rank passes its own argument, which defaults to its decoder."""
        arguments = arguments or self.decoders
        if self.is_blocking:
            return [function(arguments[0])]
        calls = [thread.submit(function, own) for thread, own in zip(self._threads, arguments, strict=True)]
        return [call.result() for call in calls]

    async def run_async(self, function: Callable[[Any], T], arguments: Sequence[Any]) -> list[T]:
        """Does what `run` does, but leaves the event loop free while the threads work."""
        if self.is_blocking:
            return self.run(function, arguments)
        start = asyncio.get_running_loop().run_in_executor
        calls = [start(thread, function, own) for thread, own in zip(self._threads, arguments, strict=True)]
        return await asyncio.gather(*calls)


class InProcessWorkers:
    """The target's ranks and the drafts, behind the `Target` and `DraftWorker` protocols that the step loop calls."""

    def __init__(self, ranks: RankThreads, draft: DraftRunner | None) -> None:
        self.ranks = ranks
        self.draft = draft
        draft_spec = draft.config.spec if draft else None
        self.rank_runners = [TargetRunner(decoder, draft_spec) for decoder in ranks.decoders]
        self.pool_sizes = PoolSizes.uniform(0)
        self._limits: StepLimits | None = None
        self.open_for_own_drafts(DraftRoom(self.pool_sizes))

    def open_for_own_drafts(self, room: DraftRoom) -> None:
        """Starts the drafts afresh, with the shared one alone."""
        self._room = room
        self.drafts = ResidentDrafts(self.draft, room, cpu_kernels)

    @property
    def target(self) -> TargetRunner:
        """The runner of rank 0, which chooses the tokens."""
        return self.rank_runners[0]

    def allocate_caches(self, sizes: PoolSizes, limits: StepLimits | None = None) -> None:
        """Allocates the KV pools. Given limits, it also captures the CUDA graphs that a worker captures at start."""
        self.pool_sizes = sizes
        self._limits = limits
        self.ranks.run(lambda runner: runner.allocate_cache(sizes), self.rank_runners)
        if self.draft is not None:
            self.draft.allocate_cache(sizes)
            self.open_for_own_drafts(DraftRoom(sizes))
        if limits is not None:
            self.ranks.run(lambda runner: profiling.capture_target_graphs(runner, limits), self.rank_runners)
            if self.draft is not None:
                profiling.capture_draft_graphs(self.draft, sizes, limits)

    def free_memory(self, level: int) -> None:
        """Puts the runners to sleep."""
        self.ranks.decoders = []
        self.ranks.run(lambda runner: runner.sleep(level), self.rank_runners)
        self.drafts.sleep(level)
        return_freed_memory()

    def restore_memory(self, tag: Tag) -> None:
        if tag == "weights":
            self.ranks.run(TargetRunner.wake_weights, self.rank_runners)
            self.ranks.decoders = [runner.decoder for runner in self.rank_runners]
            if self.draft is not None:
                self.draft.wake_weights()
        else:
            room = self._room
            self.allocate_caches(self.pool_sizes, self._limits)
            self.open_for_own_drafts(room)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        weights = cast(Adapter, adapter.weights)  # `InProcessEngine.share` returns the adapter itself
        for decoder in self.ranks.decoders:
            if self.ranks.is_blocking:
                decoder.load_adapter(slot, weights)
            else:  # The copy stays off the rank's own thread, so that no step waits for it.
                await asyncio.to_thread(decoder.load_adapter, slot, weights)

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        replies: list[VerifyReply | None]
        replies = await self.ranks.run_async(lambda runner: runner.verify(batch), self.rank_runners)
        reply, *other_replies = replies
        assert reply is not None and not any(other_replies), "rank 0 alone replies"
        return reply

    async def load_draft(self, draft: DraftRef, kept: Collection[str]) -> DraftPool:
        try:
            return await asyncio.to_thread(self.drafts.load, draft.digest, cast(OwnDraft, draft.weights), kept)
        except Exception as error:  # As on Ray, any error in a load is the draft's alone.
            raise ModelError(f"the draft could not be loaded: {first_line(error)}") from error

    async def propose(self, batch: DraftBatch) -> DraftReply:
        return self.drafts.propose(batch)


def cpu_kernels(config: ModelConfig, threads: int = 1, back_end: str | None = None) -> Kernels:
    """Returns the kernels for one CPU worker. The back end defaults to the one that the environment requests."""
    dtype = getattr(torch, config.dtype)
    return select_kernels(torch.device("cpu"), dtype, threads, back_end or requested_back_end()).kernels


def load_on_cpu(config: EngineConfig) -> tuple[SchedulerConfig, InProcessWorkers]:
    """Sizes the KV pools and loads the models on CPU, one thread a worker. Returns `InProcessEngine`'s arguments."""
    scheduler_config = capacity.scheduler_config(config, capacity.size_cpu_pools(config), "cpu")
    ranks = RankThreads(config.target, [cpu_kernels(config.target) for _ in range(config.options.tensor_parallel_size)])
    draft = None
    if config.draft is not None:
        draft = DraftRunner(config.draft, cpu_kernels(config.draft))
    workers = InProcessWorkers(ranks, draft)
    workers.allocate_caches(scheduler_config.pool_sizes)
    workers.open_for_own_drafts(capacity.draft_room(config, scheduler_config.pool_sizes, "cpu"))
    back_end = workers.target.decoder.kernels.name
    return replace(scheduler_config, sibling_rows=sibling_rows(config.target, back_end)), workers


class InProcessEngine:
    """Implements the `Engine` protocol of `api/engine/protocol.py`, which describes the methods.

    The step loop runs on the event loop that calls `submit`. Without `tokenizer_json`, requests get token ids only.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        workers: InProcessWorkers,
        tokenizer_json: str | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        decoder = workers.target.decoder
        kernels = decoder.kernels
        self.info = EngineInfo.of(kernels.device.type, decoder.config.dtype, kernels.name, config)
        self.weight_files: dict[WorkerKind, WeightFiles] = {"target": WeightFiles.read(decoder.config.source)}
        if workers.draft is not None:
            self.weight_files["draft"] = WeightFiles.read(workers.draft.config.source)
        self._base_weights = BaseWeights(decoder.config, self.weight_files["target"])
        executor = TimedExecutor(workers, workers if workers.draft or config.max_drafts else None, clock)
        if workers.ranks.is_blocking:
            asyncio.run(executor.calibrate(config))
        else:
            with ThreadPoolExecutor(1) as thread:  # The calling thread may already run an event loop.
                thread.submit(asyncio.run, executor.calibrate(config)).result()
        self.core = EngineCore(config, executor, tokenizer_json)
        self._workers = workers
        self._sleep_level = 0

    async def submit(self, requests: list[Request]) -> None:
        self.core.submit(requests)

    async def abort(self, request_ids: list[int]) -> None:
        self.core.abort(request_ids)

    async def set_draft(self, request_ids: list[int], draft: DraftRef | None) -> None:
        self.core.set_draft(request_ids, draft)

    async def has_begun(self, request_ids: list[int]) -> bool:
        return self.core.has_begun(request_ids)

    async def next_updates(self) -> list[Update]:
        return await self.core.next_updates()

    async def stats(self) -> EngineStats:
        return self.core.stats()

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        self.core.reset_memory(answers)

    async def pause(self) -> None:
        await self.core.pause()

    async def resume(self) -> None:
        self.core.resume()

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        return await self.core.reset_prefix_cache(preempts)

    async def sleep(self, level: int) -> None:
        self._sleep_level = level
        self.core.forget_device_memory()
        await asyncio.to_thread(self._workers.free_memory, level)

    async def wake_up(self, tag: Tag) -> None:
        def restore() -> None:
            reads_files = tag == "weights" and self._sleep_level == DROPS_WEIGHTS
            versions = [files.verified() for files in self.weight_files.values() if reads_files]
            self._workers.restore_memory(tag)
            for files in versions:
                files.check_untouched()

        await asyncio.to_thread(restore)

    async def watch(self) -> None:
        """Returns at once, because a worker in this process cannot be lost on its own."""

    def table_digests(self, table: str) -> list[bytes]:
        return self._base_weights.table_digests(table)

    def merged_norms(self, adapter: Adapter) -> dict[str, Floats]:
        return self._base_weights.merged_norms(adapter)

    def share(self, weights: Adapter | OwnDraft) -> object:
        return weights

    def close(self) -> None:
        """Lets go of the step loop and its workers. Their memory and threads end with the last reference to them."""
        del self.core, self._workers
