"""The calls that a deployment takes: HTTP requests from Serve's proxy, and `chat` and `completions` from a handle."""

import json
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.errors import AdapterNotFoundError, EngineError, OutriderError, RequestError
from .middleware import NEEDS_NO_KEY
from .relay import AFFINITY, Batches, RelayedRequest, answer
from .replies import END_OF_STREAM, REPLICA_LOST
from .router import affinity_of

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class _Delegated(Response):
    """A response that an ASGI application writes."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception:  # FastAPI has answered with a 500 by now, and Serve would send a second one.
            logger.exception("A request failed")


def _as_json(value: Any) -> Any:
    """Converts what `json` cannot write: a pydantic object, another kind of mapping, or an array."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _fields(request: Any) -> Json:
    if not isinstance(request, Mapping) and not hasattr(request, "model_dump"):
        kind = type(request).__name__
        raise RequestError(f"the request must be a dict of OpenAI's fields or a pydantic object, not {kind}")
    return dict(_as_json(request))


def _body(fields: Json) -> bytes:
    try:
        return json.dumps(fields, default=_as_json).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None


def _as_exception(error: Json) -> OutriderError:
    """Returns the exception for one of OpenAI's errors. An EngineError is worth a retry."""
    if error["code"] == 429 or error["code"] >= 500:
        return EngineError(error["message"])
    return (AdapterNotFoundError if error["code"] == 404 else RequestError)(error["message"], error["param"])


def _parsed(text: str | bytes) -> Json:
    content: Json = json.loads(text)
    if "error" in content:
        raise _as_exception(content["error"])
    return content


async def _contents(batches: Batches) -> AsyncGenerator[Json, None]:
    """Yields a response's JSON body, or each event of a stream. An error in either is raised."""
    async with aclosing(batches):
        async for batch in batches:
            for message in batch:
                # A message holds a whole JSON body, or whole events.
                text = message.get("body", b"").decode()
                if text.startswith("{"):
                    yield _parsed(text)
                    return
                for event in text.removesuffix(END_OF_STREAM).split("\n\n"):
                    if event.startswith("data: "):
                        yield _parsed(event.removeprefix("data: "))
                if text.endswith(END_OF_STREAM):
                    return
    raise EngineError(REPLICA_LOST.message)


class Endpoint:
    """The base class of both deployments. A handle's call goes through the same ASGI application as an HTTP request.

    It is not a `serve.ingress`, because an application may have only one, and that may be the user's deployment.
    """

    _app: ASGIApp

    def _answer(self, request: RelayedRequest) -> Batches:
        return answer(self._app, request)

    async def _call(self, route: str, request: Any, is_streamed: bool, session_id: str) -> Any:
        fields = _fields(request)
        scope = {
            "type": "http",
            "method": "POST",
            "path": route,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            NEEDS_NO_KEY: True,  # Whoever holds a handle can already run any code on the cluster.
            AFFINITY: affinity_of(request, session_id),
        }
        contents = _contents(self._answer(RelayedRequest(scope, _body(fields))))
        if is_streamed or fields.get("stream"):
            return contents
        [whole] = [content async for content in contents]
        return whole

    async def chat(self, request: Any, *, _is_streamed: bool = False, _session_id: str = "") -> Any:
        """Answers the fields of /v1/chat/completions, given as a dict or a pydantic object, with OpenAI's as a dict.

        A request with `"stream": True` needs a handle with `stream=True`, and yields the chunks. On such a handle,
        any other request yields its one response. The router adds the other arguments.
        """
        return await self._call("/v1/chat/completions", request, _is_streamed, _session_id)

    async def completions(self, request: Any, *, _is_streamed: bool = False, _session_id: str = "") -> Any:
        """Does for /v1/completions what `chat` does."""
        return await self._call("/v1/completions", request, _is_streamed, _session_id)

    async def __call__(self, request: Any, **options: Any) -> Any:
        """Answers an HTTP request, or a handle's call that names no method."""
        if isinstance(request, Request):
            return _Delegated(self._app)
        return await (self.chat if "messages" in _fields(request) else self.completions)(request, **options)
