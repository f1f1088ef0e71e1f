"""Starts the actors, owns them, and frees everything when it is closed."""

import asyncio
import logging
import time
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from ..actors.channel import Channel, accept
from ..actors.draft import DraftActor
from ..actors.remote import root_cause
from ..actors.scheduler import SchedulerActor
from ..actors.target import TargetActor
from ..core.config import STEP_TIMEOUT_S, EngineConfig, EngineInfo
from ..core.errors import EngineError, OutriderError, first_line
from ..core.requests import Answered, Request, Update
from ..core.stats import EngineStats
from ..model.adapters.weights import Adapter, Floats
from ..model.kernels.select import requested_back_end
from .connection import connected
from .crew import Crew
from .placement import Seat, choose_device, lay_out, node_resources, reserved

logger = logging.getLogger(__name__)

_UPDATE_INTERVAL_S = 0.005  # the tokens of steps that are faster than this travel together


class Supervisor:
    def __init__(self, config: EngineConfig) -> None:
        options, fastest_kernels = config.options, requested_back_end()
        with ExitStack() as stack:
            is_private = stack.enter_context(connected())
            nodes = list(node_resources().values())
            device = choose_device(options, nodes)
            layout = lay_out(options, config.draft is not None, device, nodes, ray.available_resources().get("GPU", 0))
            group = stack.enter_context(reserved(layout, options.placement_timeout_s, can_grow=not is_private))

            tokens = config.tokenizer_json, config.end_token_id
            self._scheduler = self._spawn(stack, group, layout.scheduler, SchedulerActor, *tokens)
            ranks = [self._spawn(stack, group, seat, TargetActor, device) for seat in layout.ranks]
            draft = layout.draft and self._spawn(stack, group, layout.draft, DraftActor, device)
            self.crew = Crew(config, device, ranks, draft)
            planned, kernels = self.crew.start(fastest_kernels, is_private, layout.is_draft_apart)

            timeout_s = None if device == "cpu" else STEP_TIMEOUT_S  # NCCL's own does not cover a graph's collectives
            try:
                warnings = ray.get(self._scheduler.start.remote(planned, ranks, draft, timeout_s))
                self._updates, self._updated_at = self._open_updates(stack), 0.0
            except RayError as error:
                raise EngineError(f"the scheduler failed to start: {first_line(root_cause(error))}") from error
            for warning in warnings:
                logger.warning(warning)
            self.info = EngineInfo(device, config.target.dtype, kernels, planned.max_model_len)
            self._teardown = stack.pop_all()

    @staticmethod
    def _spawn(stack: ExitStack, group: PlacementGroup, seat: Seat, actor_class: type, *arguments: object) -> Any:
        # Ray takes these only as a class is declared, and its annotations leave them out.
        declared: Any = {"concurrency_groups": TargetActor.concurrency_groups} if actor_class is TargetActor else {}
        remote: Any = ray.remote(**declared) if declared else ray.remote
        actor = remote(actor_class).options(**seat.actor_options(group)).remote(*arguments)
        stack.callback(lambda: ray.is_initialized() and ray.kill(actor))
        return actor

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

    async def next_updates(self) -> list[Update]:
        await asyncio.sleep(max(0, self._updated_at + _UPDATE_INTERVAL_S - time.monotonic()))
        call = self._updates.call() if self._updates else self._answer(self._scheduler.next_updates.remote())
        updates: list[Update] = await call
        self._updated_at = time.monotonic()
        return updates

    async def stats(self) -> EngineStats:
        stats: EngineStats = await self._answer(self._scheduler.stats.remote())
        return stats

    async def reset_memory(self, answers: list[Answered]) -> None:
        await self._answer(self._scheduler.reset_memory.remote(answers))

    def _ask_rank_0(self, method: str, argument: object) -> Any:
        try:
            return ray.get(getattr(self.crew.ranks[0].actor, method).remote(argument))
        except RayError as error:
            raise EngineError(f"target rank 0 cannot read the base weights: {first_line(root_cause(error))}") from error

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
