"""The interface of anything that the speed suite measures, with its implementations for servers and transformers."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core.errors import OutriderError
from ..core.stats import EngineStats, SpeculationStats
from .openai_client import OpenAIClient, ServerError
from .workload import WARM_UP_CASE, WARM_UP_LIMITS, Case, Limits


@dataclass(frozen=True, slots=True)
class TimedAnswer:
    """One answer with its timings. The field names are keys of the benchmark's JSON file."""

    text: str
    num_tokens: int
    first_token_s: float
    decode_s: float  # Decoding lasts from the first token to the last.
    num_prompt_tokens: int
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    adapter: str = ""


class Contender(Protocol):
    """A contender is one thing under measurement: an Outrider engine, another server, or transformers."""

    description: str

    async def warm_up(self) -> None:
        """Does what the first timed answers would otherwise pay for."""
        await self.answer(WARM_UP_CASE, WARM_UP_LIMITS, uuid.uuid4().hex)

    async def start_round(self) -> None:
        """Drops whatever the contender has kept from the previous round's answers."""
        return

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        """Answers one prompt with greedy decoding, and times it."""

    def stats(self) -> EngineStats:
        """Returns the engine's totals so far, or zeros if the contender does not expose them."""
        return EngineStats()


class UrlContender(Contender):
    """Measures any server that has OpenAI's chat API. The prompts take the models in turn, or else its first one."""

    def __init__(self, client: OpenAIClient, models: list[str], cases: list[Case]) -> None:
        self._client = client
        self._models = models
        self._places = {case: place for place, case in enumerate(cases)}
        self.description = client.url

    async def warm_up(self) -> None:
        """Asks for every model once, since a server may load an adapter only on first use."""
        for place in range(max(1, len(self._models))):
            await self._answer(place, WARM_UP_CASE, WARM_UP_LIMITS, uuid.uuid4().hex)

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        return await self._answer(self._places[case], case, limits, cache_salt)

    async def _answer(self, place: int, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        try:
            self._models = self._models or (await self._client.models())[:1]
            started = time.perf_counter()
            answer = await self._client.stream(self._models[place % len(self._models)], case, limits, cache_salt)
        except ServerError as error:
            raise OutriderError(f"{self._client.url} gave no usable answer: {error}") from error
        first = answer.chunk_times[0]
        decode_s = answer.finished_at - first
        return TimedAnswer(answer.text, answer.num_tokens, first - started, decode_s, answer.num_prompt_tokens)


class _TokenTimer:
    """A transformers streamer that records a time at each call: first for the prompt, then for each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """transformers calls this to flush the streamer, which has nothing to flush."""


class TransformersContender(Contender):
    """Measures transformers' own `generate`, in this process and one request at a time."""

    def __init__(self, model: str, revision: str | None, tokenizer: Any, dtype: str, device: str) -> None:
        import torch
        import transformers

        self._tokenizer = tokenizer
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=dtype)
        self._model.to(device)
        self._one_at_a_time = asyncio.Lock()
        self.description = f"transformers {transformers.__version__}, {dtype}, {torch.get_num_threads()} threads"

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        started = time.perf_counter()
        timer = _TokenTimer()
        inputs = self._tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_tensors="pt")
        settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": limits.max_tokens}
        settings |= {"streamer": timer, **({"eos_token_id": [], "pad_token_id": 0} if limits.ignore_eos else {})}
        async with self._one_at_a_time:
            result = await asyncio.to_thread(self._model.generate, **inputs.to(self._model.device), **settings)
        token_ids = result[0, inputs["input_ids"].shape[1] :]
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        first, last = timer.times[1], timer.times[-1]
        return TimedAnswer(text, len(token_ids), first - started, last - first, inputs["input_ids"].shape[1])
