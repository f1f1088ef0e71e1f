"""Times the workers: for the policy's costs, and to split a step's time between them, the scheduler and messages."""

import time
from collections.abc import Callable

from ..core.config import SchedulerConfig
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef
from ..core.stats import StepTimes
from .sequence import Plan
from .speculation.calibration import calibrate
from .speculation.costs import Costs
from .workers import Draft, Target


class Meter:
    """Stands in for both workers."""

    def __init__(self, target: Target, draft: Draft | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._target, self._draft, self._clock = target, draft, clock
        self.costs = Costs()
        self.lap()

    async def calibrate(self, config: SchedulerConfig) -> None:
        """Before any request."""
        await calibrate(self.costs, config, self._target, self._draft, self._clock)

    def lap(self) -> None:
        self._started, self._waited_s, self._draft_s, self._target_s = self._clock(), 0.0, 0.0, 0.0

    def times(self, plan: Plan) -> StepTimes:
        """Since the last lap, as the step of a plan that has been committed."""
        own_s = self._clock() - self._started - self._waited_s
        messages_s = self._waited_s - self._draft_s - self._target_s
        num_tokens = sum(len(entry.sequence.token_ids) - entry.end for entry in plan.entries)
        return StepTimes(1, len(plan.entries), num_tokens, self._draft_s, self._target_s, own_s, messages_s)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        await self._target.load_adapter(slot, adapter)

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        sent = self._clock()
        reply = await self._target.verify(batch)
        seconds = self._clock() - sent
        self._waited_s += seconds
        self._target_s += reply.busy_s
        self.costs.target.add(self.costs.target.size(batch), seconds)
        return reply

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self._draft is not None
        sent = self._clock()
        reply = await self._draft.propose(batch)
        seconds = self._clock() - sent
        self._waited_s += seconds
        self._draft_s += reply.busy_s
        self.costs.draft.add(self.costs.draft.size(batch, reply), seconds)
        return reply
