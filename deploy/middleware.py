"""What a request must pass before any route sees it: the API key, and the limits on its body."""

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

_UNGUARDED = ("/health", "/metrics")
_SMALL_BYTES = 2**16  # measured in less time than it takes to reach a thread


def _check_length(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


def _check_json(body: bytes) -> None:
    if excess := json_excess(body.decode(json.detect_encoding(body), errors="replace")):
        raise ApiError(400, f"the body {excess}")


async def _read_body(request: Request) -> bytes:
    if (declared := request.headers.get("content-length", "")).isdecimal():
        _check_length(int(declared))
    gathered = bytearray()
    async for chunk in request.stream():  # a chunked body declares no length
        _check_length(len(gathered) + len(chunk))
        gathered += chunk
    if len(body := bytes(gathered)) <= _SMALL_BYTES:
        _check_json(body)
    else:
        await asyncio.to_thread(_check_json, body)
    return body


class RequestMiddleware:
    """Plain ASGI middleware, which does not come between a handler and its cancellation."""

    def __init__(self, app: ASGIApp, keys: list[bytes], refusal: Callable[[ApiError], ASGIApp]) -> None:
        self._app, self._refusal = app, refusal
        self._digests = [sha256(key).digest() for key in keys]  # all of one length, so that a key's does not show

    def _check_key(self, scope: Scope) -> None:
        if self._digests and scope["path"].removeprefix(scope.get("root_path", "")) not in _UNGUARDED:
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
            return await self._refusal(error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)
