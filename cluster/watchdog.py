"""Notices dead and frozen actors, and has the workers among them replaced."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from ray.exceptions import RayError

from ..actors.remote import root_cause
from ..core.config import STEP_TIMEOUT_S
from ..core.errors import EngineError, OutriderError, first_line
from ..core.options import EngineOptions
from ..core.requests import Update
from ..scheduler.workers import WorkerKind
from .worker_group import WorkerGroup, WorkerHandle

logger = logging.getLogger(__name__)

PATROL_S = 1.0
_CALM_S = 2 * STEP_TIMEOUT_S  # after this long without a fault, earlier restarts no longer count
_LOAD_TIMEOUT_S = 3600.0  # a worker that is stuck on its storage still answers pings
_RETRY_S = 1.0


class Watchdog:
    """A worker answers a ping on a thread of its own, so a slow load or a long step is not taken for a hang."""

    def __init__(
        self,
        options: EngineOptions,
        scheduler: Any,
        worker_group: WorkerGroup,
        respawn: Callable[[WorkerKind], None],
        kill: Callable[[Any], None],
        draft_method: str | None = None,
    ) -> None:
        self._options, self._scheduler, self._crew, self._respawn, self._kill = (
            options,
            scheduler,
            worker_group,
            respawn,
            kill,
        )
        self._draft_method = draft_method
        self._repairs: dict[WorkerKind, asyncio.Task[None]] = {}
        self._restarts: dict[WorkerKind, int] = {}
        self._repaired_at = time.monotonic()
        self._has_served = False  # a token, since a request last failed

    def note(self, update: Update) -> None:
        """A request that a worker saw to its end shows that the restarts until now were not in vain."""
        finish, speculation = update.finish, update.speculation
        self._has_served |= bool(update.token_ids)
        # A refusal that names a field came before any worker was asked.
        if finish is None or finish.reason == "abort" or finish.param is not None:
            return
        if finish.reason == "error":  # a target that fails in every step would blame one request after another
            had_served, self._has_served = self._has_served, False
            if not had_served:
                return
        self._restarts.pop("target", None)
        if "draft" not in self._repairs and speculation and self._draft_method in speculation.by_source:
            self._restarts.pop("draft", None)

    async def _answer(self, role: str, call: Any) -> Any:
        """The time is counted in short waits, so that a pause of this process is not blamed on the actor."""
        answer, timeout_s = asyncio.ensure_future(call), self._options.worker_timeout_s
        try:
            for _ in range(int(timeout_s / PATROL_S) + 1):
                if (await asyncio.wait([answer], timeout=PATROL_S))[0]:
                    return answer.result()
        except RayError as error:
            raise EngineError(f"{role} failed: {first_line(root_cause(error))}") from error
        finally:
            answer.cancel()
        raise EngineError(f"{role} has not answered for worker_timeout_s={timeout_s:g}")

    async def run(self) -> None:
        """Raises EngineError once the engine cannot go on."""
        patrols = [asyncio.create_task(self._patrol(member)) for member in self._crew.members]
        try:
            while True:
                losses = await self._answer("the scheduler", self._scheduler.losses.remote(PATROL_S, [*self._repairs]))
                for part, reason in losses.items():
                    self._start_repair(part, reason)
                for task in [*patrols, *self._repairs.values()]:
                    if task.done():
                        task.result()
        finally:
            for task in [*patrols, *self._repairs.values()]:
                task.cancel()

    async def _patrol(self, member: WorkerHandle) -> None:
        while True:
            await asyncio.sleep(PATROL_S)
            if member.is_placed:
                actor = member.actor
                try:
                    await self._answer(member.role, actor.ping.remote())
                except EngineError as error:
                    self._kill(actor)  # which also ends a repair that is waiting for it
                    if member.actor is actor and member.is_placed:
                        member.is_placed = False
                        self._start_repair(member.part, str(error))

    def _start_repair(self, part: WorkerKind, reason: str) -> None:
        if part not in self._repairs:
            self._repairs[part] = asyncio.create_task(self._repair(part, reason))

    def _stop(self, members: Sequence[WorkerHandle]) -> None:
        for member in members:
            member.is_placed = False
            self._kill(member.actor)

    async def _load(self, part: WorkerKind) -> None:
        timeout_s = self._options.placement_timeout_s + _LOAD_TIMEOUT_S
        try:
            await asyncio.wait_for(asyncio.to_thread(self._crew.restart, part), timeout_s)
        except TimeoutError:
            raise EngineError(f"the new {part} did not load within {timeout_s:g} s") from None

    async def _repair(self, part: WorkerKind, reason: str) -> None:
        started, members, limit = time.monotonic(), self._crew.of(part), self._options.max_restarts
        if started - self._repaired_at > _CALM_S:
            self._restarts.clear()
        while True:
            self._stop(members)
            await self._answer("the scheduler", self._scheduler.lose.remote(part, reason))
            if (count := self._restarts.get(part, 0)) >= limit:
                if part == "target":
                    raise EngineError(f"{reason}, and max_restarts={limit} is used up")
                logger.error("%s, and max_restarts=%d is used up. The engine goes on without its draft", reason, limit)
                return  # it stays among the repairs, so that no other starts
            logger.warning("Restarting the %s (%d of %d): %s", part, count + 1, limit, reason)
            self._restarts[part] = count + 1
            try:
                self._respawn(part)
                await self._load(part)
                for warning in await self._scheduler.replace.remote(part, [member.actor for member in members]):
                    logger.warning(warning)
            except (OutriderError, RayError) as error:
                reason = first_line(root_cause(error))
                await asyncio.sleep(_RETRY_S)
            else:
                logger.warning("The %s is back after %.1f s", part, time.monotonic() - started)
                del self._repairs[part]
                self._repaired_at = time.monotonic()
                return
