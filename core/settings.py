"""A base for user-facing settings that reports mistakes in one plain sentence."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import ConfigError, OutriderError


def _is_same_word(given: str, known: str) -> bool:
    """True if one word is the other, cut short or with a slip of the keyboard."""
    shorter, longer = sorted((given, known), key=len)
    if given == known or (len(shorter) >= 3 and longer.startswith(shorter)):
        return True
    if len(given) == len(known) >= 3 and sorted(given) == sorted(known):
        return True
    if len(given) == len(known) >= 4 and sum(a != b for a, b in zip(given, known, strict=True)) == 1:
        return True
    return difflib.SequenceMatcher(None, given, known).ratio() >= 0.8


def _is_misspelling(given: str, known: str) -> bool:
    """True if two names have the same words. Names that differ in a whole word mean different things."""
    given_words, known_words = (re.findall(r"[^\W_]+", name.lower()) for name in (given, known))
    if "".join(given_words) == "".join(known_words):
        return True
    return len(given_words) == len(known_words) and all(map(_is_same_word, given_words, known_words))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, with a suggestion if it is a misspelling of a known one."""
    nearest = [other for other in difflib.get_close_matches(name, list(known), n=5) if _is_misspelling(name, other)]
    return f"unknown {kind} {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")


class Settings(BaseModel):
    """A pydantic model that raises `_error` instead of ValidationError. `_kind` is the messages' word for a field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    _error: ClassVar[type[OutriderError]] = ConfigError
    _kind: ClassVar[str] = "option"

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._error(*self._explain(error)) from None

    @classmethod
    def _explain(cls, error: ValidationError) -> tuple[str, str | None]:
        """Returns the message for the first error, and the name of its field."""
        # A misspelt name is the likeliest cause of any other error, so it goes first.
        return cls._describe(min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"))

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> tuple[str, str | None]:
        if problem["type"] == "value_error":
            cause = problem["ctx"]["error"]
            return str(cause), getattr(cause, "param", None)
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return unknown_name(cls._kind, name, cls.model_fields), name
        if problem["type"] == "unexpected_keyword_argument":
            return f"{name} has no key {problem['loc'][-1]!r}", name
        if problem["type"] == "missing":
            return f"{cls._kind} {name} is required", name
        reason = problem["msg"][0].lower() + problem["msg"][1:]
        return f"bad {cls._kind} {name}={reprlib.repr(problem['input'])}: {reason}", name
