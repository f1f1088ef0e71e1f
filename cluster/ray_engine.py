"""Starts the actors, owns them, and frees everything when it is closed."""

import asyncio
import logging
import threading
import time
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayError

from ..actors.channel import Channel, accept
from ..actors.draft import DraftActor
from ..actors.remote import root_cause
from ..actors.scheduler import SchedulerActor
from ..actors.target import TargetActor
from ..actors.worker import Worker
from ..core.config import EngineConfig, EngineInfo
from ..core.errors import ConfigError, EngineError, OutriderError, first_line
from ..core.requests import PastAnswer, Request, Update
from ..core.stats import EngineStats
from ..model.adapters.weights import Adapter, Floats
from ..model.driver import explain_missing_gpu
from ..model.kernels.select import requested_back_end
from ..scheduler.workers import WorkerKind
from .connection import connected
from .placement import BundleSlot, beside_caller, choose_device, lay_out, node_resources, reserved
from .watchdog import PATROL_S, Watchdog
from .worker_group import WorkerGroup

logger = logging.getLogger(__name__)

_UPDATE_INTERVAL_S = 0.005  # the tokens of steps that are faster than this travel together


class RayEngine:
    def __init__(self, config: EngineConfig) -> None:
        options, fastest_kernels = config.options, requested_back_end()
        with ExitStack() as stack:
            is_private = stack.enter_context(connected())
            nodes = list(node_resources().values())
            device = choose_device(options, nodes)
            # On this machine alone, the cause can be named. A cluster may have other nodes, or grow.
            if is_private and device == "cuda" and not any(node.get("GPU") for node in nodes):
                raise ConfigError(f"cannot place the engine, since Ray found no GPU. {explain_missing_gpu()}")
            layout = lay_out(options, config.draft is not None, device, nodes, ray.available_resources().get("GPU", 0))
            self._group = stack.enter_context(reserved(layout, options.placement_timeout_s, can_grow=not is_private))
            self._options, self._layout, self._device = options, layout, device
            self._actors: list[Any] = []
            self._has_ended = threading.Event()
            stack.callback(self._kill_all)

            self._scheduler = self._spawn(None, SchedulerActor, config.tokenizer_json, config.end_token_id)
            ranks, drafts = self._spawn_workers("target"), self._spawn_workers("draft")
            self.worker_group = WorkerGroup(config, device, ranks, draft := next(iter(drafts), None))
            planned, kernels = self.worker_group.start(fastest_kernels, is_private, layout.is_draft_apart)
            try:
                warnings = ray.get(self._scheduler.start.remote(planned, ranks, draft))
                self._updates, self._updated_at = self._open_updates(stack), 0.0
            except RayError as error:
                raise EngineError(f"the scheduler failed to start: {first_line(root_cause(error))}") from error
            for warning in warnings:
                logger.warning(warning)
            draft_method = config.draft.spec.method if config.draft else None
            self._watchdog = Watchdog(
                options, self._scheduler, self.worker_group, self._respawn, self._kill, draft_method
            )
            self.info = EngineInfo(device, config.target.dtype, kernels, planned.max_model_len)
            self._teardown = stack.pop_all()

    def _spawn(self, seat: BundleSlot | None, actor_class: type, *arguments: object) -> Any:
        # Ray takes these only as a class is declared, and its annotations leave them out.
        declared: Any = (
            {"concurrency_groups": actor_class.concurrency_groups} if issubclass(actor_class, Worker) else {}
        )
        remote: Any = ray.remote(**declared) if declared else ray.remote
        place = seat.actor_options(self._group) if seat else beside_caller()
        self._actors.append(remote(actor_class).options(**place).remote(*arguments))
        return self._actors[-1]

    def _spawn_workers(self, part: WorkerKind) -> list[Any]:
        if part == "target":
            return [self._spawn(seat, TargetActor, self._device) for seat in self._layout.ranks]
        return [self._spawn(self._layout.draft, DraftActor, self._device)] if self._layout.draft else []

    def _respawn(self, part: WorkerKind) -> None:
        for member, actor in zip(self.worker_group.of(part), self._spawn_workers(part), strict=True):
            member.actor = actor

    def _kill(self, actor: Any) -> None:
        self._actors = [other for other in self._actors if other is not actor]
        if ray.is_initialized():
            ray.kill(actor)

    def _kill_all(self) -> None:
        self._has_ended.set()
        while self._actors:
            self._kill(self._actors[-1])

    async def watch(self) -> None:
        """Replaces lost workers until that is hopeless or it is cancelled. No actor outlives it."""
        try:
            await self._watchdog.run()
        except EngineError as error:
            raise EngineError(f"the engine has stopped: {error}") from error
        finally:
            self._kill_all()

    def _open_updates(self, stack: ExitStack) -> Channel | None:
        invitation = ray.get(self._scheduler.open_channel.remote())
        try:
            channel = accept(invitation, "the engine has stopped: the scheduler")
        except OSError as error:
            logger.warning("Tokens take slower Ray calls: no way to the scheduler at %s: %s", invitation.host, error)
            return None
        stack.callback(channel.close)
        return channel

    @staticmethod
    async def _answer(call: Any) -> Any:
        try:
            return await call
        except RayError as error:
            cause = root_cause(error)
            if isinstance(cause, OutriderError):
                raise cause from error
            raise EngineError(f"the engine has stopped: {first_line(cause)}") from error

    async def submit(self, requests: list[Request]) -> None:
        await self._answer(self._scheduler.submit.remote(requests))

    async def abort(self, request_ids: list[int]) -> None:
        await self._answer(self._scheduler.abort.remote(request_ids))

    async def has_begun(self, request_ids: list[int]) -> bool:
        return bool(await self._answer(self._scheduler.has_begun.remote(request_ids)))

    async def next_updates(self) -> list[Update]:
        await asyncio.sleep(max(0, self._updated_at + _UPDATE_INTERVAL_S - time.monotonic()))
        call = self._updates.call() if self._updates else self._answer(self._scheduler.next_updates.remote())
        updates: list[Update] = await call
        self._updated_at = time.monotonic()
        for update in updates:
            self._watchdog.note(update)
        return updates

    async def stats(self) -> EngineStats:
        stats: EngineStats = await self._answer(self._scheduler.stats.remote())
        return stats

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        await self._answer(self._scheduler.reset_memory.remote(answers))

    def _ask_rank_0(self, method: str, argument: object) -> Any:
        """If the rank is lost meanwhile, the one in its place is asked."""
        for _ in range(self._options.max_restarts + 1):
            actor = self.worker_group.ranks[0].actor
            try:
                return ray.get(getattr(actor, method).remote(self.worker_group.ranks[0].model, argument))
            except ActorUnavailableError:  # it may be back in a moment, and then is never replaced
                self._has_ended.wait(PATROL_S)
            except RayActorError:
                while self.worker_group.ranks[0].actor is actor:
                    if self._has_ended.wait(PATROL_S):
                        raise EngineError("the engine has stopped") from None
            except RayError as error:
                raise EngineError(f"rank 0 cannot read the base weights: {first_line(root_cause(error))}") from error
        raise EngineError("rank 0 was lost each time that it read the base weights for this adapter")

    def table_prints(self, table: str) -> list[bytes]:
        """This and the next are the `Base` of an adapter that is being read. They block."""
        return list(self._ask_rank_0("table_prints", table))

    def merged_norms(self, adapter: Adapter) -> dict[str, Floats]:
        return dict(self._ask_rank_0("merged_norms", adapter))

    def share(self, adapter: Adapter) -> object:
        """Puts an adapter where every rank can reach it, for as long as the returned reference lives."""
        return ray.put(adapter)

    def close(self) -> None:
        self._teardown.close()
