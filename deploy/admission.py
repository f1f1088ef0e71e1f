"""Admission control for one Serve replica, with the metrics and the log line of each request that it admits."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from ..api.openai.errors import ApiError
from ..api.openai.protocol import ChatBody, CompletionBody
from ..api.openai.response import ResponseBuilder
from ..api.openai.service import Service
from ..api.outputs import RequestOutput
from ..api.recording.recorder import Recorder
from ..api.timed_calls import TimedCalls
from ..core.errors import AdapterError, EngineError, StorageError
from ..core.heaps import trim_heaps
from ..core.service_options import ServerOptions
from .adapter_metrics import BASE_MODEL, UNKNOWN_MODEL, AdapterMetrics, adapter_exposition
from .logs import RequestLog
from .metrics import Metrics, merge
from .outcome import CLIENT_GONE, Ending, ServedBy
from .router import Holdings

logger = logging.getLogger(__name__)

_PUBLISH_EVERY_S = 1.0
_STALE_AFTER_S = 30.0  # Published metrics expire, because a killed replica cannot delete its own.


def _shortened(model: str | None) -> str | None:
    """Cuts the name that a client sent to a length that suits a log line."""
    return model and model[:256]


def _exposition(entries: list[dict[str, Any]]) -> bytes:
    """Writes the body of /metrics. During a rollout, an older release's entry has no counts by adapter."""
    by_adapter = adapter_exposition(entry["adapters"] for entry in entries if "adapters" in entry)
    return merge(entry["text"] for entry in entries) + by_adapter


