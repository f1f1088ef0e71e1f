"""The calling side of an engine, which `LLM`, `AsyncLLM` and the OpenAI service all use.

Its state lives on an event loop in a thread of its own, so callers may come from any thread or event loop.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from ...core.errors import EngineError, OutriderError, QueueTimeoutError, RequestError, first_line
from ...core.lora_request import LoRARequest
from ...core.requests import DraftRef, Request
from ...core.stats import EngineStats
from ..adapters.store import AdapterStore
from ..inputs.prompts import Prepared, RequestBuilder
from ..inputs.tokenizer_info import model_tokenizer_info
from ..outputs import RequestOutput
from .control import Control
from .protocol import Engine
from .resolve import Resolved
from .stream import RequestHandle, Stream

T = TypeVar("T")

# The scheduler runs no step and answers no heartbeat while it takes in a call, so one call holds at most this many.
_MAX_SUBMITTED = 2048


class Frontend:
    """Sends requests to an engine, and builds their outputs from the engine's updates.

    `open`, `abort` and `stats` must run on the frontend's loop. Other threads reach it through `call` or `ask`.
    """

    def __init__(self, resolved: Resolved, engine: Engine) -> None:
        self.tokenizer = resolved.tokenizer
        self.engine = engine
        self.target = resolved.config.target
        self.max_num_seqs = resolved.config.options.max_num_seqs
        self.max_drafts = resolved.config.max_drafts
        self.builder = RequestBuilder(resolved, model_tokenizer_info(resolved), self.engine.info.max_model_len)
        self.adapters = AdapterStore(resolved, self.builder.tokenizer_info, self.engine, self._set_draft)
        self.control = Control(engine, self)

        # A request is first in `_pinning`, then in `_admitted`, and in `_streams` throughout. All keys are request ids.
        self._streams: dict[int, Stream] = {}
        self._held: set[int] = set()  # These came during a pause, and reach `_pinning` when it ends.
        self._pinning: dict[int, asyncio.Task[None]] = {}  # These tasks wait for a request's adapter.
        self._admitted: dict[int, Request] = {}  # These are with the scheduler, or about to be sent.
        self._submitted: set[int] = set()  # The scheduler has confirmed that it has these.
        self._to_submit: list[Request] = []
        self._to_abort: list[int] = []
        self._new_drafts: dict[int, DraftRef | None] = {}
        self._has_pending = asyncio.Event()
        self._has_ended = asyncio.Event()  # This is set whenever a request ends.
        self._failure: EngineError | None = None
        self.has_answered = False  # True once a request has finished without an error.

        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._pid = os.getpid()  # A forked child has a copy of this object, but not the loop's thread.
        self._close_lock = threading.RLock()
        self._thread = threading.Thread(target=self._run_loop, name="outrider-frontend", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._failure is not None

    @property
    def num_open(self) -> int:
        return len(self._streams)

    def check_running(self) -> None:
        """Raises the error that stopped the engine, if any."""
        if self._failure is not None:
            raise self._failure

    def call(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a coroutine on the frontend's loop, and returns a future for its result. Any thread may call it."""
        if os.getpid() != self._pid:
            coroutine.close()
            raise EngineError(f"the engine belongs to process {self._pid}, and a forked child cannot use it")
        with self._close_lock:
            if self._closed:
                coroutine.close()
                raise EngineError("the engine is closed")
            return asyncio.run_coroutine_threadsafe(self._until_closed(coroutine), self._loop)

    async def ask(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the frontend's loop, and awaits its result from the caller's loop."""
        return await asyncio.wrap_future(self.call(coroutine))

    def find_builder(self, lora_request: LoRARequest | None, verify: bool = False) -> RequestBuilder | None:
        """Returns what `builder_for` would, or None if the adapter has to be read first. Any thread may call it."""
        if lora_request is None:
            return self.builder
        if not isinstance(lora_request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {type(lora_request).__name__}")
        lease = self.adapters.find(lora_request, verify)
        return self.builder.for_adapter(lease) if lease else None

    async def builder_for(self, lora_request: LoRARequest | None, verify: bool = False) -> RequestBuilder:
        """Returns a request builder that holds a lease on the adapter. `AdapterStore.lease` describes `verify`.

        Any event loop may await this. It goes over to the frontend's loop only if the adapter has to be read.
        """
        if builder := self.find_builder(lora_request, verify):
            return builder
        assert lora_request is not None
        return self.builder.for_adapter(await self.ask(self.adapters.lease(lora_request, verify)))

    async def outputs(
        self, prepared: Sequence[Prepared], handle: RequestHandle | None = None, queue_timeout_s: float | None = None
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Runs requests, and yields a request's index and a copy of its output whenever that has grown.

        Any event loop may read it. If one request fails, or the generator is closed, the rest are aborted.
        """
        handle = handle or RequestHandle()

        async def next_outputs() -> list[tuple[int, RequestOutput]]:
            if not handle.streams:
                self.open(dict(enumerate(prepared)), handle)
                if queue_timeout_s is not None:
                    await self._await_start(handle, queue_timeout_s)
            changed = {number: handle.streams[number] for number in await handle.changes()}
            for stream in changed.values():
                if stream.error is not None:
                    raise stream.error
            return [(number, stream.snapshot()) for number, stream in changed.items()]

        num_unfinished = len(prepared)
        try:
            while num_unfinished:
                for number, output in await self.ask(next_outputs()):
                    num_unfinished -= output.finished
                    yield number, output
        finally:
            if num_unfinished:
                with suppress(EngineError):  # A closed engine has nothing left to abort.
                    self.call(self.abort(handle))

    async def _await_start(self, handle: RequestHandle, timeout_s: float) -> None:
        """Raises QueueTimeoutError unless one of the requests begins in time. One that is in prefill has begun."""
        with suppress(TimeoutError):
            await asyncio.wait_for(handle.has_changes.wait(), timeout_s)
        request_ids = [stream.request_id for stream in handle.streams.values() if stream.request_id in self._submitted]
        has_begun = handle.has_changes.is_set() or await self.engine.has_begun(request_ids)
        if not (has_begun or handle.has_changes.is_set()):
            raise QueueTimeoutError(f"the request did not begin within queue_timeout_s={timeout_s:g}")

    async def _until_closed(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Awaits the coroutine, and raises EngineError if the frontend's closing cancels it."""
        try:
            return await coroutine
        except asyncio.CancelledError:
            if self._closing.is_set():
                raise EngineError("the engine is closed") from None
            raise

    def close(self) -> None:
        """Ends the open requests with an error, stops the loop and closes the engine. A forked child closes nothing."""
        if os.getpid() != self._pid:
            return
        with self._close_lock:
            if self._closed:
                return
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # The garbage collector may call this on any thread.
            self._thread.join()
        self.engine.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        loops = (self._send_pending(), self._receive_updates(), self.engine.watch(), self.adapters.drafts.run())
        self._background_tasks = [asyncio.create_task(self._fail_on_error(loop)) for loop in loops]
        await self._closing.wait()
        self._fail(EngineError("the engine is closed"))

    async def _fail_on_error(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except EngineError as error:
            self._fail(error)
        except Exception as error:  # No caller may be left waiting, whatever the error was.
            failure = EngineError(f"the engine has stopped: {first_line(error)}")
            failure.__cause__ = error
            self._fail(failure)

    def _fail(self, error: EngineError) -> None:
        """Stops for good. All open and later requests get the first error that was passed here."""
        self._failure = self._failure or error
        for task in self._background_tasks:  # Cancelling `Engine.watch` also ends the actors.
            task.cancel()
        for request_id in list(self._streams):
            self._end(request_id, self._failure)

    async def _send_pending(self) -> None:
        """Sends all that has gathered at once, so that requests which arrive together start together."""
        while await self._has_pending.wait():
            self._has_pending.clear()
            requests = self._to_submit
            self._to_submit = []
            aborted = self._to_abort
            self._to_abort = []
            new_drafts = self._new_drafts
            self._new_drafts = {}
            for start in range(0, len(requests), _MAX_SUBMITTED):
                part = requests[start : start + _MAX_SUBMITTED]
                await self.engine.submit(part)
                self._submitted.update(r.request_id for r in part if r.request_id in self._admitted)
            if aborted:
                await self.engine.abort(aborted)
            await self._send_drafts(new_drafts)

    def _set_draft(self, request_ids: Iterable[int], draft: DraftRef | None) -> None:
        self._new_drafts |= dict.fromkeys(request_ids, draft)
        if self._new_drafts:
            self._has_pending.set()

    async def _send_drafts(self, drafts: Mapping[int, DraftRef | None]) -> None:
        """Makes one call for each draft."""
        calls: dict[str | None, tuple[list[int], DraftRef | None]] = {}
        for request_id, draft in drafts.items():
            calls.setdefault(draft.digest if draft else None, ([], draft))[0].append(request_id)
        for request_ids, draft in calls.values():
            await self.engine.set_draft(request_ids, draft)

    async def _receive_updates(self) -> None:
        while True:
            for update in await self.engine.next_updates():
                if (stream := self._streams.get(update.request_id)) is not None:
                    if update.draft_error is not None:
                        self.adapters.drafts.report(update.request_id, update.draft_error)
                    stream.apply(update)
                    if stream.output.finished:
                        self.has_answered |= stream.error is None
                        self._end(update.request_id)

    async def stats(self) -> EngineStats:
        """Returns the scheduler's counters, or raises the error that stopped the engine."""
        self.check_running()
        stats = await self.engine.stats()
        num_held = sum(self._streams[request_id].prepared.request.n for request_id in self._held)
        stats = replace(stats, num_waiting=stats.num_waiting + num_held)
        return replace(stats, num_draft_failures=stats.num_draft_failures + self.adapters.drafts.num_failures)

    def open(self, prepared: Mapping[int, Prepared], handle: RequestHandle) -> None:
        """Adds a stream to the handle under each index, and starts the requests on their way to the scheduler."""
        refusal = self._failure or (None if handle.aborted else self.control.refusal())
        for index, item in prepared.items():
            stream = Stream(item, handle, index)
            if handle.aborted or refusal is not None:
                stream.end(refusal)
                continue
            self._streams[stream.request_id] = stream
            if self.control.is_paused:
                self._held.add(stream.request_id)
            else:
                self._pinning[stream.request_id] = asyncio.create_task(self._admit(item))

    def admit_held(self) -> None:
        """Starts the requests that came during a pause, in their order of arrival."""
        for request_id, stream in self._streams.items():
            if request_id in self._held:
                self._pinning[request_id] = asyncio.create_task(self._admit(stream.prepared))
        self._held.clear()

    async def drain(self) -> None:
        """Waits until all open requests have ended, except those that a pause holds."""
        while len(self._streams) > len(self._held):
            self._has_ended.clear()
            await self._has_ended.wait()

    async def _admit(self, prepared: Prepared) -> None:
        """Pins the request's adapter, if it has one, and queues the request with the draft that is at hand."""
        request = prepared.request
        try:
            if prepared.lease is not None:
                request = replace(request, adapter=await self.adapters.pin(prepared.lease))
        except OutriderError as error:
            self._end(request.request_id, error)
        except Exception as error:
            self._end(request.request_id, RequestError(f"the adapter could not be read: {first_line(error)}"))
        else:
            if prepared.lease is not None and (draft := self.adapters.drafts.open(request, prepared.lease)):
                request = replace(request, draft=draft)
            self._streams[request.request_id].adapter_digest = request.adapter.digest if request.adapter else None
            del self._pinning[request.request_id]
            self._admitted[request.request_id] = request
            self._to_submit.append(request)
            self._has_pending.set()

    async def abort(self, handle: RequestHandle) -> None:
        """Aborts the handle's requests. A stream ends when the scheduler confirms, with all its tokens so far."""
        self._abort(handle)

    def abort_where(self, is_meant: Callable[[str], bool]) -> int:
        """Aborts each open call whose outputs' `request_id` is meant, and returns how many those are."""
        handles = {stream.handle for stream in self._streams.values() if is_meant(stream.output.request_id)}
        for handle in handles:
            self._abort(handle)
        return len(handles)

    def _abort(self, handle: RequestHandle) -> None:
        handle.aborted = True
        for request_id in (stream.request_id for stream in handle.streams.values()):
            if request_id in self._admitted:
                self._to_abort.append(request_id)
                self._has_pending.set()
            elif request_id in self._streams:
                self._end(request_id)

    def _end(self, request_id: int, error: OutriderError | None = None) -> None:
        """Ends the request's stream, and unpins its adapter."""
        self._streams.pop(request_id).end(error)
        self._submitted.discard(request_id)
        self._held.discard(request_id)
        self._has_ended.set()
        if (pinning := self._pinning.pop(request_id, None)) is not None:
            pinning.cancel()
        if (request := self._admitted.pop(request_id, None)) is not None and request.adapter is not None:
            self.adapters.unpin(request.adapter)
            self.adapters.drafts.close(request_id)
