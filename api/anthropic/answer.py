"""Writes a chat answer as an Anthropic message, or as the events of its stream."""

import json
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from ..openai.blocks import BlockDelta, BlockEvent, BlockStart, BlockStop, Finish, Started, read_blocks
from ..openai.response import Observer, ResponseBuilder
from .protocol import MessagesBody
from .signatures import signature_for

Json = dict[str, Any]

# After pause_turn, a client sends the answer back to have it continued. That suits a request which the engine aborted.
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}


def _whole_or_cut_json(text: str) -> Any:
    """Parses JSON that may end early. A partial parse alone would also drop, unnoticed, all that follows a slip."""
    try:
        return from_json(text)
    except ValueError as error:
        if not str(error).startswith("EOF"):
            raise
    return from_json(text, allow_partial=True)


def tool_input(arguments: str) -> Json:
    """Returns a call's arguments as the object that a tool_use block must have.

    Arguments that were cut keep their whole members. Any other text that is no object is kept under INVALID_JSON.
    """
    try:
        value = _whole_or_cut_json(arguments or "{}")
        json.dumps(value, allow_nan=False)  # This raises for a number that a response could not hold.
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}


def _usage(response: ResponseBuilder) -> Json:
    """Returns the usage. Anthropic's `input_tokens` leaves out the cached ones, so the three add up to the prompt."""
    usage = response.usage()
    num_cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }


def _ending(finish: Finish) -> Json:
    if isinstance(finish.stop_reason, str) and finish.finish_reason in ("stop", "tool_calls"):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_reason}
    return {"stop_reason": _STOP_REASONS[finish.finish_reason], "stop_sequence": None}


class _Block:
    """One content block. `is_held` keeps its text out of the stream until the block has ended."""

    def __init__(self, start: BlockStart, is_held: bool) -> None:
        self._start = start
        self._is_held = is_held
        self._pieces: list[str] = []

    def content(self) -> Json:
        """Returns the block with all the text that has been added."""
        text = "".join(self._pieces)
        if self._start.kind == "call":
            return {"type": "tool_use", "id": self._start.call_id, "name": self._start.name, "input": tool_input(text)}
        if self._start.kind == "text":
            return {"type": "text", "text": text}
        signature = signature_for(text if self._is_held else "") if text else ""
        return {"type": "thinking", "thinking": "" if self._is_held else text, "signature": signature}

    def add(self, text: str) -> Json | None:
        """Adds text, and returns its delta unless the block is held."""
        self._pieces.append(text)
        if self._is_held:
            return None
        if self._start.kind == "call":
            return {"type": "input_json_delta", "partial_json": text}
        if self._start.kind == "text":
            return {"type": "text_delta", "text": text}
        return {"type": "thinking_delta", "thinking": text}

    def last_delta(self) -> Json | None:
        if self._start.kind == "reasoning":
            return {"type": "signature_delta", "signature": self.content()["signature"]}
        if self._is_held:
            return {"type": "input_json_delta", "partial_json": json.dumps(self.content()["input"], ensure_ascii=False)}
        return None


class MessageWriter:
    """The `Translation` of one request to /v1/messages."""

    def __init__(self, body: MessagesBody) -> None:
        thinking = body.thinking or {}
        self._drops_reasoning = thinking.get("type") == "disabled"  # Some models reason whatever their template says.
        self._hides_reasoning = thinking.get("display") == "omitted"
        self._eager_tools = {tool["name"] for tool in body.tools if tool.get("eager_input_streaming")}
        self._blocks: list[_Block] = []
        self._open: _Block | None = None
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def _message(self, response: ResponseBuilder) -> Json:
        heading = {"id": response.id, "type": "message", "role": "assistant", "model": response.model}
        content = [block.content() for block in self._blocks]
        return heading | {"content": content, **self._ending, "usage": _usage(response)}

    def _is_held(self, start: BlockStart) -> bool:
        """A call's arguments are held unless its tool asks otherwise, since the SDK raises at JSON that is invalid."""
        if start.kind == "call":
            return start.name not in self._eager_tools
        return start.kind == "reasoning" and self._hides_reasoning

    def _delta_events(self, delta: Json | None) -> Iterator[Json]:
        if delta is not None:
            yield {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _events(self, event: BlockEvent, response: ResponseBuilder) -> Iterator[Json]:
        match event:
            case Started():
                yield {"type": "message_start", "message": self._message(response)}
            case BlockStart() if event.kind != "reasoning" or not self._drops_reasoning:
                self._open = _Block(event, self._is_held(event))
                yield {"type": "content_block_start", "index": len(self._blocks), "content_block": self._open.content()}
                self._blocks.append(self._open)
            case BlockDelta() if self._open is not None:
                yield from self._delta_events(self._open.add(event.text))
            case BlockStop() if self._open is not None:
                yield from self._delta_events(self._open.last_delta())
                yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
                self._open = None
            case Finish():
                self._ending = _ending(event)

    async def chunks(self, response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[Json, None]:
        response.rename(f"msg_{uuid.uuid4().hex}")
        async with aclosing(read_blocks(response, observe)) as source:
            async for block_event in source:
                for event in self._events(block_event, response):
                    yield event
        yield {"type": "message_delta", "delta": self._ending, "usage": _usage(response)}
        yield {"type": "message_stop"}

    async def whole(self, response: ResponseBuilder, observe: Observer | None) -> Json:
        async for _ in self.chunks(response, observe):
            pass
        return self._message(response)
