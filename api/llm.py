"""The blocking interface, for batches of prompts."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ..core.errors import OutriderError, RequestError
from ..core.lora_request import LoRARequest, without_tensors
from ..core.sampling_params import SamplingParams
from ..core.sleep import PauseMode
from ..core.stats import EngineStats
from .base import EngineClient
from .engine.batch_call import BatchCall
from .inputs.chat import ChatOptions, Conversation
from .inputs.prompts import Prepared, Prompt, RequestBuilder
from .outputs import CompletionOutput, RequestMetrics, RequestOutput

T = TypeVar("T")
_Params = SamplingParams | Sequence[SamplingParams | None] | None
_Loras = LoRARequest | Sequence[LoRARequest | None] | None

_MAX_PREPARERS = 4096  # Prompts with the same settings share one checked copy. A call keeps this many at most.


def _per_prompt(name: str, value: Any, count: int) -> list[Any]:
    """Returns one value for each prompt, given either a single value for all or a list of them."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries for {count} prompts")
    return list(value)


def _refused_output(index: int, prompt: object, adapter: object, error: OutriderError) -> RequestOutput:
    """Returns the output of a request that was refused before it reached the engine."""
    lora_request = without_tensors(adapter) if isinstance(adapter, LoRARequest) else None
    samples = [CompletionOutput(0, finish_reason="error", lora_request=lora_request)]
    text = prompt if isinstance(prompt, str) else None
    metrics = RequestMetrics(time.time())
    return RequestOutput(
        f"refused-{index}", text, [], samples, metrics, finished=True, error=str(error), lora_request=lora_request
    )


class LLM(EngineClient):
    """An engine on Ray. Use it in a `with` block, or call `close`."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Loras = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Returns one output for each prompt, in order.

        A request that fails does so alone: its output has `error` set. If all fail, the first one's error is raised.
        """
        is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
        listed: list[Any] = [prompts] if is_one else list(prompts)
        if listed and not is_one and isinstance(listed[0], Integral):  # These are the token ids of one prompt.
            listed = [listed]
        return self._run(listed, lambda _, prompt: prompt, sampling_params, use_tqdm, lora_request, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        lora_request: _Loras = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Applies the chat template to one conversation or a list of them, and then works as `generate` does."""
        options = ChatOptions(
            chat_template,
            chat_template_content_format,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        )
        are_many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(
            list(messages) if are_many else [messages],
            lambda builder, conversation: builder.chat_prompt(conversation, options),
            sampling_params,
            use_tqdm,
            lora_request,
            None,
        )

    def add_lora(self, lora_request: LoRARequest) -> None:
        """Reads and checks an adapter and its draft ahead of its first request."""
        self._wait(self._frontend.adapters.add(lora_request))

    def remove_lora(self, lora_name: str) -> None:
        """Unloads an adapter. Requests that are under way keep its weights."""
        self._wait(self._frontend.adapters.unload(lora_name))

    def list_loras(self) -> dict[str, str]:
        """Returns the path of each loaded adapter, by name."""
        return self._wait(self._frontend.adapters.paths())

    def stats(self) -> EngineStats:
        return self._wait(self._frontend.stats())

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Gives back the KV pools' memory, and at level 2 the weights' too. Requests are refused until `wake_up`.

        On a GPU, level 1 moves the weights to the host. `mode` aborts open requests, waits for them, or keeps them.
        """
        self._wait(self._frontend.control.sleep(level, mode))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Restores the "weights", the "kv_cache", or by default both. After level 2, it reads the checkpoint again."""
        self._wait(self._frontend.control.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._frontend.control.is_sleeping

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Empties the prefix cache. While requests run it returns False, unless it is told to recompute them.

        There are no KV connectors, so `reset_connector` has nothing to reset.
        """
        return self._wait(self._frontend.control.reset_prefix_cache(reset_running_requests))

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the frontend's loop, and blocks until it returns."""
        future = self._frontend.call(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this aborts the requests.

    def _run(
        self,
        inputs: list[Any],
        to_prompt: Callable[[RequestBuilder, Any], Prompt],
        sampling_params: _Params,
        use_tqdm: bool,
        lora_request: _Loras,
        priority: int | Sequence[int] | None,
    ) -> list[RequestOutput]:
        adapters = _per_prompt("lora_request", lora_request, len(inputs))
        settings = zip(
            _per_prompt("sampling_params", sampling_params, len(inputs)),
            adapters,
            _per_prompt("priority", 0 if priority is None else priority, len(inputs)),
            strict=True,
        )
        call = BatchCall(self._frontend, len(inputs))
        builders = self._builders(adapters)
        preparers: dict[tuple[int, ...], Callable[[Prompt], Prepared]] = {}  # The keys are the settings' identities.
        for index, (given, (params, adapter, own_priority)) in enumerate(zip(inputs, settings, strict=True)):
            try:
                if isinstance(builder := builders[repr(adapter)], OutriderError):
                    raise builder.with_traceback(None)
                prompt = to_prompt(builder, given)
                if (key := (id(builder), id(params), id(own_priority))) not in preparers:
                    if len(preparers) == _MAX_PREPARERS:
                        preparers.clear()
                    preparers[key] = builder.preparer(params, own_priority)
                call.prepared[index] = preparers[key](prompt)
            except OutriderError as error:
                call.add_output(index, _refused_output(index, given, adapter, error), error)

        total = len(call.prepared)
        with tqdm(total=total, desc="Generating", unit="prompt", disable=not (use_tqdm and total)) as bar:
            self._wait(call.run(bar))
        return call.results()

    def _builders(self, adapters: list[Any]) -> dict[str, RequestBuilder | OutriderError]:
        """Returns a builder or an error for each adapter's repr, so that all prompts of an adapter share one lookup."""
        builders: dict[str, RequestBuilder | OutriderError] = {}
        unread: dict[str, Any] = {}
        for key, adapter in {repr(adapter): adapter for adapter in adapters}.items():
            if isinstance(adapter, LoRARequest | None) and (builder := self._frontend.find_builder(adapter)):
                builders[key] = builder
            else:
                unread[key] = adapter

        async def read(key: str) -> None:
            try:
                builders[key] = await self._frontend.builder_for(unread[key])
            except OutriderError as error:
                builders[key] = error

        async def read_all() -> None:
            await asyncio.gather(*map(read, unread))

        if unread:
            self._wait(read_all())
        return builders
