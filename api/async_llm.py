"""The streaming interface, for asyncio."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from typing import Any, Self

from ..core.engine_args import EngineArgs
from ..core.lora_request import LoRARequest
from ..core.sampling_params import RequestOutputKind, SamplingParams
from ..core.sleep import PauseMode
from ..core.stats import EngineStats
from .base import EngineClient
from .deltas import Deltas
from .engine.frontend import Frontend
from .engine.stream import RequestHandle
from .inputs.chat import ChatOptions, Conversation
from .inputs.prompts import Prompt, RequestBuilder
from .outputs import RequestOutput


class AsyncLLM(EngineClient):
    """An engine for asyncio. Each call streams one request, and concurrent calls are batched together."""

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, usage_context: object = None) -> Self:
        """Starts an engine as vLLM's programs do. `usage_context` labels vLLM's usage reports, and none is sent."""
        return cls(**vars(engine_args))

    def shutdown(self) -> None:
        """This is vLLM's name for `close`."""
        self.close()

    def _attach(self, frontend: Frontend) -> None:
        super()._attach(frontend)
        self._handles: dict[str, set[RequestHandle]] = {}  # Several open requests may have one id.
        self._handles_lock = threading.RLock()  # Callers may come from any thread, and so may the garbage collector.

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output whenever it has grown: all of it so far, unless the parameters' `output_kind` differs.

        Closing or cancelling the stream aborts the request.
        """
        return self._stream(lambda _: prompt, sampling_params, request_id, lora_request, priority)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        **chat_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams the answer to one conversation, as `generate` does. It takes the template options of `LLM.chat`."""
        options = ChatOptions(**chat_options)

        def make_prompt(builder: RequestBuilder) -> Prompt:
            return {**builder.chat_prompt(messages, options), "cache_salt": cache_salt}

        return self._stream(make_prompt, sampling_params, request_id, lora_request, priority)

    async def abort(self, request_id: str) -> None:
        """Ends a request with the finish reason "abort". It does nothing if the request has already finished."""
        for handle in list(self._handles.get(request_id, ())):
            await self._frontend.ask(self._frontend.abort(handle))

    async def add_lora(self, lora_request: LoRARequest) -> None:
        """Reads and checks an adapter and its draft ahead of its first request."""
        await self._frontend.ask(self._frontend.adapters.add(lora_request))

    async def remove_lora(self, lora_name: str) -> None:
        """Unloads an adapter. Requests that are under way keep its weights."""
        await self._frontend.ask(self._frontend.adapters.unload(lora_name))

    async def list_loras(self) -> dict[str, str]:
        """Returns the path of each loaded adapter, by name."""
        return await self._frontend.ask(self._frontend.adapters.paths())

    async def stats(self) -> EngineStats:
        return await self._frontend.ask(self._frontend.stats())

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Gives back the workers' memory, as `LLM.sleep` does."""
        await self._frontend.ask(self._frontend.control.sleep(level, mode))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Restores the workers' memory, as `LLM.wake_up` does."""
        await self._frontend.ask(self._frontend.control.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._frontend.control.is_sleeping

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empties the prefix cache, as `LLM.reset_prefix_cache` does."""
        return await self._frontend.ask(self._frontend.control.reset_prefix_cache(reset_running_requests))

    async def pause_generation(
        self, *, mode: PauseMode = "abort", wait_for_inflight_requests: bool | None = None, clear_cache: bool = True
    ) -> None:
        """Stops the steps, and makes new requests wait. `mode` aborts open requests, waits for them, or keeps them.

        `wait_for_inflight_requests` is vLLM's older spelling of the mode "wait".
        """
        mode = "wait" if wait_for_inflight_requests else mode
        await self._frontend.ask(self._frontend.control.pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._frontend.ask(self._frontend.control.resume())

    async def is_paused(self) -> bool:
        return self._frontend.control.is_paused

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @contextmanager
    def _abortable(self, handle: RequestHandle, request_id: str) -> Iterator[None]:
        """Gives the handle its id, under which `abort` finds it until the block ends."""
        handle.request_id = request_id
        with self._handles_lock:
            self._handles.setdefault(request_id, set()).add(handle)
        try:
            yield
        finally:
            with self._handles_lock:
                self._handles[request_id].remove(handle)
                if not self._handles[request_id]:
                    del self._handles[request_id]

    async def _stream(
        self,
        make_prompt: Callable[[RequestBuilder], Prompt],
        sampling_params: SamplingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncGenerator[RequestOutput, None]:
        handle = RequestHandle()
        with ExitStack() as stack:
            if request_id is not None:
                stack.enter_context(self._abortable(handle, request_id))
            builder = await self._frontend.builder_for(lora_request)
            # This runs in a thread, because a long prompt takes a while to tokenize.
            prepared = await asyncio.to_thread(lambda: builder.prepare(make_prompt(builder), sampling_params, priority))
            if request_id is None:
                stack.enter_context(self._abortable(handle, str(prepared.request.request_id)))
            kind = sampling_params.output_kind if sampling_params else RequestOutputKind.CUMULATIVE
            deltas = Deltas()
            async with aclosing(self._frontend.outputs([prepared], handle)) as outputs:
                async for _, output in outputs:
                    if kind == RequestOutputKind.DELTA:
                        if delta := deltas.take(output):
                            yield delta
                    elif kind == RequestOutputKind.CUMULATIVE or output.finished:
                        yield output


AsyncLLMEngine = AsyncLLM  # This is vLLM's older name.
