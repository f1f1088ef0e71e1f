"""Collects the parts of a chat answer, and hands them out as deltas."""

import json
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of a tool call's arguments. Only a call's first delta has its name."""

    index: int
    name: str
    arguments: str


TextKind = Literal["reasoning", "text"]


@dataclass(frozen=True, slots=True)
class TextDelta:
    kind: TextKind
    text: str


@dataclass(frozen=True, slots=True)
class MessageDelta:
    parts: list[TextDelta | CallDelta]  # They are in the order in which the model wrote them.

    def _joined(self, kind: TextKind) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, TextDelta) and part.kind == kind)

    @property
    def reasoning(self) -> str:
        return self._joined("reasoning")

    @property
    def content(self) -> str:
        return self._joined("text")

    @property
    def calls(self) -> list[CallDelta]:
        return [part for part in self.parts if isinstance(part, CallDelta)]


class _Text:
    """Text whose trailing whitespace is held back, because it is dropped if a marker follows."""

    def __init__(self) -> None:
        self.space: list[str] = []
        self.has_words = False

    def add(self, text: str) -> str:
        """Adds text, and returns what can be handed out now."""
        ready = ""
        if words := text.rstrip():
            ready = "".join([*self.space, words])
            self.space = []
            self.has_words = True
        self.space.append(text[len(words) :])
        return ready


def decoded(text: str) -> Any:
    """Returns the value of a JSON text, or None if it is not valid."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def dumped(value: Any) -> str:
    """Returns a value as JSON. A lone surrogate stays an escape, because a response could not encode it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


class Message:
    """The parts of an answer that have not been handed out yet. Calls beyond `max_calls` are left out."""

    def __init__(self, max_calls: int | None = None) -> None:
        self.num_calls = 0
        self.num_calls_read = 0  # This also counts the repeats that are left out.
        self._max_calls = max_calls
        self._reasoning = _Text()
        self._content = _Text()
        self._parts: list[tuple[TextKind | int, list[str]]] = []  # A number is a call's index.
        self._calls: dict[int, tuple[str, list[str]]] = {}  # It holds the name and new arguments, by a call's index.
        self._expected_again: set[tuple[str, str]] = set()
        self._held: tuple[str, list[str]] | None = None

    @property
    def has_answer(self) -> bool:
        return self._content.has_words or self.num_calls > 0

    def _add_text(self, kind: TextKind, text: str) -> None:
        if text:
            if not self._parts or self._parts[-1][0] != kind:
                self._parts.append((kind, []))
            self._parts[-1][1].append(text)

    def add_reasoning(self, text: str) -> None:
        self._add_text("reasoning", self._reasoning.add(text))

    def add_content(self, text: str) -> None:
        self._add_text("text", self._content.add(text))

    def open_call(self, name: str) -> None:
        self._content.space = [" "] if self._content.has_words else []  # It separates the content around the calls.
        if self._expected_again:
            self._held = (name, [])
        else:
            self._start(name, [])

    def add_arguments(self, text: str) -> None:
        if self._held is not None:
            self._held[1].append(text)
        elif text:
            if (index := self.num_calls - 1) not in self._calls:
                self._list_call(index, "", [])
            self._calls[index][1].append(text)

    def close_call(self) -> None:
        self.num_calls_read += 1
        if self._held is not None:
            name, pieces = self._held
            self._held = None
            if _identity(name, "".join(pieces)) not in self._expected_again:
                self._start(name, pieces)

    def _list_call(self, index: int, name: str, pieces: list[str]) -> None:
        self._calls[index] = (name, pieces)
        self._parts.append((index, pieces))

    def _start(self, name: str, pieces: list[str]) -> None:
        self._list_call(self.num_calls, name, pieces)
        self.num_calls += 1

    def add_call(self, name: str, arguments: str) -> None:
        self.open_call(name)
        self.add_arguments(arguments)
        self.close_call()

    def ignore_repeats(self, calls: list[CallDelta]) -> None:
        """Leaves out any later call that equals one of these. To be compared, later calls are held until they close."""
        self._expected_again |= {_identity(call.name, call.arguments) for call in calls}

    def finish(self) -> None:
        if not self.num_calls:
            self._add_text("text", "".join(self._content.space))

    def take_delta(self) -> MessageDelta:
        parts: list[TextDelta | CallDelta] = []
        for key, pieces in self._parts:
            if not isinstance(key, int):
                parts.append(TextDelta(key, "".join(pieces)))
            elif self._max_calls is None or key < self._max_calls:
                parts.append(CallDelta(key, self._calls[key][0], "".join(pieces)))
        self._parts = []
        self._calls = {}
        return MessageDelta(parts)


def _identity(name: str, arguments: str) -> tuple[str, str]:
    value = decoded(arguments)
    return name, arguments if value is None else json.dumps(value, sort_keys=True)
