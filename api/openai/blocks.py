"""Reads a chat answer as a sequence of blocks, which is the form that the Responses API and Anthropic's give it.

A block is reasoning, text or one tool call. At most one is open at a time, and none is opened without content.
"""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import ValidationError

from .errors import ApiError, to_api_error
from .parsing.message import TextDelta
from .protocol import ChatBody
from .response import Observer, ResponseBuilder

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(frozen=True, slots=True)
class Started:
    """The first event. It comes with the first token, so the usage has the number of cached tokens by then."""


@dataclass(frozen=True, slots=True)
class BlockStart:
    kind: BlockKind
    name: str = ""  # Only a call has a name and an id.
    call_id: str = ""


@dataclass(frozen=True, slots=True)
class BlockDelta:
    """More of the open block's text or arguments. Only a delta with log-probabilities can have an empty text."""

    text: str
    logprobs: Sequence[dict[str, Any]] = ()  # A text's delta has those of all tokens since the last such delta.


@dataclass(frozen=True, slots=True)
class BlockStop:
    is_cut: bool = False  # True if the block was open when the answer reached its limit on tokens.


@dataclass(frozen=True, slots=True)
class Finish:
    """The last event, with the chat choice's fields of the same names."""

    finish_reason: str
    stop_reason: str | int | None


BlockEvent = Started | BlockStart | BlockDelta | BlockStop | Finish


class TranslatedBody(ChatBody):
    """The chat that the server runs for another API's request. Its errors name that API's fields."""

    is_read_as_blocks: ClassVar[bool] = True
    own_names: ClassVar[dict[str, str]] = {}  # It maps a chat's field to the other API's.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            error = to_api_error(invalid)
            name = error.param or ""
            own_name = cls.own_names.get(name, name)
            raise ApiError(error.status, error.message.replace(name, own_name, 1), own_name or None) from None

    def field_names(self) -> dict[str, str]:
        own_names = self.own_names
        return own_names | {field: own_names.get(name, name) for field, name in super().field_names().items()}


class Translation(Protocol):
    """Writes a chat answer in another API's form. The request starts when either method is awaited."""

    async def whole(self, response: ResponseBuilder, observe: Observer | None) -> dict[str, Any]: ...

    def chunks(self, response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[dict[str, Any], None]: ...


class BlockReader:
    """Turns the successive deltas of one chat choice, or its whole message, into events.

    The blocks are the same however the engine's steps divide the text.
    """

    def __init__(self) -> None:
        self._has_started = False
        self._open: BlockKind | None = None
        self._logprobs: list[dict[str, Any]] = []

    def _stop(self, is_cut: bool = False) -> Iterator[BlockEvent]:
        if self._open is not None:
            self._open = None
            yield BlockStop(is_cut)

    def _start(self, block: BlockStart) -> Iterator[BlockEvent]:
        if block.kind != self._open or block.kind == "call":
            yield from self._stop()
            self._open = block.kind
            yield block

    def _text_delta(self, text: str) -> BlockDelta:
        delta = BlockDelta(text, self._logprobs)
        self._logprobs = []
        return delta

    def read(self, choice: dict[str, Any]) -> Iterator[BlockEvent]:
        if not self._has_started:
            self._has_started = True
            yield Started()
        self._logprobs += choice["logprobs"]["content"] if choice["logprobs"] else []
        for part in choice["delta" if "delta" in choice else "message"]["parts"]:
            if isinstance(part, TextDelta):
                yield from self._start(BlockStart(part.kind))
                yield self._text_delta(part.text) if part.kind == "text" else BlockDelta(part.text)
                continue
            if "id" in part:  # A call without an id continues the open one.
                yield from self._start(BlockStart("call", part["function"]["name"], part["id"]))
            if arguments := part["function"]["arguments"]:
                yield BlockDelta(arguments)
        if choice["finish_reason"] is not None:
            if self._open == "text" and self._logprobs:
                yield self._text_delta("")
            yield from self._stop(is_cut=choice["finish_reason"] not in ("stop", "tool_calls"))
            yield Finish(choice["finish_reason"], choice["stop_reason"])


async def read_blocks(response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[BlockEvent, None]:
    """Runs the request of a `TranslatedBody`. If it is not streamed, all the events come at its end."""
    reader = BlockReader()
    if not response.is_streamed:
        for event in reader.read((await response.whole(observe))["choices"][0]):
            yield event
        return
    async with aclosing(response.chunks(observe)) as chunks:
        async for chunk in chunks:
            for choice in chunk["choices"]:
                for event in reader.read(choice):
                    yield event
