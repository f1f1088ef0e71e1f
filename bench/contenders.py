"""The things that a benchmark compares."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..api.async_llm import AsyncLLM
from ..core.lora_request import LoRARequest
from ..core.sampling_params import SamplingParams
from ..core.stats import SpeculationStats
from .workload import Case


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    num_tokens: int
    first_token_s: float
    decode_s: float  # from the first token to the last
    speculation: SpeculationStats = field(default_factory=SpeculationStats)


class Contender(Protocol):
    description: str

    async def answer(self, case: Case, max_tokens: int, cache_salt: str) -> Answer:
        """Greedily."""

    def close(self) -> None: ...


class EngineContender:
    def __init__(self, options: dict[str, Any], lora_path: str | None) -> None:
        self._llm = AsyncLLM(**options)
        self._adapter = None if lora_path is None else LoRARequest("bench", 1, lora_path)
        self.info, self.tokenizer = self._llm.info, self._llm.get_tokenizer()
        self.description = f"Outrider on {self.info.device}, {self.info.dtype}, {self.info.kernels} kernels"

    async def answer(self, case: Case, max_tokens: int, cache_salt: str) -> Answer:
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        started, first = time.perf_counter(), None
        async for output in self._llm.chat(case.messages, params, lora_request=self._adapter, cache_salt=cache_salt):  # noqa: B007
            first = first or time.perf_counter()
        assert first is not None
        sample, decode_s = output.outputs[0], time.perf_counter() - first
        return Answer(sample.text, len(sample.token_ids), first - started, decode_s, output.metrics.speculation)

    def close(self) -> None:
        self._llm.close()


class _Stopwatch:
    """A transformers streamer, which is handed the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


class TransformersContender:
    """transformers' own `generate`, in this process, one request at a time."""

    def __init__(self, model: str, revision: str | None, tokenizer: Any, dtype: str, device: str) -> None:
        import torch
        import transformers

        self._tokenizer = tokenizer
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=dtype)
        self._model.to(device)
        self._turn = asyncio.Lock()
        self.description = f"transformers {transformers.__version__}, {dtype}, {torch.get_num_threads()} threads"

    async def answer(self, case: Case, max_tokens: int, cache_salt: str) -> Answer:
        started, stopwatch = time.perf_counter(), _Stopwatch()
        inputs = self._tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_tensors="pt")
        settings = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": max_tokens, "streamer": stopwatch}
        async with self._turn:
            result = await asyncio.to_thread(self._model.generate, **inputs.to(self._model.device), **settings)
        token_ids = result[0, inputs["input_ids"].shape[1] :]
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        first, last = stopwatch.times[1], stopwatch.times[-1]
        return Answer(text, len(token_ids), first - started, last - first)

    def close(self) -> None:
        del self._model
