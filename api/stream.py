"""Builds a request's output from the scheduler's updates."""

import asyncio
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from ..core.errors import OutriderError, RequestError
from ..core.messages import TokenLogprobs
from ..core.requests import Update
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from .prompts import Prepared


class Stream:
    """Holds the output so far rather than a queue, so a reader that falls behind costs nothing extra."""

    def __init__(self, prepared: Prepared, request_id: str | None, decode: Callable[[int], str]) -> None:
        self.prepared = prepared
        request = prepared.request
        self._decode = decode if request.text else lambda _: None
        samples = [CompletionOutput(index, lora_request=prepared.lora_request) for index in range(request.n)]
        for sample in samples if request.sampling.logprobs is not None else ():
            sample.logprobs, sample.cumulative_logprob = [], 0.0
        self.output = RequestOutput(
            request_id=str(request.request_id) if request_id is None else request_id,
            prompt=prepared.prompt,
            prompt_token_ids=list(request.prompt_ids),
            outputs=samples,
            metrics=RequestMetrics(arrival_time=time.time()),
            prompt_logprobs=None if request.prompt_logprobs is None else [None],
            lora_request=prepared.lora_request,
        )
        self.error: OutriderError | None = None
        self.done = asyncio.Event()
        self._changed = asyncio.Event()
        self._num_unfinished = request.n

    def _table(self, token_id: int, scores: TokenLogprobs) -> dict[int, Logprob]:
        table = {token_id: Logprob(scores.logprob, scores.rank, self._decode(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
            table.setdefault(top_id, Logprob(logprob, rank, self._decode(top_id)))
        return table

    def apply(self, update: Update) -> None:
        output, sample = self.output, self.output.outputs[update.sample_index]
        if update.sample_index == 0:
            output.num_cached_tokens = update.num_cached_tokens
        if (scored := output.prompt_logprobs) is not None:
            for scores in update.prompt_logprobs:
                scored.append(self._table(output.prompt_token_ids[len(scored)], scores))
        if update.token_ids and output.metrics.first_token_time is None:
            output.metrics.first_token_time = time.time()
        sample.token_ids += update.token_ids
        sample.text += update.text
        if sample.logprobs is not None and sample.cumulative_logprob is not None:
            for token_id, scores in zip(update.token_ids, update.logprobs, strict=True):
                sample.logprobs.append(self._table(token_id, scores))
                sample.cumulative_logprob += scores.logprob
        if update.speculation is not None:
            output.metrics.speculation += update.speculation
        if (finish := update.finish) is not None:
            sample.finish_reason, sample.stop_reason = finish.reason, finish.stop_reason
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self.end(RequestError(finish.error) if finish.error else None)
        if update.token_ids:
            self._changed.set()

    def end(self, error: OutriderError | None = None) -> None:
        """A sample that is still open counts as aborted, or as failed if there is an error."""
        if self.output.finished:
            return
        for sample in self.output.outputs:
            sample.finish_reason = sample.finish_reason or ("error" if error else "abort")
        self.error, self.output.error = error, str(error) if error else None
        self.output.finished, self.output.metrics.finished_time = True, time.time()
        self.done.set()
        self._changed.set()

    async def next_output(self) -> RequestOutput:
        """Waits for a change, and returns a copy of all the output so far."""
        await self._changed.wait()
        if not self.output.finished:
            self._changed.clear()
        if self.error is not None:
            raise self.error
        output = self.output
        samples = [replace(s, token_ids=copy(s.token_ids), logprobs=copy(s.logprobs)) for s in output.outputs]
        return replace(
            output, outputs=samples, metrics=copy(output.metrics), prompt_logprobs=copy(output.prompt_logprobs)
        )
