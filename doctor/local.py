"""The real step loop and runners in this process, on one device."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from ..core.config import AnyDraftConfig, RunnerConfig, SchedulerConfig, StepLimits
from ..core.errors import EngineError
from ..core.messages import DraftBatch, DraftReply, TokenLogprobs, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef, Request
from ..core.stats import SpeculationStats
from ..model import profiling
from ..model.adapters.weights import Adapter
from ..model.decoder import Decoder
from ..model.draft_runner import DraftRunner
from ..model.kernels.reference import Kernels
from ..model.parallel import Group
from ..model.target_runner import TargetRunner
from ..scheduler.engine_core import EngineCore
from ..scheduler.executor import TimedExecutor


@dataclass(slots=True)
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    speculation: SpeculationStats = field(default_factory=SpeculationStats)


class LocalWorkers:
    """An `AdapterRef` holds the adapter itself."""

    def __init__(
        self, kernels: Kernels, target: RunnerConfig, draft: AnyDraftConfig | None = None, taps: tuple[int, ...] = ()
    ) -> None:
        self.target = TargetRunner(Decoder(target, kernels, Group(kernels)), taps)
        self.draft = DraftRunner(draft, kernels, target.spec.vocab_size) if draft else None
        self._runners: list[TargetRunner | DraftRunner] = [self.target, *([self.draft] if self.draft else [])]
        self._num_blocks = 0

    @property
    def num_captures(self) -> int:
        return sum(runner.graphs.num_captures for runner in self._runners)

    def clear_graphs(self) -> None:
        for runner in self._runners:
            runner.graphs.clear()

    def allocate_caches(self, num_blocks: int, limits: StepLimits | None = None) -> None:
        """With limits, it also captures the graphs that a worker does at start."""
        self._num_blocks = num_blocks
        for runner in self._runners:
            runner.allocate_cache(num_blocks)
        if limits is not None:
            profiling.capture_target_graphs(self.target, limits)
            if self.draft is not None:
                profiling.capture_draft_graphs(self.draft, num_blocks, limits)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        self.target.decoder.load_adapter(slot, cast(Adapter, adapter.weights))

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        reply = self.target.verify(batch)
        assert reply is not None
        return reply

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self.draft is not None
        return self.draft.propose(batch)

    def generate(self, config: SchedulerConfig, requests: Sequence[Request]) -> list[Answer]:
        """Each call has a new scheduler, so it finds nothing in the prefix cache or the adapter slots."""
        if config.num_blocks != self._num_blocks:
            self.allocate_caches(config.num_blocks)
        return asyncio.run(self._generate(config, requests))

    async def _generate(self, config: SchedulerConfig, requests: Sequence[Request]) -> list[Answer]:
        workers = TimedExecutor(self, self)
        await workers.calibrate(config)
        engine, answers, num_open = EngineCore(config, workers, None), defaultdict[int, Answer](Answer), len(requests)
        engine.submit(requests)
        while num_open:
            for update in await engine.next_updates():
                if update.finish and update.finish.error:
                    raise EngineError(update.finish.error)
                answer = answers[update.request_id]
                answer.token_ids += update.token_ids
                answer.logprobs += update.logprobs
                answer.prompt_logprobs += update.prompt_logprobs
                answer.speculation = update.speculation or answer.speculation
                num_open -= update.finish is not None
        return [answers[request.request_id] for request in requests]
