"""Loads adapters into the target's slots, and fails an adapter that keeps crashing the target."""

import asyncio
from collections import Counter

from ..core.config import STEP_TIMEOUT_S
from ..core.errors import AdapterError, EngineError
from .outputs import OutputQueue
from .quarantine import CRASHES_BEFORE_QUARANTINE
from .scheduler import Scheduler
from .slots import AdapterLoad
from .workers import Target


class AdapterLoader:
    def __init__(self, scheduler: Scheduler, outputs: OutputQueue) -> None:
        self._scheduler = scheduler
        self._outputs = outputs
        self._pending: list[AdapterLoad] = []  # The target takes these in order, so a crash is the first one's.
        self._crash_counts: Counter[str] = Counter()  # The key is the adapter's digest.

    def new_loads(self) -> list[AdapterLoad]:
        """Returns the loads that the waiting requests need. The caller must `run` each."""
        loads = self._scheduler.start_loads()
        self._pending += loads
        return loads

    @property
    def is_quarantined(self) -> bool:
        """True while an adapter loads that has crashed the target before, so that no step may run with it."""
        return any(self._crash_counts[load.adapter.digest] >= CRASHES_BEFORE_QUARANTINE for load in self._pending)

    async def run(self, load: AdapterLoad, target: Target) -> str | None:
        """Loads one adapter. If the target was lost meanwhile, returns the reason."""
        refusal = None
        loss = None
        try:
            await asyncio.wait_for(target.load_adapter(load.slot, load.adapter), STEP_TIMEOUT_S)
        except AdapterError as error:
            refusal = str(error)
        except EngineError as error:
            loss = str(error)
        except TimeoutError:
            loss = f"the target did not load an adapter within {STEP_TIMEOUT_S:g} s"
        if load not in self._pending:  # That target is already known to be lost, so its reply is void.
            return None
        if loss is None:
            self._pending.remove(load)
            del self._crash_counts[load.adapter.digest]
            self._outputs.put(self._scheduler.end_load(load, refusal))
        return loss

    def record_crash(self, reason: str) -> None:
        """Counts a lost target against the adapter that it was loading, and gives up all pending loads."""
        if self._pending:
            load = self._pending[0]
            digest = load.adapter.digest
            self._crash_counts[digest] += 1
            if self._crash_counts[digest] > CRASHES_BEFORE_QUARANTINE:
                error = f"the target was lost {self._crash_counts.pop(digest)} times while it loaded this adapter"
                self._outputs.put(self._scheduler.end_load(load, f"{error}: {reason}"))
        self._pending.clear()
