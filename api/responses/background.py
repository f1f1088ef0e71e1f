"""Runs background responses, which outlast the HTTP requests that started them."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import Context
from dataclasses import replace

from ...core.errors import OutriderError, StorageError
from ..openai.errors import ApiError, to_api_error
from .items import Json
from .store import SERVER_STOPPED, ResponseStore
from .writer import ResponseWriter

logger = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.5
_CANCELLED = ApiError(409, "the response was cancelled")
_NOT_STORED = ApiError(507, "the finished response could not be stored; it may exceed max_stored_response_bytes")


class _Run:
    """One response's task. It passes the events to a queue for as long as a client reads them."""

    def __init__(self, store: ResponseStore, writer: ResponseWriter, events: AsyncGenerator[Json, None]) -> None:
        self._store = store
        self.writer = writer
        self._events = events
        self._failure = _NOT_STORED
        self._queue: asyncio.Queue[Json | ApiError | None] = asyncio.Queue()  # An error or None ends it.
        self._has_reader = True
        self.is_stored = False
        # The empty context keeps Serve from cancelling the task's calls along with the HTTP request.
        self.task = asyncio.create_task(self._run(), context=Context())
        self.task.add_done_callback(lambda task: self._queue.put_nowait(self._failure if task.cancelled() else None))

    async def _run(self) -> None:
        try:
            async with aclosing(self._events):
                async for event in self._events:
                    self.is_stored = True  # The writer saves a response before its first event.
                    if self._has_reader:
                        self._queue.put_nowait(event)
        except Exception as error:
            if not isinstance(error, OutriderError):
                logger.exception("A background response failed")
            self._failure = to_api_error(error)
            self._queue.put_nowait(self._failure)
        finally:
            if self.is_stored:
                await self._fail_if_running()

    async def _fail_if_running(self) -> None:
        """Ends a stored response whose own end was not stored, so that no client polls it for ever."""
        with suppress(OutriderError):
            if (stored := await self._store.find(self.writer.id)) is not None and stored.is_running:
                await self._store.put(stored.ended("failed", self._failure))

    def stop(self, cause: ApiError) -> None:
        if not self.task.cancelling():
            self._failure = cause
            self.task.cancel()

    async def read(self) -> AsyncGenerator[Json, None]:
        try:
            while (event := await self._queue.get()) is not None:
                if isinstance(event, ApiError):
                    raise replace(event)  # An exception that is shared would collect tracebacks.
                yield event
        finally:
            self._has_reader = False


class BackgroundRuns:
    """The background responses of one replica. Any replica can cancel one, by ending it in the store."""

    def __init__(self, store: ResponseStore) -> None:
        self.store = store
        self._runs: set[_Run] = set()

    def start(self, writer: ResponseWriter, events: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        """Runs a response's stream to its end, and returns a copy of it. Closing the copy does not stop the run."""
        run = _Run(self.store, writer, events)
        self._runs.add(run)
        run.task.add_done_callback(lambda _: self._runs.remove(run))
        return run.read()

    async def watch(self) -> None:
        """Stops the runs that are no longer wanted. Cancelling it makes all the runs fail."""
        try:
            while True:
                await asyncio.sleep(_REPORT_EVERY_S)
                if stored := [run for run in self._runs if run.is_stored]:
                    with suppress(StorageError):  # It has been logged, and Ray's head may come back.
                        wanted = await self.store.report()
                        for run in stored:
                            if run.writer.id not in wanted and not run.writer.is_ending:
                                run.stop(_CANCELLED)
        finally:
            for run in self._runs:
                run.stop(SERVER_STOPPED)
            await asyncio.gather(*(run.task for run in self._runs), return_exceptions=True)
