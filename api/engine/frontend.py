"""The calling side of an engine. `LLM` and `AsyncLLM` are two faces of this.

All its state lives on an event loop in a thread of its own, so callers may come from any thread or loop.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from ...core.errors import EngineError, OutriderError, QueueTimeoutError, RequestError, first_line
from ...core.lora_request import LoRARequest
from ...core.requests import Request
from ...core.stats import EngineStats
from ..adapters.store import AdapterStore
from ..inputs.prompts import Prepared, RequestBuilder
from ..inputs.tokenizer_info import model_tokenizer_info
from ..outputs import RequestOutput
from .protocol import Engine
from .resolve import Resolved
from .stream import RequestHandle, Stream

T = TypeVar("T")


class Frontend:
    def __init__(self, resolved: Resolved, engine: Engine) -> None:
        self.tokenizer = resolved.tokenizer
        self.engine = engine
        self.builder = RequestBuilder(resolved, model_tokenizer_info(resolved), self.engine.info.max_model_len)
        self.adapters = AdapterStore(resolved, self.builder.tokenizer_info, self.engine)

        self._streams: dict[int, Stream] = {}
        self._admissions: dict[int, asyncio.Task[None]] = {}  # of the requests that wait for their adapter
        self._held: dict[int, Request] = {}  # handed to the scheduler, or about to be
        self._submitted: set[int] = set()  # those of them that it has taken
        self._to_submit: list[Request] = []
        self._to_abort: list[int] = []
        self._has_mail = asyncio.Event()
        self._failure: EngineError | None = None
        self.has_answered = False  # a request, to its end

        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed, self._close_lock = False, threading.RLock()
        self._thread = threading.Thread(target=self._run_loop, name="outrider-frontend", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._failure is not None

    def call(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs a coroutine on the frontend's loop, from any other thread."""
        with self._close_lock:
            if self._closed:
                coroutine.close()
                raise EngineError("the engine is closed")
            return asyncio.run_coroutine_threadsafe(self._until_closed(coroutine), self._loop)

    async def ask(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """The same, from any other event loop."""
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
        """Runs requests from any other event loop, and yields each one's number and output whenever it has grown.

        If one fails, or the generator is closed, the rest are aborted.
        """
        own = handle or RequestHandle()

        async def next_outputs() -> list[tuple[int, RequestOutput]]:
            if not own.streams:
                self.open(prepared, own)
                if queue_timeout_s is not None:
                    await self._await_start(own, queue_timeout_s)
            changed = {number: own.streams[number] for number in await own.changes()}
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
                with suppress(EngineError):  # a closed engine has nothing left to abort
                    self.call(self.abort(own))

    async def _await_start(self, handle: RequestHandle, timeout_s: float) -> None:
        """Of any of its requests. One whose prompt is being read has begun, though it has no token yet."""
        with suppress(TimeoutError):
            await asyncio.wait_for(handle.has_changes.wait(), timeout_s)
        request_ids = [key for s in handle.streams if (key := s.prepared.request.request_id) in self._submitted]
        has_begun = handle.has_changes.is_set() or await self.engine.has_begun(request_ids)
        if not (has_begun or handle.has_changes.is_set()):
            raise QueueTimeoutError(f"the request did not begin within queue_timeout_s={timeout_s:g}")

    async def _until_closed(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await coroutine
        except asyncio.CancelledError:
            if self._closing.is_set():
                raise EngineError("the engine is closed") from None
            raise

    def close(self) -> None:
        with self._close_lock:
            if self._closed:
                return
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may run this anywhere
            self._thread.join()
        self.engine.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        duties = self._send(), self._receive(), self.engine.watch()
        self._pumps = [asyncio.create_task(self._guard(duty)) for duty in duties]
        await self._closing.wait()
        self._fail(EngineError("the engine is closed"))

    async def _guard(self, pump: Coroutine[Any, Any, None]) -> None:
        try:
            await pump
        except EngineError as error:
            self._fail(error)
        except Exception as error:  # whatever it was, no caller may be left waiting
            failure = EngineError(f"the engine has stopped: {first_line(error)}")
            failure.__cause__ = error
            self._fail(failure)

    def _fail(self, error: EngineError) -> None:
        self._failure = self._failure or error
        for pump in self._pumps:  # the watch takes the actors with it
            pump.cancel()
        for request_id in list(self._streams):
            self._end(request_id, self._failure)

    async def _send(self) -> None:
        """Whatever gathers during one call goes out in the next, so requests that come together start together."""
        while await self._has_mail.wait():
            self._has_mail.clear()
            requests, aborted = self._to_submit, self._to_abort
            self._to_submit, self._to_abort = [], []
            if requests:
                await self.engine.submit(requests)
                self._submitted.update(r.request_id for r in requests if r.request_id in self._held)
            if aborted:
                await self.engine.abort(aborted)

    async def _receive(self) -> None:
        while True:
            for update in await self.engine.next_updates():
                if (stream := self._streams.get(update.request_id)) is not None:
                    stream.apply(update)
                    if stream.output.finished:
                        self.has_answered |= stream.error is None
                        self._end(update.request_id)

    async def stats(self) -> EngineStats:
        """Like everything below, it runs on the frontend's loop."""
        if self._failure is not None:
            raise self._failure
        return await self.engine.stats()

    def open(self, prepared: Sequence[Prepared], handle: RequestHandle) -> None:
        if self._failure is not None:
            raise self._failure
        for item in prepared:
            stream = Stream(item, handle)
            if handle.aborted:
                stream.end()
            else:
                self._streams[item.request.request_id] = stream
                self._admissions[item.request.request_id] = asyncio.create_task(self._admit(item))

    async def _admit(self, prepared: Prepared) -> None:
        request = prepared.request
        try:
            if prepared.lease is not None:
                request = replace(request, adapter=await self.adapters.pin(prepared.lease))
        except OutriderError as error:
            self._end(request.request_id, error)
        except Exception as error:
            self._end(request.request_id, RequestError(f"the adapter could not be read: {first_line(error)}"))
        else:
            del self._admissions[request.request_id]
            self._held[request.request_id] = request
            self._to_submit.append(request)
            self._has_mail.set()

    async def abort(self, handle: RequestHandle) -> None:
        """A stream ends when the scheduler confirms, with all that was generated until then."""
        handle.aborted = True
        for key in (stream.prepared.request.request_id for stream in handle.streams):
            if key in self._held:
                self._to_abort.append(key)
                self._has_mail.set()
            elif key in self._streams:
                self._end(key)

    def _end(self, key: int, error: OutriderError | None = None) -> None:
        self._streams.pop(key).end(error)
        self._submitted.discard(key)
        if (admission := self._admissions.pop(key, None)) is not None:
            admission.cancel()
        if (request := self._held.pop(key, None)) is not None and request.adapter is not None:
            self.adapters.unpin(request.adapter)
