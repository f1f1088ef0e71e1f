"""Writes JSON responses and OpenAI's errors, for the replica and for Serve's proxy."""

import json
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Send

from ..api.openai.errors import RETRY_AFTER_S, ApiError

GENERATION_ROUTES = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
REPLICA_LOST = ApiError(503, "the replica that had this request was lost; send the request again")
END_OF_STREAM = "data: [DONE]\n\n"

_RETRY = {"Retry-After": str(RETRY_AFTER_S)}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


def format_event(event: dict[str, Any]) -> str:
    """Formats one server-sent event. Its JSON is ASCII, since some clients split lines at characters such as U+2028."""
    return f"data: {json.dumps(event)}\n\n"


class Reply:
    """Follows a response that another process writes, so that it can be ended with an error if that one stops."""

    def __init__(self, send: Send) -> None:
        self._send = send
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

    async def fail_unless_ended(self, error: ApiError) -> None:
        """Sends the error as the response, or as a stream's last event. Half a JSON body can only be left cut off."""
        if not self._has_started:
            response = json_response(error.body(), error.status)
            await self.send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
            await self.send({"type": "http.response.body", "body": response.body})
        elif self._is_event_stream and not self.has_ended:
            events = format_event(error.body()) + END_OF_STREAM
            await self.send({"type": "http.response.body", "body": events.encode()})
