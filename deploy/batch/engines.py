"""The job's engines. Each line goes to one that has room, and to the next in its place if that one stops."""

import asyncio
import logging
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

from ...api.engine.frontend import Frontend
from ...api.engine.resolve import Resolved
from ...api.openai.protocol import ChatBody, CompletionBody
from ...api.openai.service import Service
from ...core.errors import EngineError, OutriderError
from ...core.service_options import BatchOptions

logger = logging.getLogger(__name__)


class Engines:
    def __init__(self, stack: ExitStack, options: BatchOptions, resolved: Resolved) -> None:
        """They are closed with the stack."""
        self._stack, self._options, self._resolved = stack, options, resolved
        starting = [self._start() for _ in range(options.replicas)]
        wait(starting)
        self._adapter_changes: dict[str, str] = {}
        self.services = [Service(start.result(), options, self._adapter_changes) for start in starting]
        self.info = self.services[0].frontend.supervisor.info
        self._replacements: dict[int, asyncio.Task[None]] = {}
        self._restarts = [0] * options.replicas  # in a row, with no line answered between them
        # Each engine gets a batch and a few more, so that it never idles, yet an engine that is free finds work left.
        self.num_places = (options.max_num_seqs * 5 // 4 + 1) * options.replicas
        self._places: asyncio.Queue[int] = asyncio.Queue()
        for place in range(self.num_places):
            self._places.put_nowait(place % options.replicas)

    def _start(self) -> Future[Frontend]:
        started: Future[Frontend] = Future()
        started.set_running_or_notify_cancel()

        def start() -> None:
            try:
                frontend = Frontend(self._resolved)
            except BaseException as error:
                started.set_exception(error)
            else:
                self._stack.callback(frontend.close)
                started.set_result(frontend)

        threading.Thread(target=start, daemon=True).start()  # Ctrl-C would wait for a pool's thread to load the model
        return started

    async def load_adapters(self) -> None:
        for service in self.services:
            await service.catalog.load_initial()

    def adapter_digests(self) -> dict[str, str]:
        return {name: listing.digest for name, listing in self.services[0].catalog.adapters().items()}

    async def answer(self, body: CompletionBody | ChatBody) -> dict[str, Any]:
        number = await self._places.get()
        try:
            while True:
                service = self.services[number]
                try:
                    return await (await service.accept(body)).whole()
                except EngineError as error:
                    if not service.frontend.has_stopped:  # an adapter's storage is at fault
                        raise
                    await self._await_successor(number, service, error)
        finally:
            self._places.put_nowait(number)

    async def _await_successor(self, number: int, lost: Service, error: EngineError) -> None:
        if self.services[number] is lost:
            if number not in self._replacements:
                self._replacements[number] = asyncio.create_task(self._replace(number, error))
            await asyncio.shield(self._replacements[number])

    async def _replace(self, number: int, cause: EngineError) -> None:
        lost, limit = self.services[number], self._options.max_restarts
        if lost.frontend.has_answered:
            self._restarts[number] = 0
        if self._restarts[number] >= limit:
            raise EngineError(f"{cause}. The job has restarted it max_restarts={limit} times in a row") from cause
        self._restarts[number] += 1
        logger.warning("Starting another engine (%d of %d), since %s", self._restarts[number], limit, cause)
        await asyncio.to_thread(lost.frontend.close)
        try:
            service = Service(await asyncio.wrap_future(self._start()), self._options, self._adapter_changes)
            await service.catalog.load_initial()
        except OutriderError as error:  # no line is at fault, and the options did work
            raise EngineError(f"{cause}. Another did not start: {error}") from error
        info = service.frontend.supervisor.info
        if (info.device, info.max_model_len) != (self.info.device, self.info.max_model_len):
            raise EngineError(f"{cause}. The next has another device or context: {info}")
        if service.catalog.adapters() != lost.catalog.adapters():
            raise EngineError(f"{cause}. An adapter's files have changed since, so the next would answer otherwise")
        self.services[number] = service
        del self._replacements[number]
