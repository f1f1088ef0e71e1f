"""Puts an engine's worker actors to sleep and wakes them, in turn with the watchdog's restarts."""

import asyncio

from ..core.errors import OutriderError
from ..core.sleep import TAGS, Tag
from ..scheduler.workers import WorkerKind
from .watchdog import Watchdog
from .worker_group import WorkerGroup


class WorkerSleep:
    """The actors stay up and go on answering heartbeats, so sleep is neither a fault nor a restart.

    A worker that is lost meanwhile gets a new process at once, which loads nothing until the engine is fully woken.
    """

    def __init__(self, group: WorkerGroup, watchdog: Watchdog) -> None:
        self._group = group
        self._watchdog = watchdog
        self._kinds = list(dict.fromkeys(worker.kind for worker in group.workers))
        self._level = 0  # This is 0 while the workers are awake.

    async def sleep(self, level: int) -> None:
        if not self._level:
            await self._watchdog.hold_loads()
        self._level = level
        await asyncio.gather(*map(self._put_to_sleep, self._kinds))

    async def _put_to_sleep(self, kind: WorkerKind) -> None:
        """Ends the workers if they cannot sleep, since that frees their memory too."""
        if not self._watchdog.is_lost(kind):
            try:
                await asyncio.to_thread(self._group.sleep, kind, self._level)
            except OutriderError as error:
                self._watchdog.begin_restart(kind, str(error))

    async def wake_up(self, tag: Tag) -> None:
        for kind in self._kinds:
            if self._watchdog.is_lost(kind):
                continue
            try:
                await asyncio.to_thread(self._group.wake_up, kind, tag, self._level)
            except OutriderError:
                await self._put_to_sleep(kind)  # This tells a dead worker from one that lacks memory or its files.
                if not self._watchdog.is_lost(kind):
                    raise
        if tag == TAGS[-1]:
            self._level = 0
            await self._watchdog.release_loads()
