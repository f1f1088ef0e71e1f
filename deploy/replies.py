"""Writes JSON responses, events and each API's errors, for the replica and for Serve's proxy."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Send

from ..api.anthropic import errors as anthropic_errors
from ..api.openai.errors import RETRY_AFTER_S, ApiError
from ..api.responses import errors as responses_errors
from ..api.responses.errors import RESPONSES_ROUTE

MESSAGES_ROUTE = "/v1/messages"
GENERATION_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/inference/v1/generate",
    RESPONSES_ROUTE,
    MESSAGES_ROUTE,
)
REPLICA_LOST = ApiError(503, "the replica that had this request was lost; send the request again")
END_OF_STREAM = "data: [DONE]\n\n"

_RETRY = {"Retry-After": str(RETRY_AFTER_S)}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


@dataclass(frozen=True, slots=True)
class WireFormat:
    """How an API writes its errors and its server-sent events."""

    error_body: Callable[[ApiError], dict[str, Any]]
    error_event: Callable[[ApiError, int], dict[str, Any]]  # It also gets the number of events that came before.
    names_events: bool  # True if each event has an `event:` line with its type, and no [DONE] ends the stream.

    def event(self, event: dict[str, Any]) -> str:
        """Formats one event. Its JSON is ASCII, since some clients split lines at characters such as U+2028."""
        name = f"event: {event['type']}\n" if self.names_events else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    @property
    def end(self) -> str:
        return "" if self.names_events else END_OF_STREAM


CHAT_FORMAT = WireFormat(ApiError.body, lambda error, _: error.body(), names_events=False)
_FORMATS: dict[str, WireFormat] = {
    MESSAGES_ROUTE: WireFormat(
        anthropic_errors.error_body, lambda error, _: anthropic_errors.error_body(error), names_events=True
    ),
    RESPONSES_ROUTE: WireFormat(ApiError.body, responses_errors.error_event, names_events=True),
}


def wire_format(path: str) -> WireFormat:
    """Returns the format for a path, which may have a route prefix before the API's route and more parts after it."""
    return next((wire for route, wire in _FORMATS.items() if f"{route}/" in f"{path}/"), CHAT_FORMAT)


def error_response(path: str, error: ApiError) -> Response:
    return json_response(wire_format(path).error_body(error), error.status)


class Reply:
    """Follows a response that another process writes, so that it can be ended with an error if that one stops."""

    def __init__(self, send: Send, path: str) -> None:
        self._send = send
        self._wire = wire_format(path)
        self._num_named_events = 0
        self._has_started = False
        self._is_event_stream = False
        self.has_ended = False

    async def send(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            content_type = Headers(raw=message["headers"]).get("content-type", "")
            self._has_started = True
            self._is_event_stream = content_type.startswith("text/event-stream")
        else:
            self.has_ended = not message.get("more_body", False)
            if self._is_event_stream and self._wire.names_events:
                self._num_named_events += message.get("body", b"").count(b"\ndata: ")

    async def fail_unless_ended(self, error: ApiError) -> None:
        """Sends the error as the response, or as a stream's last event. Half a JSON body can only be left cut off."""
        if not self._has_started:
            response = json_response(self._wire.error_body(error), error.status)
            await self.send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
            await self.send({"type": "http.response.body", "body": response.body})
        elif self._is_event_stream and not self.has_ended:
            events = self._wire.event(self._wire.error_event(error, self._num_named_events)) + self._wire.end
            await self.send({"type": "http.response.body", "body": events.encode()})
