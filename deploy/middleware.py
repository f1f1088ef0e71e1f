"""Checks a request's API key and the size of its body, before any route sees it, and ends it if its client goes."""

import asyncio
import hmac
import json
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from ray.exceptions import RayError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.openai.errors import ApiError
from ..api.openai.json_size import json_excess
from ..core.limits import MAX_BODY_BYTES

_PUBLIC_PATHS = ("/health", "/metrics")
SMALL_BODY_BYTES = 2**16  # Reading a body up to this size is quicker than handing it to a thread.
NEEDS_NO_KEY = "outrider.needs_no_key"  # This key of the ASGI scope marks a handle's call. No HTTP client can set it.


def route_of(scope: Scope) -> str:
    """Returns a request's path without the application's route prefix."""
    route: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return route


def _offered_keys(headers: Headers) -> list[str]:
    """Returns the bearer token, and the key that Anthropic's clients send. Some send both, and either may be right."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return ([token] if scheme.lower() == "bearer" else []) + headers.getlist("x-api-key")[:1]


def _check_length(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def _check_json(body: bytes) -> None:
    if excess := json_excess(body.decode(json.detect_encoding(body), errors="replace")):
        raise ApiError(400, f"the body {excess}")


async def _read_body(request: Request) -> bytes:
    """Returns the whole body, or raises ApiError as soon as it is known to exceed a limit."""
    if (declared := request.headers.get("content-length", "")).isdecimal():
        _check_length(int(declared))
    gathered = bytearray()
    async for piece in request.stream():  # A chunked body declares no length, so it is counted as it arrives.
        _check_length(len(gathered) + len(piece))
        gathered += piece
    if len(body := bytes(gathered)) <= SMALL_BODY_BYTES:
        _check_json(body)
    else:
        await asyncio.to_thread(_check_json, body)
    return body


async def _receive_or_disconnect(receive: Receive) -> Message:
    """Under Serve, `receive` is a call to the proxy. If that has died, so has the client's connection."""
    try:
        return await receive()
    except RayError:
        return {"type": "http.disconnect"}


async def _run_while_connected(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    """Runs the application on a body that has been read. Serve does not cancel a handler whose proxy has died."""
    unread: asyncio.Queue[Message] = asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": body})
    handler = asyncio.ensure_future(app(scope, unread.get, send))
    disconnect = asyncio.ensure_future(receive())  # No other message can follow the body.
    try:
        await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        if handler.cancel():
            await asyncio.wait([handler])
    if not handler.cancelled():
        handler.result()


class RequestMiddleware:
    """Rejects a request with a wrong key or an oversized body, and cancels the handler of one whose client is gone.

    It is plain ASGI middleware, so that a handler runs in the task that Serve cancels when the client disconnects.
    """

    def __init__(self, app: ASGIApp, keys: list[bytes], refuse: Callable[[Scope, ApiError], ASGIApp]) -> None:
        self._app = app
        self._refuse = refuse
        # Digests all have one length, so the time of a comparison does not reveal the length of a key.
        self._digests = [sha256(key).digest() for key in keys]

    def _check_key(self, scope: Scope) -> None:
        if self._digests and route_of(scope) not in _PUBLIC_PATHS and NEEDS_NO_KEY not in scope:
            given = [sha256(key.encode("latin-1")).digest() for key in _offered_keys(Headers(scope=scope))]
            matches = [hmac.compare_digest(offered, digest) for offered in given for digest in self._digests]
            if not any(matches):
                raise ApiError(401, "the API key is missing or wrong")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        receive = partial(_receive_or_disconnect, receive)
        try:
            self._check_key(scope)
            body = await _read_body(Request(scope, receive))
        except ApiError as error:
            return await self._refuse(scope, error)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await _run_while_connected(self._app, scope, body, receive, send)
