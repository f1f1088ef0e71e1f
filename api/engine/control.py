"""Pauses an engine and puts it to sleep, for `LLM`, `AsyncLLM` and the server's control routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol, TypeVar

from ...core.errors import EngineError, first_line
from ...core.sleep import TAGS, PauseMode, Tag, check_level, check_mode, read_tags
from .protocol import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REMIND_EVERY_S = 60.0


class OpenRequests(Protocol):
    """What `Control` needs from the frontend."""

    @property
    def num_open(self) -> int: ...

    def check_running(self) -> None: ...

    def abort_where(self, is_meant: Callable[[str], bool]) -> int: ...

    async def drain(self) -> None: ...

    def admit_held(self) -> None: ...


class Control:
    """An engine runs steps only while it is neither paused nor asleep. The coroutines run on the frontend's loop.

    A paused engine holds new requests. A sleeping one refuses them, since a trainer that blocks on a request could
    never wake it.
    """

    def __init__(self, engine: Engine, requests: OpenRequests) -> None:
        self._engine = engine
        self._requests = requests
        self._lock = asyncio.Lock()
        self._changes: set[asyncio.Task[Any]] = set()  # The event loop keeps only weak references to tasks.
        self._level = 0
        self._asleep: set[Tag] = set()  # `wake_up` has yet to be asked for these.
        self._reminder: asyncio.Task[None] | None = None
        self.is_paused = False
        self.is_sleeping = False

    def refusal(self) -> EngineError | None:
        """Returns the error for a new request, if the engine is asleep."""
        if not self.is_sleeping:
            return None
        if len(self._asleep) == 1:
            return EngineError(f"the engine's {min(self._asleep)!r} tag is still asleep; call wake_up first")
        return EngineError("the engine is asleep; call wake_up first")

    async def _in_turn(self, change: Callable[[], Awaitable[T]]) -> T:
        """Runs changes one at a time. Each runs to its end even if its caller is cancelled, so none is half done."""

        async def run() -> T:
            async with self._lock:
                self._requests.check_running()
                return await change()

        task = asyncio.create_task(run())
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    async def _stop_steps(self, mode: PauseMode, was_stopped: bool) -> None:
        if mode == "abort":
            self._requests.abort_where(lambda _: True)
        if mode == "abort" or (mode == "wait" and not was_stopped):  # A stopped engine finishes no request.
            await self._requests.drain()
        await self._engine.pause()
        self._reminder = self._reminder or asyncio.create_task(self._remind())

    async def _start_steps_if_due(self) -> None:
        if not (self.is_paused or self.is_sleeping) and self._reminder is not None:
            self._reminder.cancel()
            self._reminder = None
            await self._engine.resume()

    async def _remind(self) -> None:
        while True:
            await asyncio.sleep(_REMIND_EVERY_S)
            if count := self._requests.num_open:
                state = "asleep" if self.is_sleeping else "paused"
                logger.warning("%d requests are waiting because the engine is %s", count, state)

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        check_mode(mode)

        async def change() -> None:
            was_stopped = self.is_paused or self.is_sleeping
            self.is_paused = True
            await self._stop_steps(mode, was_stopped)
            if clear_cache:
                await self._engine.reset_prefix_cache(True)

        await self._in_turn(change)

    async def resume(self) -> None:
        async def change() -> None:
            self.is_paused = False
            self._requests.admit_held()
            await self._start_steps_if_due()

        await self._in_turn(change)

    async def sleep(self, level: int, mode: PauseMode) -> None:
        check_level(level)
        check_mode(mode)

        async def change() -> None:
            was_stopped = self.is_paused or self.is_sleeping
            self.is_sleeping = True
            await self._stop_steps(mode, was_stopped)
            if level:
                self._level = max(int(level), self._level if "weights" in self._asleep else 0)
                await self._free_memory()

        await self._in_turn(change)

    async def _free_memory(self) -> None:
        self._asleep = set(TAGS)
        await self._engine.sleep(self._level)

    async def wake_up(self, tags: Iterable[str] | None) -> None:
        wanted = read_tags(tags)

        async def change() -> None:
            if woken := wanted & self._asleep:
                await self._restore_memory(woken)
            if not self._asleep:
                self.is_sleeping = False
                await self._start_steps_if_due()

        await self._in_turn(change)

    async def _restore_memory(self, tags: set[Tag]) -> None:
        """The pools belong to the model's layers, so they come back only once both tags have been asked for."""
        try:
            if "weights" in tags:
                await self._engine.wake_up("weights")
            if tags == self._asleep:
                await self._engine.wake_up("kv_cache")
        except Exception as error:
            self._requests.check_running()
            await self._free_memory()
            error_type = type(error) if isinstance(error, EngineError) else EngineError
            raise error_type(f"the engine could not wake up, and is asleep again: {first_line(error)}") from error
        self._asleep -= tags

    async def abort(self, is_meant: Callable[[str], bool]) -> int:
        """Aborts the calls whose request id is meant, without a pause, and returns how many those are."""
        return self._requests.abort_where(is_meant)

    async def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        return await self._in_turn(lambda: self._engine.reset_prefix_cache(reset_running_requests))
