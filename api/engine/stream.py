"""Builds a request's output from the scheduler's updates."""

import asyncio
import time
from copy import copy
from dataclasses import replace

from ...core.errors import OutriderError, RequestError
from ...core.messages import TokenLogprobs
from ...core.requests import Update
from ..inputs.prompts import Prepared
from ..outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SamplingMask


def _copied(sample: CompletionOutput) -> CompletionOutput:
    mask = sample.sampling_mask and SamplingMask(copy(sample.sampling_mask.token_ids))
    return replace(sample, token_ids=copy(sample.token_ids), logprobs=copy(sample.logprobs), sampling_mask=mask)


class Stream:
    """Holds one request's output so far. It is not a queue, so a reader that falls behind costs nothing extra."""

    def __init__(self, prepared: Prepared, handle: "RequestHandle", index: int) -> None:
        self.prepared = prepared
        self.handle = handle
        self._index = index
        handle.streams[index] = self
        request = prepared.request
        self.request_id = request.request_id
        self._decode = prepared.tokenizer_info.token_text if request.text else lambda _: None
        samples = [CompletionOutput(index, lora_request=prepared.lora_request) for index in range(request.n)]
        if request.sampling.logprobs is not None:
            for sample in samples:
                sample.logprobs = []
                sample.cumulative_logprob = 0.0
        if request.sampling.returns_mask:
            for sample in samples:
                sample.sampling_mask = SamplingMask()
        self.output = RequestOutput(
            request_id=str(request.request_id) if handle.request_id is None else handle.request_id,
            prompt=prepared.prompt,
            prompt_token_ids=list(request.prompt_ids),
            outputs=samples,
            metrics=RequestMetrics(arrival_time=time.time()),
            prompt_logprobs=None if request.prompt_logprobs is None else [None],
            lora_request=prepared.lora_request,
        )
        self.error: OutriderError | None = None
        # This is the adapter that runs the request. It is not the leased one if that was replaced during the wait.
        self.adapter_digest: str | None = None
        # If the request asked for hidden states, this holds one for each token of each sample.
        self.states: list[list[bytes]] = [[] for _ in samples]
        self._num_unfinished = request.n

    def _logprob_table(self, token_id: int, scores: TokenLogprobs) -> dict[int, Logprob]:
        table = {token_id: Logprob(scores.logprob, scores.rank, self._decode(token_id))}
        ranks = scores.top_ranks or range(1, len(scores.top_ids) + 1)
        for top_id, logprob, rank in zip(scores.top_ids, scores.top_logprobs, ranks, strict=True):
            table.setdefault(top_id, Logprob(logprob, rank, self._decode(top_id)))
        return table

    def apply(self, update: Update) -> None:
        """Adds one sample's update to the output, and wakes the reader if there is something new."""
        output = self.output
        sample = self.output.outputs[update.sample_index]
        if update.sample_index == 0:
            output.num_cached_tokens = update.num_cached_tokens
        if (scored := output.prompt_logprobs) is not None:
            for scores in update.prompt_logprobs:
                scored.append(self._logprob_table(output.prompt_token_ids[len(scored)], scores))
        if update.token_ids:
            now = output.metrics.last_token_time = time.time()
            if output.metrics.first_token_time is None:
                output.metrics.first_token_time = now
                output.metrics.first_scheduled_time = max(output.metrics.arrival_time, now - update.running_s)
        sample.token_ids += update.token_ids
        sample.text += update.text
        self.states[update.sample_index] += update.states
        if sample.logprobs is not None and sample.cumulative_logprob is not None:
            for token_id, scores in zip(update.token_ids, update.logprobs, strict=True):
                sample.logprobs.append(self._logprob_table(token_id, scores))
                sample.cumulative_logprob += scores.logprob
        if sample.sampling_mask is not None:
            sample.sampling_mask.token_ids += [list(scores.sampling_mask) for scores in update.logprobs]
        if update.speculation is not None:
            output.metrics.speculation += update.speculation
        if (finish := update.finish) is not None:
            sample.finish_reason = finish.reason
            sample.stop_reason = finish.stop_reason
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self.end(RequestError(finish.error, finish.param) if finish.error else None)
        if update.token_ids and not output.finished:
            self.handle.note_change(self._index)

    def end(self, error: OutriderError | None = None) -> None:
        """Finishes the output. A sample that is still open counts as aborted, or as failed if there is an error."""
        if self.output.finished:
            return
        for sample in self.output.outputs:
            sample.finish_reason = sample.finish_reason or ("error" if error else "abort")
        self.error = error
        self.output.error = str(error) if error else None
        self.output.finished = True
        self.output.metrics.finished_time = time.time()
        self.handle.note_change(self._index)
        del self.handle  # The cycle would keep the lease, and so an adapter's tensors, until the next full collection.

    def snapshot(self) -> RequestOutput:
        """Returns a copy of the output that later updates do not change."""
        output = self.output
        samples = [_copied(sample) for sample in output.outputs]
        scored = copy(output.prompt_logprobs)
        return replace(output, outputs=samples, metrics=copy(output.metrics), prompt_logprobs=scored)


class RequestHandle:
    """Groups the streams of one call. It exists before they do, so that the call can be aborted at any moment."""

    def __init__(self, request_id: str | None = None) -> None:
        self.request_id = request_id
        self.streams: dict[int, Stream] = {}  # The key is the prompt's index. A reader may remove a finished stream.
        self.aborted = False
        self._changed: set[int] = set()
        self.has_changes = asyncio.Event()

    def note_change(self, index: int) -> None:
        self._changed.add(index)
        self.has_changes.set()

    async def changes(self) -> list[int]:
        """Waits until some streams have grown or ended, and returns their indices."""
        await self.has_changes.wait()
        self.has_changes.clear()
        changed = self._changed
        self._changed = set()
        return sorted(changed)
