"""A response of server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..api.openai.errors import to_api_error
from ..core.errors import OutriderError

KEEP_ALIVE_S = 5.0

Event = dict[str, Any]


def _event(chunk: Event) -> str:
    """As ASCII, so that no text can hold what some client takes for the end of a line."""
    return f"data: {json.dumps(chunk)}\n\n"


class EventStream(StreamingResponse):
    _next: asyncio.Future[Event | None] | None = None

    def __init__(self, first: Event, rest: AsyncGenerator[Event, None]) -> None:
        async def events() -> AsyncGenerator[str, None]:
            yield _event(first)
            try:
                while True:
                    self._next = asyncio.ensure_future(anext(rest, None))
                    while not (await asyncio.wait([self._next], timeout=KEEP_ALIVE_S))[0]:
                        yield ": keep-alive\n\n"  # a proxy would cut a stream that is silent while a worker restarts
                    if (chunk := self._next.result()) is None:
                        break
                    yield _event(chunk)
            except OutriderError as error:  # the status has gone out already
                yield _event(to_api_error(error).body())
            yield "data: [DONE]\n\n"

        super().__init__(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):  # Starlette would leave that to the garbage collector
            try:
                await super().__call__(scope, receive, send)
            finally:
                if self._next is not None and self._next.cancel():
                    await asyncio.wait([self._next])
