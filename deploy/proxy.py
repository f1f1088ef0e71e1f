"""Middleware that runs in Serve's proxy, which alone knows whether an answer has reached its client.

It drains the server, and writes in each API's shape the errors that no replica can write. `outrider serve` installs it.
"""

import asyncio
import fcntl
import os
import pkgutil
import sys
import termios
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote_from_bytes
from weakref import WeakSet

import ray
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.openai.errors import ApiError
from ..cluster.placement import on_callers_node
from .logs import ASCII_TEXT, RequestLog
from .replies import GENERATION_ROUTES, REPLICA_LOST, Reply

_CALLBACK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_USERS_CALLBACK = "OUTRIDER_NEXT_PROXY_CALLBACK"
_SERVES_REFUSALS = (408, 429, 503)  # Serve writes these in plain text.
_DRAINING = ApiError(503, "the server is shutting down")
_OUT_OF_TIME = ApiError(503, "the server shut down before this request had finished (drain_timeout_s)")


def _has_undelivered_bytes(transport: asyncio.WriteTransport) -> bool:
    """Returns True if the process still holds bytes for this connection, or the client has not acknowledged them."""
    if transport.get_write_buffer_size():
        return True
    if transport.is_closing() or sys.platform != "linux":
        return False
    return any(fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))


class Traffic:
    """A proxy's open requests, and the connections whose clients may still be reading an answer."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # The rest is used only on this loop, which is the proxy's.
        self.is_draining = False
        self.open: dict[asyncio.Timeout, asyncio.WriteTransport] = {}  # Letting a timeout expire ends its request.
        self.connections: WeakSet[asyncio.WriteTransport] = WeakSet()

    async def drain(self, is_out_of_time: bool) -> int:
        """Refuses new requests from now on, and returns how many are unfinished. Out of time, it ends those."""
        self.is_draining = True
        for timeout in self.open if is_out_of_time else ():
            if not timeout.expired():
                timeout.reschedule(0)
        return len({*self.open.values(), *filter(_has_undelivered_bytes, self.connections)})


class ProxyMiddleware:
    """Wraps Serve's proxy application. It must be the outermost middleware, since it needs uvicorn's own `send`."""

    def __init__(self, app: ASGIApp, traffic: Traffic, log: RequestLog) -> None:
        self._app = app
        self._traffic = traffic
        traffic.loop = asyncio.get_running_loop()
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        reply = Reply(send, scope["path"])
        if self._traffic.is_draining:
            error: ApiError | None = _DRAINING
        else:
            # ASGI does not say when a response has been delivered, so the drain looks at uvicorn's connection.
            error = await self._pass_on(scope, receive, reply, send.__self__.transport)  # type: ignore[attr-defined]
        if error is not None:
            # A replica logs a request that is ended for lack of time.
            if error is not _OUT_OF_TIME and scope["path"] in GENERATION_ROUTES:
                self._log.write(scope["path"], error.status, time.monotonic() - started)
            await reply.fail_unless_ended(error)
        return None

    async def _pass_on(
        self, scope: Scope, receive: Receive, reply: Reply, transport: asyncio.WriteTransport
    ) -> ApiError | None:
        """Has Serve answer a request. It returns the error that the client is still owed, if there is one."""
        # Serve decodes its own headers, such as X-Request-ID, as UTF-8, and fails the request if one is not.
        scope["headers"] = [(name, _as_utf8(name, value)) for name, value in scope["headers"]]
        has_client_left = False
        refusal: ApiError | None = None

        async def watched_receive() -> Message:
            nonlocal has_client_left
            message = await receive()
            has_client_left = message["type"] == "http.disconnect"
            return message

        async def send_unless_refused(message: Message) -> None:
            nonlocal refusal
            if refusal is not None:
                refusal.message += message["body"].decode()
            elif message.get("status") in _SERVES_REFUSALS and not _is_json(message):
                refusal = ApiError(message["status"], "")
            else:
                await reply.send(message)

        self._traffic.connections.add(transport)
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                self._traffic.open[timeout] = transport
                try:
                    await self._app(scope, watched_receive, send_unless_refused)
                finally:
                    del self._traffic.open[timeout]
        if reply.has_ended or has_client_left:
            return None
        return _OUT_OF_TIME if timeout.expired() else refusal or REPLICA_LOST


def _is_json(start: Message) -> bool:
    return Headers(raw=start["headers"]).get("content-type") == "application/json"


def _as_utf8(name: bytes, value: bytes) -> bytes:
    """Percent-encodes a header that is not UTF-8. An API key is left alone, since only the replica reads it."""
    if name in (b"authorization", b"x-api-key") or value.decode(errors="ignore").encode() == value:
        return value
    return quote_from_bytes(value, ASCII_TEXT).encode()


_traffic = Traffic()  # A process holds at most one proxy.


def middleware() -> list[Middleware]:
    """Serve calls this as each proxy starts. The last middleware of the list becomes the outermost."""
    users_callback = os.environ.get(_USERS_CALLBACK)
    users_middleware = pkgutil.resolve_name(users_callback)() if users_callback else None
    return [*(users_middleware or ()), Middleware(ProxyMiddleware, traffic=_traffic, log=RequestLog.to_collector())]


def proxy_environment() -> dict[str, str]:
    """Returns the variables that make Serve install the middleware, around any that the user has named."""
    ours = f"{__name__}.{middleware.__name__}"
    # A proxy gets the variable from its node, whose environment need not be this command's.
    getenv: Any = ray.remote(os.getenv)
    users: str = ray.get(getenv.options(**on_callers_node()).remote(_CALLBACK, ""))
    return {_CALLBACK: ours, _USERS_CALLBACK: "" if users == ours else users}


def drain(_proxy_actor: Any, is_out_of_time: bool) -> int:
    """Runs in a proxy, through its actor's `__ray_call__`, which Ray calls outside the loop. See `Traffic.drain`."""
    if _traffic.loop is None:  # The proxy has not begun to listen.
        return 0
    return asyncio.run_coroutine_threadsafe(_traffic.drain(is_out_of_time), _traffic.loop).result()
