"""Calls the workers, and reports each call's time to the step timer and the cost model."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from ..core.config import SchedulerConfig
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from .speculation.calibration import calibrate
from .speculation.cost_model import CostModel
from .step_timer import StepTimer
from .workers import DraftWorker, Target, WorkerKind

_Reply = TypeVar("_Reply", DraftReply, VerifyReply)


class TimedExecutor:
    """Each worker's calls are timed one after the other, so that no call's time includes a wait in a queue."""

    def __init__(
        self, target: Target, draft: DraftWorker | None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.target = target
        self.draft = draft
        self.costs = CostModel()
        self.timer = StepTimer(clock)
        self.called_at: dict[WorkerKind, float] = {}  # A worker is here while it has a call to answer.
        self.clock = clock
        self._locks = {"target": asyncio.Lock(), "draft": asyncio.Lock()}

    async def calibrate(self, config: SchedulerConfig) -> None:
        """Gives the cost model its first measurements. This must come before any request."""
        await calibrate(self.costs, config, self.target, self.draft, self.clock)

    async def _call(self, worker: WorkerKind, call: Callable[[], Awaitable[_Reply]]) -> tuple[_Reply, float, float]:
        """Returns the reply, the call's seconds, and for how many of them the other worker had a call too."""
        async with self._locks[worker]:
            started = self.timer.open_call()
            overlapped_before_s = self.timer.total_overlapped_s
            self.called_at[worker] = time.monotonic()
            try:
                reply = await call()
            finally:
                del self.called_at[worker]
                seconds = self.timer.close_call() - started
        self.timer.add_call(worker == "draft", seconds, reply.busy_s)
        return reply, seconds, self.timer.total_overlapped_s - overlapped_before_s

    def verify(self, batch: VerifyBatch, is_ahead: bool = False) -> Awaitable[VerifyReply]:
        """A batch that `is_ahead` is sent without waiting for earlier replies. They must be awaited in order."""
        if not is_ahead:
            return self._verify(batch, partial(self.target.verify, batch))
        sent = asyncio.create_task(self.target.verify(batch))
        return self._verify(batch, lambda: sent)

    async def _verify(self, batch: VerifyBatch, call: Callable[[], Awaitable[VerifyReply]]) -> VerifyReply:
        reply, waited_s, overlapped_s = await self._call("target", call)
        seconds = max(waited_s, reply.busy_s)
        if not reply.has_captured:
            # The fit is put off until the loop next waits for a worker, so that it holds up no step.
            cost = self.costs.target
            asyncio.get_running_loop().call_soon(cost.add, cost.size(batch, overlapped_s), seconds)
        self._book_rejected_rows(batch, reply, seconds)
        return reply

    def _book_rejected_rows(self, batch: VerifyBatch, reply: VerifyReply, seconds: float) -> None:
        """Rows cannot be timed apart, so the cost model says how much shorter the call would be without these."""
        pairs = zip(batch.items, reply.verdicts, strict=False)  # A reply to an outdated batch may have no verdicts.
        num_rejected = sum(
            item.num_proposed + len(item.siblings) - len(verdict.token_ids[1:])
            for item, verdict in pairs
            if item.num_proposed
        )
        if num_rejected:
            cost = self.costs.target
            num_rows, context, _ = cost.size(batch)
            share = 1 - cost.seconds(num_rows - num_rejected, context) / cost.seconds(num_rows, context)
            self.timer.add_rejected(num_rejected, share * seconds)

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self.draft is not None
        reply, seconds, _ = await self._call("draft", partial(self.draft.propose, batch))
        if not reply.has_captured:
            asyncio.get_running_loop().call_soon(self.costs.draft.add_call, batch, reply, seconds)
        return reply
