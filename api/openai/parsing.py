"""Splits a chat answer into reasoning, content and tool calls as it arrives.

The result does not depend on where the text was cut, so a stream adds up to the whole answer. Each generator here
yields when it needs more text.
"""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ..inputs.structured import Reasoning
from .tools import ToolUse

T = TypeVar("T")
_Reading = Generator[None, None, T]

_REASONING_FORMATS = {"qwen3": Reasoning("<think>", "</think>")}
_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_CALL_KEYS = {"arguments", "parameters", "type", "id"}  # A call may have these keys beside its name.


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str = ""

    def extend(self, text: str) -> None:
        self.arguments += text


@dataclass(slots=True)
class ParsedMessage:
    """The parts of an answer so far. Each part only grows, so its new end can be streamed."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def reasoning_after(prompt: str, parser: str | None) -> Reasoning | None:
    """Returns the markers of the reasoning that may follow this prompt, or None if there can be none.

    A chat template may open the reasoning itself, or switch it off by closing an empty one.
    """
    if parser is None or prompt.rstrip().endswith((reasoning := _REASONING_FORMATS[parser]).closer):
        return None
    return replace(reasoning, is_open=prompt.rstrip().endswith(reasoning.opener))


class _Nesting:
    """Follows JSON character by character, far enough to see where a value ends."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._is_escaped = False

    def take(self, character: str) -> None:
        if self.in_string:
            self.in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
        else:
            self.in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class MessageParser:
    """An incremental parser. Each call to `feed` extends `message`."""

    def __init__(self, reasoning: Reasoning | None, tools: ToolUse | None) -> None:
        self.message = ParsedMessage()
        self._text = ""
        self._at = 0
        self._is_complete = False
        self._space = ""  # Trailing whitespace is held back here, and dropped if a marker follows.
        self._names = {function.name for function in tools.functions} if tools else set()
        self._max_calls = None if tools is None or tools.is_parallel else 1
        self._num_calls = 0
        self._is_cut = False
        self._reading = self._read(reasoning, tools)

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text + text
        self._is_complete = is_last
        next(self._reading, None)

    def _peek(self) -> _Reading[str]:
        """Returns the next character without consuming it, or "" at the end of the answer."""
        while self._at == len(self._text) and not self._is_complete:
            yield
        return self._text[self._at : self._at + 1]

    def _skip(self, characters: str = " \t\r\n") -> _Reading[None]:
        while (character := (yield from self._peek())) and character in characters:
            self._at += 1

    def _take(self, marker: str) -> _Reading[bool]:
        """Consumes the marker if it comes next, and returns whether it did."""
        while len(self._text) - self._at < len(marker) and marker.startswith(self._text[self._at :]):
            if self._is_complete:
                return False
            yield
        if is_there := self._text.startswith(marker, self._at):
            self._at += len(marker)
        return is_there

    def _until(self, marker: str, emit: Callable[[str], None]) -> _Reading[bool]:
        """Emits the text before the marker, and returns whether the marker came. An empty marker never comes."""
        while True:
            found = self._text.find(marker[0], self._at) if marker else -1
            stop = len(self._text) if found < 0 else found
            emit(self._text[self._at : stop])
            self._at = stop
            if found < 0:
                if self._is_complete:
                    return False
                yield
            elif (yield from self._take(marker)):
                return True
            else:
                emit(marker[0])
                self._at += 1

    def _trimmed(self, text: str) -> str:
        text = self._space + text
        self._space = text[len(text.rstrip()) :]
        return text.rstrip()

    def _add_reasoning(self, text: str) -> None:
        self.message.reasoning += self._trimmed(text)

    def _add_content(self, text: str) -> None:
        self.message.content += self._trimmed(text)

    def _read(self, reasoning: Reasoning | None, tools: ToolUse | None) -> _Reading[None]:
        if reasoning is not None:
            yield from self._skip()
            if (yield from self._take(reasoning.opener)) or reasoning.is_open:
                yield from self._skip()
                yield from self._until(reasoning.closer, self._add_reasoning)
                yield from self._skip()
                self._space = ""
            else:
                self._at = 0
        if tools is not None and tools.format.is_bare:
            start = self._at
            yield from self._skip()
            if (yield from self._peek()) != "{" or not (yield from self._calls(tools)):
                self._at = start
        while (yield from self._until(tools.format.opener if tools else "", self._add_content)):
            assert tools is not None
            start = self._at
            if not (yield from self._calls(tools)):
                self._add_content(tools.format.opener)
                self._at = start
        if not self._num_calls:
            self.message.content += self._space

    def _calls(self, tools: ToolUse) -> _Reading[bool]:
        """Reads the calls after one opener, and returns whether there were any."""
        tool_format = tools.format
        num_before = self._num_calls
        yield from self._skip()
        is_list = yield from self._take("[")  # Some models put a list of calls inside the hermes tags.
        while True:
            start = self._at
            yield from self._skip(" \t\r\n,;")
            is_object = (yield from self._peek()) == "{"
            is_named = bool(tool_format.name_end) and not is_list and self._num_calls == num_before
            if not (
                yield from self._object() if is_object else self._named(tool_format.name_end if is_named else None)
            ):
                self._at = start
                break
        if self._num_calls > num_before:
            for ending in ("]" * is_list, tool_format.closer, ""):
                yield from self._skip()
                yield from self._take(ending)
            self._space = " " * bool(self.message.content)  # It separates the content before and after the calls.
        return self._num_calls > num_before or self._is_cut

    def _open_call(self, name: str) -> ToolCall:
        """Starts a call. One beyond the allowed number is still parsed, but is left out of the message."""
        call = ToolCall(name)
        self._num_calls = self._num_calls + 1
        if len(self.message.calls) != self._max_calls:
            self.message.calls.append(call)
        return call

    def _value(self, nesting: _Nesting, depth: int, emit: Callable[[str], None] | None = None) -> _Reading[None]:
        """Reads JSON until the nesting has fallen to `depth`."""
        while (yield from self._peek()):
            start = self._at
            while self._at < len(self._text) and (self._at == start or nesting.depth > depth):
                nesting.take(self._text[self._at])
                self._at += 1
            if emit is not None:
                emit(self._text[start : self._at])
            if nesting.depth <= depth:
                return

    def _named(self, name_end: str | None) -> _Reading[bool]:
        """Reads a call that is written as a name and then its arguments, and returns whether there was one."""
        if name_end is None:
            return False
        start = self._at
        while (yield from self._peek()) and any(n.startswith(self._text[start : self._at + 1]) for n in self._names):
            self._at += 1
        name = self._text[start : self._at]
        yield from self._take(name_end)
        if name not in self._names or (yield from self._peek()) != "{":
            return False
        yield from self._value(_Nesting(), 0, self._open_call(name).extend)
        return True

    def _object(self) -> _Reading[bool]:
        """Reads a call that is written as a JSON object, and returns whether there was one.

        If the name comes first, the arguments are streamed as they arrive. Any other call is held until it is complete.
        """
        start = self._at
        nesting = _Nesting()
        while (character := (yield from self._peek())) and (self._at == start or nesting.depth):
            is_inner = character == "{" and nesting.depth == 1 and not nesting.in_string
            head = _CALL_HEAD.fullmatch(self._text, start, self._at) if is_inner else None
            if head and (name := _decoded(head[1])) in self._names:
                yield from self._value(nesting, 1, self._open_call(name).extend)
                yield from self._value(nesting, 0)
                return True
            nesting.take(character)
            self._at += 1
        if nesting.depth and self._num_calls:  # A further call was cut off before its arguments.
            self._is_cut = True
            return True
        match _decoded(self._text[start : self._at]):
            case {"name": str(name), **rest} if name in self._names and rest.keys() <= _CALL_KEYS:
                arguments = rest.get("arguments", rest.get("parameters")) or {}
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                self._open_call(name).extend(text)
                return True
        return False
