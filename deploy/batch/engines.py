"""The batch job's engines, with the load balancing between them and the replacement of one that stops."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from ...api.engine.frontend import Frontend
from ...api.engine.launch import launch
from ...api.engine.resolve import Resolved
from ...api.engine.versions import ModelVersion
from ...api.openai.errors import ApiError
from ...api.openai.service import Service
from ...api.responses.protocol import ResponsesBody
from ...api.responses.writer import ResponseWriter
from ...core.errors import EngineError, OutriderError
from ...core.service_options import BatchOptions
from .formats import LineBody

logger = logging.getLogger(__name__)

T = TypeVar("T")


class EnginePool:
    """Sends each line to an engine that has a free slot. If that engine stops, its replacement runs the line again.

    The engines are closed when `stack` is.
    """

    def __init__(self, stack: ExitStack, options: BatchOptions, resolved: Resolved) -> None:
        self._stack = stack
        self._options = options
        self._resolved = resolved
        starting = [self._start() for _ in range(options.replicas)]
        wait(starting)
        self._adapter_changes: dict[str, str] = {}
        self.services = [Service(start.result(), options, self._adapter_changes) for start in starting]
        self.info = self.services[0].frontend.engine.info
        self._version = ModelVersion.of(resolved, self.services[0].frontend.engine)
        for service in self.services[1:]:
            self._version.check_same(ModelVersion.of(resolved, service.frontend.engine))
        self._replacements: dict[int, asyncio.Task[None]] = {}
        self._restarts = [0] * options.replicas  # An engine's count returns to zero once it has answered a line.
        # An engine has slots for a batch and a quarter. With fewer it would idle, and with more it would hold lines
        # that another engine could run. The queue holds an engine's index once for each of its free slots.
        self.num_slots = (options.max_num_seqs * 5 // 4 + 1) * options.replicas
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(self.num_slots):
            self._free_slots.put_nowait(slot % options.replicas)

    def _start(self) -> Future[Frontend]:
        """Starts an engine on a daemon thread. With a thread pool, Ctrl-C would wait for the model to load."""
        started: Future[Frontend] = Future()
        started.set_running_or_notify_cancel()

        def start() -> None:
            try:
                frontend = launch(self._resolved)
            except BaseException as error:
                started.set_exception(error)
            else:
                self._stack.callback(frontend.close)
                started.set_result(frontend)

        threading.Thread(target=start, daemon=True).start()
        return started

    async def load_adapters(self) -> None:
        for service in self.services:
            await service.served_models.load_initial()

    def adapter_digests(self) -> dict[str, str]:
        return {name: listing.digest for name, listing in self.services[0].served_models.adapters().items()}

    async def serves(self, model: str) -> bool:
        try:
            await self._on_an_engine(lambda service: service.served_models.builder_for(model))
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    async def answer(self, body: LineBody) -> dict[str, Any]:
        async def answer_on(service: Service) -> dict[str, Any]:
            if isinstance(body, ResponsesBody):
                return await ResponseWriter(body).whole(await service.prepare(body.as_chat()), None)
            return await (await service.prepare(body)).whole()

        return await self._on_an_engine(answer_on)

    async def _on_an_engine(self, work: Callable[[Service], Awaitable[T]]) -> T:
        index = await self._free_slots.get()
        try:
            while True:
                service = self.services[index]
                try:
                    return await work(service)
                except EngineError as error:
                    if not service.frontend.has_stopped:  # The engine is fine, so an adapter's storage has failed.
                        raise
                    await self._await_replacement(index, service, error)
        finally:
            self._free_slots.put_nowait(index)

    async def _await_replacement(self, index: int, stopped: Service, error: EngineError) -> None:
        """Waits until the stopped engine has been replaced. The first of its lines to get here starts the new one."""
        if self.services[index] is stopped:
            if index not in self._replacements:
                self._replacements[index] = asyncio.create_task(self._replace(index, error))
            await asyncio.shield(self._replacements[index])

    async def _replace(self, index: int, cause: EngineError) -> None:
        """Starts a new engine at this index. It raises EngineError if the new one could give different answers."""
        stopped = self.services[index]
        limit = self._options.max_restarts
        if stopped.frontend.has_answered:
            self._restarts[index] = 0
        if self._restarts[index] >= limit:
            raise EngineError(f"{cause}. The job has restarted it max_restarts={limit} times in a row") from cause
        self._restarts[index] += 1
        logger.warning("Starting another engine (%d of %d), since %s", self._restarts[index], limit, cause)
        await asyncio.to_thread(stopped.frontend.close)
        try:
            service = Service(await asyncio.wrap_future(self._start()), self._options, self._adapter_changes)
            self._version.check_same(ModelVersion.of(self._resolved, service.frontend.engine))
            await service.served_models.load_initial()
        except OutriderError as error:  # The options worked before, so this is not the user's or a line's error.
            raise EngineError(f"{cause}. Another did not start: {error}") from error
        info = service.frontend.engine.info
        if (info.device, info.max_model_len) != (self.info.device, self.info.max_model_len):
            raise EngineError(f"{cause}. The next has another device or context: {info}")
        self.services[index] = service
        del self._replacements[index]
