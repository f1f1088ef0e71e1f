"""Checks a request's API key and the size of its body, before any route sees it."""

import asyncio
import hmac
import json
from collections.abc import Callable
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.openai.errors import ApiError
from ..api.openai.json_size import json_excess
from ..core.limits import MAX_BODY_BYTES

_PUBLIC_PATHS = ("/health", "/metrics")
_SMALL_BYTES = 2**16  # Checking a body up to this size is quicker than handing it to a thread.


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
    if len(body := bytes(gathered)) <= _SMALL_BYTES:
        _check_json(body)
    else:
        await asyncio.to_thread(_check_json, body)
    return body


class RequestMiddleware:
    """Rejects a request with a wrong key or an oversized body.

    It is plain ASGI middleware, so that a handler runs in the task that Serve cancels when the client disconnects.
    """

    def __init__(self, app: ASGIApp, keys: list[bytes], error_response: Callable[[ApiError], ASGIApp]) -> None:
        self._app = app
        self._error_response = error_response
        # Digests all have one length, so the time of a comparison does not reveal the length of a key.
        self._digests = [sha256(key).digest() for key in keys]

    def _check_key(self, scope: Scope) -> None:
        if self._digests and scope["path"].removeprefix(scope.get("root_path", "")) not in _PUBLIC_PATHS:
            scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
            given = sha256(token.encode("latin-1")).digest()
            matches = [hmac.compare_digest(given, digest) for digest in self._digests]
            if scheme.lower() != "bearer" or not any(matches):
                raise ApiError(401, "the API key is missing or wrong")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._check_key(scope)
            unread: list[Message] = [{"type": "http.request", "body": await _read_body(Request(scope, receive))}]
        except ApiError as error:
            return await self._error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_again() -> Message:
            """Replays the body that was read above, and then passes on the client's later messages."""
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)
