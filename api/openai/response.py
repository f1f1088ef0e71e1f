"""Runs the engine requests of one OpenAI request, and writes its response."""

import asyncio
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from ...core.stats import PREDICTION
from ..engine.frontend import Frontend
from ..engine.stream import RequestHandle
from ..inputs.prompts import Prepared
from ..outputs import RequestOutput
from .choices import ChoiceProgress, ChoiceWriter
from .protocol import naming_fields

Observer = Callable[[RequestOutput | None, RequestOutput], None]
"""A callback that receives a prompt's previous and new output whenever that has grown."""


class ResponseBuilder:
    """Produces one response, either whole or as a stream of chunks. The requests start when one of those is awaited."""

    def __init__(
        self,
        frontend: Frontend,
        model: str,
        prepared: list[Prepared],
        writer: ChoiceWriter,
        queue_timeout_s: float | None,
    ) -> None:
        self.id = f"{writer.id_prefix}-{writer.body.request_id or uuid.uuid4().hex}"
        self.model = model
        self.prepared = prepared
        self.is_streamed = writer.body.stream
        self._queue_timeout_s = queue_timeout_s
        self.outputs: dict[int, RequestOutput] = {}  # It holds each prompt's latest output.
        self.num_finished = 0  # This counts prompts, not samples.
        self.on_prompt_end: Callable[[], None] = lambda: None
        self._frontend = frontend
        self._handle = RequestHandle(self.id)
        self._writer = writer
        self._created = int(time.time())
        self._sent: defaultdict[int, ChoiceProgress] = defaultdict(ChoiceProgress)
        # A stream may give the usage in every chunk, so `usage` counts only the outputs that have grown.
        self._totals = Counter(prompt=sum(len(item.request.prompt_ids) for item in prepared))
        self._counted: dict[int, dict[str, int]] = {}
        self._grown: set[int] = set()

    def rename(self, response_id: str) -> None:
        """Takes another API's id, under which the request is then logged and can be aborted. It must not have begun."""
        self.id = self._handle.request_id = response_id

    async def _progress(self, observe: Observer | None) -> AsyncGenerator[int, None]:
        """Yields the index of each prompt whose output has grown. Closing it aborts the unfinished requests."""
        async with aclosing(self._frontend.outputs(self.prepared, self._handle, self._queue_timeout_s)) as outputs:
            with naming_fields(self._writer.body):
                async for number, output in outputs:
                    if observe is not None:
                        observe(self.outputs.get(number), output)
                    self.outputs[number] = output
                    self._grown.add(number)
                    if output.finished:
                        self.num_finished += 1
                        self.on_prompt_end()
                    yield number

    def adapter_digest(self, number: int) -> str | None:
        """Returns the digest of the adapter that wrote a prompt's output, or None for the base model."""
        return self._handle.streams[number].adapter_digest

    def count_tokens(self, text: str) -> int:
        """Returns the length of a text under the tokenizer of the request's model or adapter."""
        return self._writer.count_tokens(text)

    def _choices(self, number: int) -> list[dict[str, Any]]:
        output = self.outputs[number]
        first = number * len(output.outputs)
        written = (self._writer.write(i, output, s, self._sent[i]) for i, s in enumerate(output.outputs, first))
        return [choice for choice in written if choice is not None]

    def _counts(self, output: RequestOutput) -> dict[str, int]:
        predicted = output.metrics.speculation.of_source(PREDICTION)
        return {
            "completion": sum(map(self._writer.num_tokens, output.outputs)),
            "cached": output.num_cached_tokens,
            "accepted": predicted.num_accepted_tokens,
            "rejected": predicted.num_draft_tokens - predicted.num_accepted_tokens,
        }

    def usage(self) -> dict[str, Any]:
        totals = self._totals
        while self._grown:
            number = self._grown.pop()
            totals.subtract(self._counted.get(number))
            self._counted[number] = self._counts(self.outputs[number])
            totals.update(self._counted[number])
        usage: dict[str, Any] = {
            "prompt_tokens": totals["prompt"],
            "completion_tokens": totals["completion"],
            "total_tokens": totals["prompt"] + totals["completion"],
            "prompt_tokens_details": {"cached_tokens": totals["cached"]},
        }
        if self._writer.body.prediction is not None:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": totals["accepted"],
                "rejected_prediction_tokens": totals["rejected"],
            }
        return usage

    def _envelope(self, choices: list[dict[str, Any]], is_chunk: bool) -> dict[str, Any]:
        heading = self._writer.heading(self.id, is_chunk)
        return heading | {"created": self._created, "model": self.model, "choices": choices}

    async def whole(self, observe: Observer | None = None) -> dict[str, Any]:
        """Returns the body of a non-streamed response."""
        async for _ in self._progress(observe):
            pass

        def write() -> dict[str, Any]:
            choices = [choice for number in sorted(self.outputs) for choice in self._choices(number)]
            answer = self._envelope(choices, is_chunk=False)
            return answer | {"usage": self.usage()} | self._writer.top_level(self.outputs[0])

        return await asyncio.to_thread(write)  # An echoed prompt's log-probabilities take a while to write.

    async def chunks(self, observe: Observer | None = None) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the chunks of a streamed response."""
        options = self._writer.body.stream_options
        with_usage = options is not None and options.include_usage
        is_first = True
        async with aclosing(self._progress(observe)) as progress:
            async for number in progress:
                for choice in self._choices(number):
                    chunk = self._envelope([choice], is_chunk=True)
                    if is_first:
                        chunk = chunk | self._writer.top_level(self.outputs[number])
                        is_first = False
                    if options is not None and with_usage:
                        chunk["usage"] = self.usage() if options.continuous_usage_stats else None
                    yield chunk
        if with_usage:
            yield self._envelope([], is_chunk=True) | {"usage": self.usage()}
