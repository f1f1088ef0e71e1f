"""The streaming interface, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

from ..core.errors import EngineError
from ..core.lora_request import LoRARequest
from ..core.sampling_params import SamplingParams
from ..core.stats import EngineStats
from .base import EngineClient
from .chat import ChatOptions, Conversation
from .outputs import RequestOutput
from .prompts import Prompt
from .stream import Stream

T = TypeVar("T")


class AsyncLLM(EngineClient):
    """`LLM`'s twin. Each call streams one request, and calls that overlap share the engine's steps."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the whole output so far whenever it has grown. Closing or cancelling the stream aborts the request."""
        return self._stream(lambda: prompt, sampling_params, request_id, lora_request, priority)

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
        """Like `generate`, for one conversation. It takes the template options of `LLM.chat`."""
        builder, options = self._frontend.builder, ChatOptions(**chat_options)

        def make_prompt() -> Prompt:
            return {**builder.chat_prompt(messages, options), "cache_salt": cache_salt}

        return self._stream(make_prompt, sampling_params, request_id, lora_request, priority)

    async def abort(self, request_id: str) -> None:
        """Ends a request with the finish reason "abort". It may have finished already."""

        async def abort() -> None:
            for stream in self._frontend.find(request_id):
                self._frontend.abort(stream)

        await self._call(abort())

    async def add_lora(self, lora_request: LoRARequest) -> None:
        """Reads and checks an adapter ahead of its first request."""
        await self._call(self._frontend.adapters.load(lora_request))

    async def remove_lora(self, lora_name: str) -> None:
        """Forgets an adapter. Requests that are under way keep its weights."""
        await self._call(self._remove_lora(lora_name))

    async def list_loras(self) -> dict[str, str]:
        """The folder of each loaded adapter, by name."""
        return await self._call(self._list_loras())

    async def stats(self) -> EngineStats:
        return await self._call(self._frontend.supervisor.stats())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._frontend.call(coroutine))

    async def _stream(
        self,
        make_prompt: Callable[[], Prompt],
        sampling_params: SamplingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncGenerator[RequestOutput, None]:
        frontend = self._frontend
        # In a thread, because a long prompt takes a while to tokenize.
        prepared = await asyncio.to_thread(
            lambda: frontend.builder.prepare(make_prompt(), sampling_params, lora_request, priority)
        )
        opened: list[Stream] = []

        async def next_output() -> RequestOutput:
            if not opened:
                opened.append(frontend.open(prepared, request_id))
            return await opened[0].next_output()

        async def abort() -> None:
            for stream in opened:
                frontend.abort(stream)

        finished = False
        try:
            while not finished:
                output = await self._call(next_output())
                finished = output.finished
                yield output
        finally:
            if not finished:
                with suppress(EngineError):  # a closed engine has nothing left to abort
                    frontend.call(abort())
