"""Times the workers, and splits a step's time between them, the scheduler and the messages."""

import time

from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef
from ..core.stats import StepTimes
from .sequence import Plan
from .workers import Draft, Target


class Meter:
    """Stands in for both workers."""

    def __init__(self, target: Target, draft: Draft | None) -> None:
        self._target, self._draft = target, draft
        self.lap()

    def lap(self) -> None:
        self._started, self._waited_s, self._draft_s, self._target_s = time.perf_counter(), 0.0, 0.0, 0.0

    def times(self, plan: Plan) -> StepTimes:
        """Since the last lap, as the step of a plan that has been committed."""
        own_s = time.perf_counter() - self._started - self._waited_s
        messages_s = self._waited_s - self._draft_s - self._target_s
        num_tokens = sum(len(entry.sequence.token_ids) - entry.end for entry in plan.entries)
        return StepTimes(1, len(plan.entries), num_tokens, self._draft_s, self._target_s, own_s, messages_s)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        await self._target.load_adapter(slot, adapter)

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        sent = time.perf_counter()
        reply = await self._target.verify(batch)
        self._waited_s += time.perf_counter() - sent
        self._target_s += reply.busy_s
        return reply

    async def propose(self, batch: DraftBatch) -> DraftReply:
        assert self._draft is not None
        sent = time.perf_counter()
        reply = await self._draft.propose(batch)
        self._waited_s += time.perf_counter() - sent
        self._draft_s += reply.busy_s
        return reply
