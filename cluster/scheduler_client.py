"""The token path between the caller and the scheduler actor: requests go in, and updates come out."""

import asyncio
import logging
import time
from typing import Any

import ray
from ray.exceptions import RayError

from ..actors.channel import Channel, connect
from ..actors.remote import root_cause
from ..core import wire
from ..core.config import SchedulerConfig
from ..core.errors import EngineError, OutriderError, first_line
from ..core.requests import DraftRef, PastAnswer, Request, Update
from ..core.stats import EngineStats

logger = logging.getLogger(__name__)

_UPDATE_INTERVAL_S = 0.005  # The tokens of steps that are faster than this share one message.


async def _result(call: Any) -> Any:
    """Awaits a Ray call to the scheduler. An error of ours is raised as it is, and any other as an EngineError."""
    try:
        return await call
    except RayError as error:
        cause = root_cause(error)
        if isinstance(cause, OutriderError):
            raise cause from error
        raise EngineError(f"the engine has stopped: {first_line(cause)}") from error


class SchedulerClient:
    """The caller's side of the scheduler actor. Updates follow every step, so they come over a channel."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._channel: Channel | None = None  # Without a channel, updates come through Ray too.
        self._updated_at = 0.0

    def start(self, config: SchedulerConfig, ranks: list[Any], draft: Any) -> None:
        """Hands the loaded workers to the scheduler, and blocks until it is ready for requests."""
        try:
            warnings = ray.get(self._actor.start.remote(config, ranks, draft))
            endpoint = ray.get(self._actor.open_channel.remote())
        except RayError as error:
            raise EngineError(f"the scheduler failed to start: {first_line(root_cause(error))}") from error
        try:
            self._channel = connect(endpoint, "the engine has stopped: the scheduler")
        except OSError as error:
            logger.warning("Tokens take slower Ray calls: no way to the scheduler at %s: %s", endpoint.host, error)
        for warning in warnings:
            logger.warning(warning)

    async def submit(self, requests: list[Request]) -> None:
        await _result(self._actor.submit.remote(requests))

    async def abort(self, request_ids: list[int]) -> None:
        await _result(self._actor.abort.remote(request_ids))

    async def set_draft(self, request_ids: list[int], draft: DraftRef | None) -> None:
        await _result(self._actor.set_draft.remote(request_ids, draft))

    async def has_begun(self, request_ids: list[int]) -> bool:
        return bool(await _result(self._actor.has_begun.remote(request_ids)))

    async def next_updates(self) -> list[Update]:
        await asyncio.sleep(max(0, self._updated_at + _UPDATE_INTERVAL_S - time.monotonic()))
        if self._channel is None:
            updates: list[Update] = await _result(self._actor.next_updates.remote())
        else:
            updates = wire.decode(await self._channel.call(), list[Update])
        self._updated_at = time.monotonic()
        return updates

    async def stats(self) -> EngineStats:
        stats: EngineStats = await _result(self._actor.stats.remote())
        return stats

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        await _result(self._actor.reset_memory.remote(answers))

    async def pause(self) -> None:
        await _result(self._actor.pause.remote())

    async def resume(self) -> None:
        await _result(self._actor.resume.remote())

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        return bool(await _result(self._actor.reset_prefix_cache.remote(preempts)))

    async def forget_device_memory(self) -> None:
        await _result(self._actor.forget_device_memory.remote())

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()
