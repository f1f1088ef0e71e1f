"""Writes errors in Anthropic's shape. Serve's proxy imports this module, so it must stay light."""

from typing import Any

from ..openai.errors import ApiError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> dict[str, Any]:
    """Returns a response's body, or a stream's last event. The shape has no `param`, so the message names the field."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    names_field = error.param is None or error.param in error.message
    message = error.message if names_field else f"{error.param}: {error.message}"
    # The SDK's tool runner asks for a thread. At this code, it sends the whole conversation instead.
    details = {"details": {"error_code": "thread_unsupported_request"}} if error.param == "thread" else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def refusal(place: str, problem: str) -> ApiError:
    """Returns the 400 for a part of the body, such as `messages[2].content[0]`."""
    return ApiError(400, f"{place}: {problem}")