class Admission:
    """Limits a replica's open requests, logs and records each of them, and publishes the replica's metrics.

    Serve routes a scrape of /metrics to any one replica. So each replica writes its metrics to `published`, a mapping
    that all replicas share, under the name `engine`.
    """

    def __init__(
        self,
        service: Service,
        options: ServerOptions,
        engine: str,
        published: MutableMapping[str, str],
        log: RequestLog | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self._recorder = recorder
        self._request_log = log or RequestLog()
        self._service = service
        self._options = options
        self._engine = engine
        self._published = published
        self._calls = TimedCalls("the replicas' metrics")
        num_slots = options.max_loras if options.enable_lora else 0
        self.metrics = Metrics(options.base_names[0], engine, num_slots)
        initial = [module.name for module in options.lora_modules]
        self._adapter_metrics = AdapterMetrics(options.base_names[0], engine, options.max_adapter_labels, initial)
        self.holdings = Holdings(num_slots)
        self.num_sequences = 0  # This many ran or waited in the engine when its statistics were last read.
        self._num_open_prompts = 0  # A completion request may hold many prompts, and each one counts.
        self._needs_trim = False  # True if a request has ended since the heaps were last trimmed.
        self._open_responses: set[ResponseBuilder] = set()
        self._refresh_lock = asyncio.Lock()

    @property
    def room(self) -> int:
        """How many more prompts make the replica full. It takes a request of any size while this is positive."""
        return self._options.max_num_seqs + self._options.queue_limit - self._num_open_prompts

    def routing_stats(self) -> dict[str, Any]:
        return self.holdings.as_stats(self._num_open_prompts, self._options.max_num_seqs, self._options.base_names)

    def _end_prompt(self) -> None:
        self._num_open_prompts -= 1

    @asynccontextmanager
    async def admit(self, route: str, body: CompletionBody | ChatBody) -> AsyncIterator[ResponseBuilder]:
        """Checks and prepares a request, and counts it as open within the context. A full queue raises a 429."""
        started = time.monotonic()
        response = None
        ending = Ending()
        is_full = self.room <= 0
        num_prompts = len(body.prompts()) if isinstance(body, CompletionBody) else 1
        self._num_open_prompts += 0 if is_full else num_prompts
        try:
            if is_full:
                raise ApiError(429, f"the queue is full (max_queued_requests={self._options.queue_limit})")
            response = await self._service.prepare(body, self._options.queue_timeout_s)
            self._open_responses.add(response)
            if response.prepared[0].lora_request:
                self.holdings.add_adapter(response.model, time.time())
            response.on_prompt_end = self._end_prompt
            yield response
        except BaseException as error:
            ending = Ending.of(error, response)
            if isinstance(error, StorageError):  # While the storage is away, an invented name gets this error too.
                self.metrics.count_storage_failure()
            elif isinstance(error, AdapterError) and response is None and body.model:
                ending.has_files = await self._service.served_models.has_files(body.model)
            raise
        finally:
            self._num_open_prompts -= 0 if is_full else num_prompts - (response.num_finished if response else 0)
            self._needs_trim = True
            if response is not None:
                self._open_responses.remove(response)
                if self._recorder is not None:
                    for number, output in response.outputs.items():
                        self._recorder.add(response.prepared[number], output, response.adapter_digest(number))
            self._record(route, body, response, ending, time.monotonic() - started)

    def observe(self, previous: RequestOutput | None, output: RequestOutput) -> None:
        """Records a request's new output in the metrics."""
        self.metrics.observe(previous, output)
        self._adapter_metrics.observe(previous, output)

    def _served_by(self, model: str | None, has_files: bool = False) -> ServedBy:
        """Looks up the `model` of a request that was refused before it got an adapter."""
        if not model or model in self._options.base_names:
            return ServedBy(BASE_MODEL)
        if registration := self._service.served_models.last_seen(model):
            return ServedBy(model, model, registration.digest)
        return ServedBy(model, model) if has_files else ServedBy(UNKNOWN_MODEL)

    def _record(
        self,
        route: str,
        body: CompletionBody | ChatBody,
        response: ResponseBuilder | None,
        ending: Ending,
        seconds: float,
    ) -> None:
        """Counts and logs a request that has ended."""
        num_aborted = 0
        if response is None:
            served_by = self._served_by(body.model, ending.has_files)
            if (
                served_by.label == UNKNOWN_MODEL and ending.status < 500
            ):  # No adapter has failed, so none may be blamed.
                ending = Ending.of_status(ending.status)
        else:
            served_by = ServedBy.of(response)
            for number, output in response.outputs.items():
                if output.finished:
                    self.metrics.observe_params(response.prepared[number].request)
            if ending.status == CLIENT_GONE:
                num_aborted = (len(response.prepared) - response.num_finished) * body.n
                self.metrics.count_finish("abort", num_aborted)
        self._adapter_metrics.count_request(served_by.label, ending.cause, num_aborted)
        if self._options.disable_log_requests:
            return
        line = served_by.log_fields() | ending.log_fields()
        if response is None:
            line["id"] = body.request_id
        else:
            usage = response.usage()
            outputs = response.outputs.values()
            line |= {"id": response.id, **{key: usage[key] for key in ("prompt_tokens", "completion_tokens")}}
            line["finish_reasons"] = [sample.finish_reason for output in outputs for sample in output.outputs]
        if self._options.log_prompts:
            line["prompt"] = body.messages if isinstance(body, ChatBody) else body.prompt
        self._request_log.write(route, ending.status, seconds, self._engine, _shortened(body.model), **line)

    def record_refusal(self, route: str, status: int, model: str | None = None) -> None:
        """Counts and logs a request that was refused for its key or its body, and so never came to `admit`."""
        served_by = ServedBy(UNKNOWN_MODEL) if model is None else self._served_by(model)
        ending = Ending.of_status(status)
        self._adapter_metrics.count_request(served_by.label, ending.cause)
        if not self._options.disable_log_requests:
            line = served_by.log_fields() | ending.log_fields()
            self._request_log.write(route, status, 0, self._engine, _shortened(model), **line)

    async def check_health(self) -> None:
        """Raises EngineError if the engine has stopped. The scheduler answers during steps, so a busy engine passes."""
        frontend = self._service.frontend
        await frontend.ask(frontend.stats())

    def _entry(self) -> dict[str, Any]:
        """Returns this replica's metrics as it publishes them."""
        return {"time": time.time(), "text": self.metrics.text(), "adapters": self._adapter_metrics.snapshot()}

    async def _refresh(self) -> None:
        """Reads the engine's statistics into the metrics, and publishes them."""
        frontend = self._service.frontend
        async with self._refresh_lock:  # Counters must be applied in the order in which they were read.
            stats = await frontend.ask(frontend.stats())
            self.num_sequences = stats.num_running + stats.num_waiting
            adapted = [response for response in self._open_responses if response.prepared[0].lora_request]
            running = [response.model for response in adapted if response.outputs]
            waiting = [response.model for response in adapted if not response.outputs]
            self.metrics.update(stats, running, waiting)
            self.metrics.describe_cache(self._options, stats)
            self._adapter_metrics.update(stats)
            if self._recorder is not None:
                self.metrics.update_recording(self._recorder.num_recorded, self._recorder.num_failures)
        entry = json.dumps(self._entry())
        with suppress(StorageError):  # It has been logged, and Ray's head may come back.
            await self._calls.optional(self._published.__setitem__, self._engine, entry)

    async def run_background_loop(self) -> None:
        """Publishes the metrics each second until cancelled, and frees memory whenever the replica has become idle."""
        try:
            while True:
                try:
                    await self._refresh()
                except Exception as error:  # The health check reports a stopped engine.
                    logger.warning("This replica's metrics were not published: %s", error)
                if self._needs_trim and not self._num_open_prompts:
                    self._needs_trim = False
                    await asyncio.to_thread(trim_heaps)
                await asyncio.sleep(_PUBLISH_EVERY_S)
        finally:
            with suppress(StorageError):  # If this fails, the entry expires instead.
                await self._calls.optional(self._published.pop, self._engine, None)

    async def scrape(self) -> bytes:
        """Returns this replica's current metrics, and the others' of up to a second ago if Ray's head answers."""
        with suppress(EngineError):
            await self._refresh()

        def gather() -> dict[str, dict[str, Any]]:
            entries = {}
            for engine, entry in list(self._published.items()):
                posted = json.loads(entry)
                if time.time() - posted["time"] < _STALE_AFTER_S:
                    entries[engine] = posted
                else:
                    self._published.pop(engine, None)
            return entries

        entries = {self._engine: self._entry()}
        with suppress(StorageError):
            entries = await self._calls.optional(gather) | entries
        return await asyncio.to_thread(_exposition, [entries[engine] for engine in sorted(entries)])
