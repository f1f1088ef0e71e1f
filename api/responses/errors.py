"""The errors of the Responses API. Serve's proxy imports this module, so it stays light."""

from typing import Any

from ..openai.errors import ApiError

RESPONSES_ROUTE = "/v1/responses"


def unsupported(what: str, field: str, advice: str = "") -> ApiError:
    return ApiError(400, f"{what} is not supported" + (f"; {advice}" if advice else ""), field)


def quoted(name: Any) -> str:
    """Returns a client's word for a message, in quotes and of a bounded length."""
    return repr(str(name)[:64])


def failure(error: ApiError) -> dict[str, Any]:
    """Returns the `error` field of a response that has failed."""
    code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if error.status < 500 else "server_error"
    return {"code": code, "message": error.message}


def error_event(error: ApiError, sequence_number: int) -> dict[str, Any]:
    """Returns a stream's last event. It also has the key `error`, since that makes OpenAI's clients raise."""
    return {"type": "error", "sequence_number": sequence_number, "param": error.param} | failure(error) | error.body()
