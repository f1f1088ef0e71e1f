"""Says how a request ended and which adapter it had, for the metrics and the request log."""

from dataclasses import dataclass
from typing import Any, Self

from ..api.openai.errors import to_api_error
from ..api.openai.response import ResponseBuilder
from ..core.errors import AdapterError, RequestError
from .adapter_metrics import BASE_MODEL

CLIENT_GONE = 499  # This is nginx's status for a request whose client disconnected.
_MAX_MESSAGE = 1024


@dataclass(slots=True)
class Ending:
    """A request's status, and the cause of its error. The status alone is not enough: a broken adapter gets a 400."""

    status: int = 200
    cause: str | None = None  # This is "adapter", "engine", "overload" or "request".
    message: str | None = None  # Only the first two causes have one, since a refusal may quote the request.
    has_files: bool = False  # True if the adapter could not be loaded, but is known to lie under lora_root.

    @classmethod
    def of_status(cls, status: int) -> Self:
        return cls(status, "overload" if status == 429 else "engine" if status >= 500 else "request")

    @classmethod
    def of(cls, error: BaseException, response: ResponseBuilder | None) -> Self:
        """`response` is None if the request failed before it was prepared."""
        if not isinstance(error, Exception):
            return cls(CLIENT_GONE)
        answer = to_api_error(error)
        if isinstance(error, AdapterError):
            return cls(answer.status, "adapter", answer.message)
        # The scheduler names a field if the request is at fault, as it is with a bad grammar.
        has_failed_in_engine = response is not None and isinstance(error, RequestError) and error.param is None
        if has_failed_in_engine or answer.status >= 500:
            return cls(answer.status, "engine", answer.message)
        return cls.of_status(answer.status)

    def log_fields(self) -> dict[str, Any]:
        fields = {"cause": self.cause, "error": self.message and self.message[:_MAX_MESSAGE]}
        return {key: value for key, value in fields.items() if value is not None}


@dataclass(frozen=True, slots=True)
class ServedBy:
    """A request's value of the label `adapter`. If that is an adapter, it also has its name and its digest."""

    label: str
    adapter: str | None = None
    digest: str | None = None

    @classmethod
    def of(cls, response: ResponseBuilder) -> Self:
        if (lease := response.prepared[0].lease) is None:
            return cls(BASE_MODEL)
        # An adapter that was replaced while the request waited may have answered in place of the leased one.
        digest = next(map(response.adapter_digest, response.outputs), None) or lease.registration.digest
        return cls(lease.lora_request.lora_name, lease.lora_request.lora_name, digest)

    def log_fields(self) -> dict[str, Any]:
        return {"adapter": self.adapter, "version": self.digest}
