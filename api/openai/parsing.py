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
_CALL_KEYS = {"arguments", "parameters", "type", "id"}  # beside the name


@dataclass(slots=True)
class Call:
    name: str
    arguments: str = ""

    def extend(self, text: str) -> None:
        self.arguments += text


@dataclass(slots=True)
class Message:
    """Each part only grows."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


def reasoning_after(prompt: str, parser: str | None) -> Reasoning | None:
    """A template may open the reasoning itself, or close an empty one to switch it off."""
    if parser is None or prompt.rstrip().endswith((reasoning := _REASONING_FORMATS[parser]).closer):
        return None
    return replace(reasoning, is_open=prompt.rstrip().endswith(reasoning.opener))


class _Nesting:
    """Follows JSON character by character, far enough to see where a value ends."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._is_escaped = 0, False, False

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
    def __init__(self, reasoning: Reasoning | None, tools: ToolUse | None) -> None:
        self.message = Message()
        self._text, self._at, self._is_whole = "", 0, False
        self._space = ""  # at the end of a part so far; it is dropped if a marker follows
        self._names = {function.name for function in tools.functions} if tools else set()
        self._max_calls = None if tools is None or tools.is_parallel else 1
        self._num_calls, self._is_cut = 0, False
        self._reading = self._read(reasoning, tools)

    def feed(self, text: str, is_last: bool) -> None:
        self._text, self._is_whole = self._text + text, is_last
        next(self._reading, None)

    def _peek(self) -> _Reading[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._text[self._at : self._at + 1]

    def _skip(self, characters: str = " \t\r\n") -> _Reading[None]:
        while (character := (yield from self._peek())) and character in characters:
            self._at += 1

    def _take(self, marker: str) -> _Reading[bool]:
        while len(self._text) - self._at < len(marker) and marker.startswith(self._text[self._at :]):
            if self._is_whole:
                return False
            yield
        if is_there := self._text.startswith(marker, self._at):
            self._at += len(marker)
        return is_there

    def _until(self, marker: str, emit: Callable[[str], None]) -> _Reading[bool]:
        """Passes on the text before the marker, and returns whether that came. An empty one never does."""
        while True:
            found = self._text.find(marker[0], self._at) if marker else -1
            stop = len(self._text) if found < 0 else found
            emit(self._text[self._at : stop])
            self._at = stop
            if found < 0:
                if self._is_whole:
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
        """Reads those after one opener, and returns whether there were any."""
        own, before = tools.format, self._num_calls
        yield from self._skip()
        is_list = yield from self._take("[")  # some models that write the hermes tags put a list in them
        while True:
            start = self._at
            yield from self._skip(" \t\r\n,;")
            is_object = (yield from self._peek()) == "{"
            is_named = bool(own.name_end) and not is_list and self._num_calls == before
            if not (yield from self._object() if is_object else self._named(own.name_end if is_named else None)):
                self._at = start
                break
        if self._num_calls > before:
            for ending in ("]" * is_list, own.closer, ""):
                yield from self._skip()
                yield from self._take(ending)
            self._space = " " * bool(self.message.content)  # between the texts on either side
        return self._num_calls > before or self._is_cut

    def _open_call(self, name: str) -> Call:
        call, self._num_calls = Call(name), self._num_calls + 1
        if len(self.message.calls) != self._max_calls:
            self.message.calls.append(call)
        return call

    def _value(self, nesting: _Nesting, depth: int, emit: Callable[[str], None] | None = None) -> _Reading[None]:
        """Reads on until the nesting falls to that depth."""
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
        """Arguments that follow the name are passed on as they come. Any other call waits until it is whole."""
        start, nesting = self._at, _Nesting()
        while (character := (yield from self._peek())) and (self._at == start or nesting.depth):
            is_inner = character == "{" and nesting.depth == 1 and not nesting.in_string
            head = _CALL_HEAD.fullmatch(self._text, start, self._at) if is_inner else None
            if head and (name := _decoded(head[1])) in self._names:
                yield from self._value(nesting, 1, self._open_call(name).extend)
                yield from self._value(nesting, 0)
                return True
            nesting.take(character)
            self._at += 1
        if nesting.depth and self._num_calls:  # a further call, cut off before its arguments
            self._is_cut = True
            return True
        match _decoded(self._text[start : self._at]):
            case {"name": str(name), **rest} if name in self._names and rest.keys() <= _CALL_KEYS:
                arguments = rest.get("arguments", rest.get("parameters")) or {}
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                self._open_call(name).extend(text)
                return True
        return False
