"""Writes a chat answer as a response object, whole or as a stream of events."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import cached_property

from ...core.errors import OutriderError
from ..openai.blocks import BlockDelta, BlockEvent, BlockStart, BlockStop, Finish, Started, read_blocks
from ..openai.errors import to_api_error
from ..openai.response import Observer, ResponseBuilder
from .errors import failure
from .items import Json
from .output import OutputItem
from .protocol import ResponsesBody
from .tools import namespaced_functions

Save = Callable[[Json], Awaitable[bool]]
"""Stores a response object, and returns whether it was kept."""


class ResponseWriter:
    """The `Translation` of one request. It saves the response before the client can learn that it has ended."""

    def __init__(self, body: ResponsesBody, save: Save | None = None) -> None:
        self.id = body.request_id or f"resp_{uuid.uuid4().hex}"
        self.is_ending = False  # True once nothing is left to generate.
        self._body = body
        self._save = save
        self._created_at = int(time.time())
        self._items: list[OutputItem] = []
        self._has_started = False
        self._finish_reason = ""

    @cached_property
    def _namespaced(self) -> dict[str, Json]:
        return namespaced_functions(self._body.tools)

    def _object(self, chat: ResponseBuilder, status: str) -> Json:
        sampling = chat.prepared[0].request.sampling  # It has the model's defaults.
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": chat.model,
            "output": [item.as_json() for item in self._items],
            "usage": None,
            "store": self._save is not None,
            "temperature": sampling.temperature if self._body.temperature is None else self._body.temperature,
            "top_p": sampling.top_p if self._body.top_p is None else self._body.top_p,
            **self._body.repeated_fields(),
        }

    async def _usage(self, chat: ResponseBuilder) -> Json:
        usage = chat.usage()
        reasoning = "".join(item.text for item in self._items if item.is_reasoning)
        # The parsers work on text, so they do not know which tokens the reasoning came from.
        num_reasoning_tokens = await asyncio.to_thread(chat.count_tokens, reasoning) if reasoning else 0
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(num_reasoning_tokens, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }

    async def _last_event(self, chat: ResponseBuilder, status: str, **fields: object) -> Json:
        self.is_ending = True
        response = self._object(chat, status) | {"usage": await self._usage(chat)} | fields
        if self._save is not None:
            response["store"] = await self._save(response)
        return {"type": f"response.{status}", "response": response}

    def _translate(self, chat: ResponseBuilder, event: BlockEvent) -> Iterator[Json]:
        match event:
            case Started():
                if not self._has_started:
                    self._has_started = True
                    yield {"type": "response.created", "response": self._object(chat, "in_progress")}
                yield {"type": "response.in_progress", "response": self._object(chat, "in_progress")}
            case BlockStart():
                self._items.append(OutputItem(event, len(self._items), self._namespaced.get(event.name)))
                yield from self._items[-1].start()
            case BlockDelta():
                yield self._items[-1].extend(event)
            case BlockStop():
                yield from self._items[-1].stop(event.is_cut)
            case Finish():
                self._finish_reason = event.finish_reason
                if not self._items:  # An empty answer is still a message, as it is in a chat.
                    yield from self._translate(chat, BlockStart("text"))
                    yield from self._items[-1].stop(is_cut=event.finish_reason != "stop")

    async def _events(self, chat: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[Json, None]:
        chat.rename(self.id)
        if self._body.background and self._save is not None:  # The client does not wait for the first token.
            await self._save(self._object(chat, "in_progress"))
            self._has_started = True
            yield {"type": "response.created", "response": self._object(chat, "queued")}
            yield {"type": "response.queued", "response": self._object(chat, "queued")}
        try:
            async with aclosing(read_blocks(chat, observe)) as blocks:
                async for block_event in blocks:
                    for event in self._translate(chat, block_event):
                        yield event
        except OutriderError as error:
            if self._has_started:
                yield await self._last_event(chat, "failed", error=failure(to_api_error(error)))
            raise
        if self._finish_reason in ("stop", "tool_calls"):
            yield await self._last_event(chat, "completed")
        else:  # The API has no word for an abort, or for an end because the text repeated itself.
            reason = "max_output_tokens" if self._finish_reason == "length" else None
            yield await self._last_event(chat, "incomplete", incomplete_details={"reason": reason})

    async def chunks(self, response: ResponseBuilder, observe: Observer | None) -> AsyncGenerator[Json, None]:
        numbers = itertools.count()
        async with aclosing(self._events(response, observe)) as events:
            async for event in events:
                yield event | {"sequence_number": next(numbers)}

    async def whole(self, response: ResponseBuilder, observe: Observer | None) -> Json:
        events = [event async for event in self._events(response, observe)]
        return dict(events[-1]["response"])
