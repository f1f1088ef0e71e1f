"""The form that an answer must take."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from .errors import RequestError
from .limits import Items

_FORMS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Constrains an answer. Exactly one of the first five fields is given, as docs/structured.md describes."""

    __pydantic_config__ = ConfigDict(revalidate_instances="always")

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in _FORMS if (value := getattr(self, name)) is not None and value is not False]
        if len(given) != 1:
            message = (
                f"structured_outputs takes exactly one of {', '.join(_FORMS)}; it has {', '.join(given) or 'none'}"
            )
            raise RequestError(message, "structured_outputs")
        if self.choice == []:
            raise RequestError("structured_outputs' choice must not be empty", "structured_outputs")
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise RequestError("whitespace_pattern contradicts disable_any_whitespace", "structured_outputs")

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)
