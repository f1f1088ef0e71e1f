"""Loads fine-tunes' own drafts into the draft actor, while the steps go on."""

import asyncio

from ..core.config import STEP_TIMEOUT_S
from ..core.draft_pool import DraftPool
from ..core.errors import EngineError, ModelError
from .draft_assigner import DraftAssigner
from .draft_slots import DraftLoad
from .executor import TimedExecutor
from .recovery import Recovery


class DraftLoader:
    """It sends one load at a time, so that a load's time, and a crash during it, belong to one draft."""

    def __init__(self, assigner: DraftAssigner, executor: TimedExecutor, recovery: Recovery) -> None:
        self._assigner = assigner
        self._executor = executor
        self._recovery = recovery
        self._lock = asyncio.Lock()
        self.loading: str | None = None  # This is the digest of the draft that the actor is loading.

    async def run(self, load: DraftLoad) -> DraftPool | None:
        """Loads one draft. Returns the pool that it uses, or None if the load has failed or is void."""
        async with self._lock:
            if not self._assigner.slots.is_pending(load):
                return None
            self.loading = load.draft.digest
            try:
                return await self._send(load)
            finally:
                self.loading = None

    async def _send(self, load: DraftLoad) -> DraftPool | None:
        slots = self._assigner.slots
        assert self._executor.draft is not None
        started = self._executor.clock()
        pool = None
        refusal = None
        loss = None
        try:
            pool = await asyncio.wait_for(self._executor.draft.load_draft(load.draft, slots.digests), STEP_TIMEOUT_S)
        except ModelError as error:
            refusal = str(error)
        except EngineError as error:
            loss = str(error)
        except TimeoutError:
            loss = f"the draft actor did not load a draft within {STEP_TIMEOUT_S:g} s"
        if not slots.is_pending(load):  # That actor has been replaced, so its reply is void.
            return None
        if loss is not None:
            self._recovery.fail_draft(loss)
            return None
        slots.end_load(load, refusal)
        if pool is not None and self._assigner.chooser is not None:
            self._assigner.chooser.record_load(self._executor.clock() - started)
        return pool
