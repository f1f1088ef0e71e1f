"""Notices dead and frozen actors, and restarts the workers among them."""

import asyncio
import logging
import time
from typing import Any

from ray.exceptions import RayError

from ..actors.remote import root_cause
from ..core.errors import EngineError, OutriderError, first_line
from ..core.options import EngineOptions
from ..scheduler.workers import WorkerKind
from .engine_actors import EngineActors
from .heartbeats import HEARTBEAT_S, result_within
from .restart_budget import RestartBudget
from .worker_group import WorkerGroup, WorkerHandle

logger = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 3600.0  # A worker that is stuck on its storage still answers heartbeats.
_RETRY_S = 1.0


class Watchdog:
    """Sends a heartbeat to each worker, and asks the scheduler which workers have failed in a step.

    A worker answers heartbeats on a thread of its own, so a slow load or a long step is not taken for a hang. One lost
    rank restarts all ranks, because a process group cannot take in a new member. A lost scheduler stops the engine.
    Creating and killing actors waits for Ray's head, so it is done in threads: this event loop carries the tokens.
    """

    def __init__(
        self, options: EngineOptions, scheduler: Any, group: WorkerGroup, actors: EngineActors, budget: RestartBudget
    ) -> None:
        self._options = options
        self._scheduler = scheduler
        self._group = group
        self._actors = actors
        self._budget = budget
        self._restarts: dict[WorkerKind, asyncio.Task[None]] = {}
        self._loading = {worker.kind: asyncio.Lock() for worker in group.workers}  # A sleeping engine holds these.
        self._has_stopped = asyncio.Event()

    async def run(self) -> None:
        """Watches until it is cancelled. Raises EngineError once the engine cannot go on."""
        heartbeats = [asyncio.create_task(self._heartbeat(worker)) for worker in self._group.workers]
        try:
            while True:
                call = self._scheduler.losses.remote(HEARTBEAT_S, [*self._restarts])
                for kind, reason in (await self._result("the scheduler", call)).items():
                    self.begin_restart(kind, reason)
                for task in [*heartbeats, *self._restarts.values()]:
                    if task.done():
                        task.result()
        finally:
            self._has_stopped.set()
            for task in [*heartbeats, *self._restarts.values()]:
                task.cancel()

    async def _result(self, label: str, call: Any) -> Any:
        return await result_within(label, call, self._options.worker_timeout_s)

    async def _heartbeat(self, worker: WorkerHandle) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if not worker.is_placed:
                continue
            actor = worker.actor
            try:
                await self._result(worker.label, actor.heartbeat.remote())
            except EngineError as error:
                await asyncio.to_thread(self._actors.kill, actor)  # This also ends a restart that waits for it.
                if worker.actor is actor and worker.is_placed:
                    worker.is_placed = False
                    self.begin_restart(worker.kind, str(error))

    def is_lost(self, kind: WorkerKind) -> bool:
        """True while the workers of this kind are being replaced, and for a draft that has been given up."""
        return kind in self._restarts

    async def hold_loads(self) -> None:
        """Waits for the replacements that are loading, and keeps later ones from taking any memory."""
        for lock in self._loading.values():
            await lock.acquire()

    async def release_loads(self) -> None:
        """Lets the replacements load, and waits for them. Raises EngineError if the engine cannot go on."""
        for lock in self._loading.values():
            lock.release()
        for task in list(self._restarts.values()):
            await asyncio.wait([task])
            if task.cancelled() or task.exception():
                await self._has_stopped.wait()  # `run` reports the cause first.
                raise EngineError("the engine has stopped")

    def begin_restart(self, kind: WorkerKind, reason: str) -> None:
        if kind not in self._restarts:
            self._budget.on_loss(kind)
            self._restarts[kind] = asyncio.create_task(self._restart(kind, reason))

    async def _restart(self, kind: WorkerKind, reason: str) -> None:
        """Replaces the workers of one kind, again and again until that succeeds or the budget is used up."""
        started = time.monotonic()
        limit = self._options.max_restarts
        while True:
            for worker in self._group.of_kind(kind):
                worker.is_placed = False
            is_own_drafts_fault = await self._result("the scheduler", self._scheduler.lose.remote(kind, reason))
            for worker in self._group.of_kind(kind):
                await asyncio.to_thread(self._actors.kill, worker.actor)
            if (number := self._budget.take(kind, is_own_drafts_fault)) is None:
                if kind == "target":
                    raise EngineError(f"{reason}, and max_restarts={limit} is used up")
                logger.error("%s, and max_restarts=%d is used up. The engine goes on without its draft", reason, limit)
                return  # The finished task stays in `_restarts`, so that no other restart begins.
            logger.warning("Restarting the %s (%d of %d): %s", kind, number, limit, reason)
            try:
                await self._replace_workers(kind)
            except (OutriderError, RayError) as error:
                reason = first_line(root_cause(error))
                await asyncio.sleep(_RETRY_S)
            else:
                logger.warning("The %s is back after %.1f s", kind, time.monotonic() - started)
                del self._restarts[kind]
                self._budget.on_recovery(kind)
                return

    async def _replace_workers(self, kind: WorkerKind) -> None:
        """Creates new actors, loads the model into them, and hands them to the scheduler."""
        actors = await asyncio.to_thread(self._actors.spawn_workers, kind)
        for worker, actor in zip(self._group.of_kind(kind), actors, strict=True):
            worker.actor = actor
        timeout_s = self._options.placement_timeout_s + _LOAD_TIMEOUT_S
        async with self._loading[kind]:
            try:
                await asyncio.wait_for(asyncio.to_thread(self._group.restart, kind), timeout_s)
            except TimeoutError:
                raise EngineError(f"the new {kind} did not load within {timeout_s:g} s") from None
            for warning in await self._scheduler.replace.remote(kind, actors):
                logger.warning(warning)
