"""Streams a response as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..api.openai.errors import to_api_error
from ..core.errors import OutriderError
from .replies import CHAT_FORMAT, WireFormat

KEEP_ALIVE_S = 5.0

Event = dict[str, Any]


class EventStream(StreamingResponse):
    """A streaming response that sends keep-alive comments while it waits, and closes its source however it ends."""

    _next: asyncio.Future[Event | None] | None = None

    def __init__(self, first: Event, rest: AsyncGenerator[Event, None], wire: WireFormat = CHAT_FORMAT) -> None:
        async def events() -> AsyncGenerator[str, None]:
            yield wire.event(first)
            num_events = 1
            try:
                while True:
                    self._next = asyncio.ensure_future(anext(rest, None))
                    while not (await asyncio.wait([self._next], timeout=KEEP_ALIVE_S))[0]:
                        yield ": keep-alive\n\n"  # A proxy would close a stream that is silent while a worker restarts.
                    if (event := self._next.result()) is None:
                        break
                    yield wire.event(event)
                    num_events += 1
            except OutriderError as error:  # The status 200 has been sent, so the error must go into the stream.
                yield wire.event(wire.error_event(to_api_error(error), num_events))
            yield wire.end

        super().__init__(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):  # Starlette would leave the closing to the garbage collector.
            try:
                await super().__call__(scope, receive, send)
            finally:
                if self._next is not None and self._next.cancel():
                    await asyncio.wait([self._next])
