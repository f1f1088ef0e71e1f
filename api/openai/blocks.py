"""Reads a chat answer as a sequence of blocks, which is the form that the Responses API and Anthropic's give it.

A block is reasoning, text or one tool call. At most one is open at a time, and none is opened without content.
"""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal, Protocol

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


class Translation(Protocol):
    """Writes a chat answer in another API's form. The request starts when either method is awaited."""

    async def whole(self, response: ResponseBuilder, observe: Observer | None) -> dict[str, Any]: ...

    def chunks(self, response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[dict[str, Any], None]: ...


class BlockReader:
    """Turns the successive deltas of one chat choice, or its whole message, into events."""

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
        message = choice["delta" if "delta" in choice else "message"]
        calls = message.get("tool_calls", [])
        self._logprobs += choice["logprobs"]["content"] if choice["logprobs"] else []
        # A call without an id continues the open one, so it precedes any text that came in the same step.
        yield from (BlockDelta(call["function"]["arguments"]) for call in calls if "id" not in call)
        if message.get("reasoning"):
            yield from self._start(BlockStart("reasoning"))
            yield BlockDelta(message["reasoning"])
        if message["content"]:
            yield from self._start(BlockStart("text"))
            yield self._text_delta(message["content"])
        for call in (call for call in calls if "id" in call):
            yield from self._start(BlockStart("call", call["function"]["name"], call["id"]))
            if arguments := call["function"]["arguments"]:
                yield BlockDelta(arguments)
        if choice["finish_reason"] is not None:
            if self._open == "text" and self._logprobs:
                yield self._text_delta("")
            yield from self._stop(is_cut=choice["finish_reason"] not in ("stop", "tool_calls"))
            yield Finish(choice["finish_reason"], choice["stop_reason"])


async def read_blocks(response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[BlockEvent, None]:
    """Runs a chat request with one choice. If it is not streamed, all the events come at its end."""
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
