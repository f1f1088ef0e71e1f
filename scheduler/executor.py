"""Times the workers: for the policy's costs, and to split a step's time between them, the scheduler and messages."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from ..core.config import SchedulerConfig
from ..core.errors import EngineError
from ..core.messages import DraftBatch, DraftReply, StepTag, VerifyBatch, VerifyReply
from ..core.stats import StepTimes
from .sequence import Plan
from .speculation.calibration import calibrate
from .speculation.costs import Costs, Size
from .workers import Draft, Target, WorkerKind

_Reply = TypeVar("_Reply", DraftReply, VerifyReply)
_STALE = StepTag(-1, -1)


def _later(fit: Callable[[Size, float], None], size: Size, seconds: float) -> None:
    """So that it runs while a worker computes, and holds up no step."""
    asyncio.get_running_loop().call_soon(fit, size, seconds)


class TimedExecutor:
    """Stands in for both workers. Each gets one step at a time, so that no call's time includes a queue."""

    def __init__(self, target: Target, draft: Draft | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self.target, self.draft, self._clock = target, draft, clock
        self.called_at: dict[WorkerKind, float] = {}  # of each step that a worker has yet to answer
        self.draft_error: str | None = None
        self._turns = {"target": asyncio.Lock(), "draft": asyncio.Lock()}
        self.costs = Costs()
        self._num_calls, self._ticked = 0, clock()
        self._overlapped_s = 0.0  # with both calls open, since the start
        self._idle_s = self._draft_s = self._target_s = self._messages_s = self._overlapped_before_s = 0.0

    async def calibrate(self, config: SchedulerConfig) -> None:
        """Before any request."""
        await calibrate(self.costs, config, self.target, self.draft, self._clock)

    def _tick(self, calls_opened: int = 0) -> float:
        now = self._clock()
        if self._num_calls == 0:
            self._idle_s += now - self._ticked
        elif self._num_calls == 2:
            self._overlapped_s += now - self._ticked
        self._num_calls, self._ticked = self._num_calls + calls_opened, now
        return now

    def lap(self) -> None:
        self._tick()
        self._idle_s = self._draft_s = self._target_s = self._messages_s = 0.0
        self._overlapped_before_s = self._overlapped_s

    def times(self, plan: Plan) -> StepTimes:
        """Since the last lap, as the step of a plan that has been committed."""
        self._tick()
        num_tokens = sum(len(entry.sequence.token_ids) - entry.end for entry in plan.entries)
        parts = (self._draft_s, self._target_s, self._idle_s, self._messages_s)
        return StepTimes(1, len(plan.entries), num_tokens, *parts, self._overlapped_s - self._overlapped_before_s)

    async def _timed(self, part: WorkerKind, call: Callable[[], Awaitable[_Reply]]) -> tuple[_Reply, float, float]:
        """Also returns the call's seconds, and for how many of them the other worker had a call too."""
        async with self._turns[part]:
            sent, overlapped_s = self._tick(1), self._overlapped_s
            self.called_at[part] = time.monotonic()
            try:
                reply = await call()
            finally:
                del self.called_at[part]
                seconds = self._tick(-1) - sent
        self._messages_s += seconds - reply.busy_s
        return reply, seconds, self._overlapped_s - overlapped_s

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        reply, seconds, overlapped_s = await self._timed("target", partial(self.target.verify, batch))
        self._target_s += reply.busy_s
        if not reply.has_captured:
            _later(self.costs.target.add, self.costs.target.size(batch, overlapped_s), seconds)
        return reply

    async def propose(self, batch: DraftBatch) -> DraftReply:
        """A lost draft's reply is stale, so that the step goes on without it."""
        assert self.draft is not None
        try:
            reply, seconds, _ = await self._timed("draft", partial(self.draft.propose, batch))
        except EngineError as error:
            self.draft_error = str(error)
            return DraftReply(_STALE, ())
        self._draft_s += reply.busy_s
        if not reply.has_captured:
            _later(self.costs.draft.add, self.costs.draft.size(batch, reply), seconds)
        return reply
