"""Times the workers: for the policy's costs, and to split a step's time between them, the scheduler and messages."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from ..core.config import SchedulerConfig
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef
from ..core.stats import StepTimes
from .sequence import Plan
from .speculation.calibration import calibrate
from .speculation.costs import Costs, Size
from .workers import Draft, Target

_Reply = TypeVar("_Reply", DraftReply, VerifyReply)


def _later(fit: Callable[[Size, float], None], size: Size, seconds: float) -> None:
    """So that it runs while a worker computes, and holds up no step."""
    asyncio.get_running_loop().call_soon(fit, size, seconds)


class Meter:
    """Stands in for both workers. Each gets one step at a time, so that no call's time includes a queue."""

    def __init__(self, target: Target, draft: Draft | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._target, self._draft, self._clock = target, draft, clock
        self._target_turn, self._draft_turn = asyncio.Lock(), asyncio.Lock()
        self.costs = Costs()
        self._num_calls, self._ticked = 0, clock()
        self._overlapped_s = 0.0  # with both calls open, since the start
        self._idle_s = self._draft_s = self._target_s = self._messages_s = self._overlapped_before_s = 0.0

    async def calibrate(self, config: SchedulerConfig) -> None:
        """Before any request."""
        await calibrate(self.costs, config, self._target, self._draft, self._clock)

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

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        await self._target.load_adapter(slot, adapter)

    async def _timed(self, turn: asyncio.Lock, call: Callable[[], Awaitable[_Reply]]) -> tuple[_Reply, float, float]:
        """Also returns the call's seconds, and for how many of them the other worker had a call too."""
        async with turn:
            sent, overlapped_s = self._tick(1), self._overlapped_s
            try:
                reply = await call()
            finally:
                seconds = self._tick(-1) - sent
        self._messages_s += seconds - reply.busy_s
        return reply, seconds, self._overlapped_s - overlapped_s

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        reply, seconds, overlapped_s = await self._timed(self._target_turn, partial(self._target.verify, batch))
        self._target_s += reply.busy_s
        if not reply.has_captured:
            _later(self.costs.target.add, self.costs.target.size(batch, overlapped_s), seconds)
        return reply

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self._draft is not None
        reply, seconds, _ = await self._timed(self._draft_turn, partial(self._draft.propose, batch))
        self._draft_s += reply.busy_s
        if not reply.has_captured:
            _later(self.costs.draft.add, self.costs.draft.size(batch, reply), seconds)
        return reply
