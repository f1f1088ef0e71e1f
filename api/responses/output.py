"""Writes the blocks of a chat answer as output items, with the events that build each item up."""

import uuid
from collections.abc import Iterator

from ..openai.blocks import BlockDelta, BlockStart
from .items import Json


class OutputItem:
    """One item, from its start to its end. Its events have no sequence numbers yet.

    `function` has a call's `namespace` and its `name` within that, if it has a namespace.
    """

    def __init__(self, block: BlockStart, index: int, function: Json | None = None) -> None:
        self._block = block
        self._function = function or {"name": block.name}
        self._index = index
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        self._id = f"{prefix}_{uuid.uuid4().hex}"
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._status = "in_progress"

    @property
    def is_reasoning(self) -> bool:
        return self._block.kind == "reasoning"

    @property
    def text(self) -> str:
        """The text so far, or a call's arguments."""
        return "".join(self._pieces)

    def _part(self) -> Json:
        if self.is_reasoning:
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": [*self._logprobs]}

    def as_json(self, with_part: bool = True) -> Json:
        heading = {"id": self._id, "status": self._status}
        if self._block.kind == "call":
            call = {"call_id": self._block.call_id, **self._function, "arguments": self.text}
            return {"type": "function_call", **heading, **call}
        content = [self._part()] if with_part else []
        if self.is_reasoning:
            return {"type": "reasoning", **heading, "summary": [], "content": content}
        return {"type": "message", **heading, "role": "assistant", "content": content}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {} if self._block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._index, **place, **fields}

    def start(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.as_json(with_part=False)}
        if self._block.kind != "call":
            yield self._event("content_part.added", part=self._part())

    def extend(self, delta: BlockDelta) -> Json:
        self._pieces.append(delta.text)
        self._logprobs += delta.logprobs
        if self._block.kind == "text":
            return self._event("output_text.delta", delta=delta.text, logprobs=[*delta.logprobs])
        name = "reasoning_text" if self.is_reasoning else "function_call_arguments"
        return self._event(f"{name}.delta", delta=delta.text)

    def stop(self, is_cut: bool) -> Iterator[Json]:
        self._status = "incomplete" if is_cut else "completed"
        if self._block.kind == "call":
            yield self._event("function_call_arguments.done", name=self._function["name"], arguments=self.text)
        else:
            if self.is_reasoning:
                yield self._event("reasoning_text.done", text=self.text)
            else:
                yield self._event("output_text.done", text=self.text, logprobs=self._logprobs)
            yield self._event("content_part.done", part=self._part())
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.as_json()}
