"""A replica's open requests: it limits them, measures them, and logs a line for each."""

import asyncio
import ctypes
import json
import logging
import sys
import time
from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from ..api.openai.errors import ApiError, to_api_error
from ..api.openai.protocol import ChatBody, CompletionBody
from ..api.openai.response import ResponseBuilder
from ..api.openai.service import Service
from ..core.errors import EngineError
from ..core.service_options import ServerOptions
from .metrics import Metrics, merge

logger = logging.getLogger(__name__)
request_log = logging.getLogger("outrider.requests")

_CLIENT_GONE = 499  # nginx's status for it
_PUBLISH_EVERY_S = 1.0
_STALE_AFTER_S = 30.0  # a replica that was killed could not withdraw its metrics


def log_requests_to_stdout() -> None:
    """As bare JSON lines, without the prefix of any other log."""
    request_log.handlers = [logging.StreamHandler(sys.stdout)]
    request_log.setLevel(logging.INFO)
    request_log.propagate = False


def _trim_heaps() -> None:
    """glibc would keep what a burst has freed, in a heap for each thread. Other C libraries lack this call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Admission:
    def __init__(self, service: Service, options: ServerOptions, engine: str, board: MutableMapping[str, str]) -> None:
        """`board` is where the replicas show each other their metrics."""
        self._service, self._options, self._engine, self._board = service, options, engine, board
        self.metrics = Metrics(options.base_names[0], engine, options.max_loras if options.enable_lora else 0)
        self._num_open = 0  # prompts
        self._has_served = False  # since the heaps were trimmed
        self._exchanges: set[ResponseBuilder] = set()
        self._refreshing = asyncio.Lock()

    def _end_prompt(self) -> None:
        self._num_open -= 1

    @asynccontextmanager
    async def serving(self, route: str, body: CompletionBody | ChatBody) -> AsyncIterator[ResponseBuilder]:
        started, exchange, status = time.monotonic(), None, 200
        is_full = self._num_open >= self._options.max_num_seqs + self._options.queue_limit
        num_prompts = len(body.prompts()) if isinstance(body, CompletionBody) else 1
        self._num_open += 0 if is_full else num_prompts
        try:
            if is_full:
                raise ApiError(429, f"the queue is full (max_queued_requests={self._options.queue_limit})")
            exchange = await self._service.accept(body, self._options.queue_timeout_s)
            self._exchanges.add(exchange)
            exchange.on_prompt_end = self._end_prompt
            yield exchange
        except BaseException as error:
            status = to_api_error(error).status if isinstance(error, Exception) else _CLIENT_GONE
            raise
        finally:
            self._num_open -= 0 if is_full else num_prompts - (exchange.num_finished if exchange else 0)
            self._has_served = True
            if exchange is not None:
                self._exchanges.remove(exchange)
                if status == _CLIENT_GONE:
                    self.metrics.count_finish("abort", (len(exchange.prepared) - exchange.num_finished) * body.n)
            if not self._options.disable_log_requests:
                self._log(route, body, exchange, status, time.monotonic() - started)

    def _log(
        self, route: str, body: CompletionBody | ChatBody, exchange: ResponseBuilder | None, status: int, seconds: float
    ) -> None:
        line: dict[str, Any] = {"time": round(time.time(), 3), "engine": self._engine, "route": route}
        line |= {"model": body.model and body.model[:256], "status": status, "seconds": round(seconds, 3)}
        if exchange is not None:
            usage, outputs = exchange.usage(), exchange.outputs.values()
            line |= {"id": exchange.id, **{key: usage[key] for key in ("prompt_tokens", "completion_tokens")}}
            line["finish_reasons"] = [sample.finish_reason for output in outputs for sample in output.outputs]
        if self._options.log_prompts:
            line["prompt"] = body.messages if isinstance(body, ChatBody) else body.prompt
        request_log.info(json.dumps(line))

    async def check_health(self) -> None:
        """The scheduler answers between and during steps, so a busy engine is still a healthy one."""
        frontend = self._service.frontend
        await frontend.ask(frontend.stats())

    async def _refresh(self) -> None:
        frontend = self._service.frontend
        async with self._refreshing:  # counters must be applied in the order in which they were read
            stats = await frontend.ask(frontend.stats())
            adapted = [exchange for exchange in self._exchanges if exchange.prepared[0].lora_request]
            self.metrics.update(
                stats, (e.model for e in adapted if e.outputs), (e.model for e in adapted if not e.outputs)
            )
            self._board[self._engine] = json.dumps({"time": time.time(), "text": self.metrics.text()})

    async def keep_up(self) -> None:
        """Each second, it publishes the metrics, and gives memory back if the replica has fallen idle."""
        try:
            while True:
                try:
                    await self._refresh()
                except Exception as error:  # a lost engine is for the health check, and a lost head may come back
                    logger.warning("This replica's metrics were not published: %s", error)
                if self._has_served and not self._num_open:
                    self._has_served = False
                    await asyncio.to_thread(_trim_heaps)
                await asyncio.sleep(_PUBLISH_EVERY_S)
        finally:
            with suppress(Exception):  # they go stale in any case
                del self._board[self._engine]

    async def scrape(self) -> bytes:
        """This replica's metrics as they are now, and the others' as they were up to a second ago."""
        with suppress(EngineError):
            await self._refresh()

        def gather() -> bytes:
            texts = []
            for engine in sorted(self._board):
                posted = json.loads(self._board.get(engine, '{"time": 0}'))
                if time.time() - posted["time"] < _STALE_AFTER_S:
                    texts.append(posted["text"])
                else:
                    self._board.pop(engine, None)
            return merge(texts)

        return await asyncio.to_thread(gather)
