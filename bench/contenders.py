"""What a benchmark asks of the things that it compares, and those of them that are not Outrider's engine."""

import asyncio
import json
import os
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp

from ..core.errors import OutriderError
from ..core.stats import SpeculationStats, StepTimes
from .workload import Case, Limits

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=3600)  # a long prefill on a slow server is silent


@dataclass(frozen=True, slots=True)
class TimedAnswer:
    text: str
    num_tokens: int
    first_token_s: float
    decode_s: float  # from the first token to the last
    num_prompt_tokens: int
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    adapter: str = ""


class Contender(Protocol):
    description: str

    async def start_round(self) -> None:
        """Forgets the answers of the last round."""
        return

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        """Decodes greedily."""

    def step_times(self) -> StepTimes:
        """Of all its decoding so far, if it can tell."""
        return StepTimes()


class UrlContender(Contender):
    """Any server with OpenAI's chat API. It is asked for the first model that it lists, unless one is named."""

    def __init__(self, url: str, model: str | None) -> None:
        self._url, self._model = url.rstrip("/").removesuffix("/v1") + "/v1", model
        key = os.environ.get("OUTRIDER_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.description = self._url

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        try:
            async with aiohttp.ClientSession(headers=self._headers, timeout=_TIMEOUT, raise_for_status=True) as session:
                if self._model is None:
                    async with session.get(f"{self._url}/models") as response:
                        self._model = (await response.json())["data"][0]["id"]
                return await self._stream(session, case, limits, cache_salt)
        except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise OutriderError(f"{self._url} gave no usable answer: {error}") from error

    async def _stream(self, session: aiohttp.ClientSession, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        body: dict[str, Any] = {"model": self._model, "messages": case.messages, "max_tokens": limits.max_tokens}
        body |= {"cache_salt": cache_salt, **({"ignore_eos": True} if limits.ignore_eos else {})}
        body |= {"temperature": 0, "repetition_penalty": 1, "stream": True, "stream_options": {"include_usage": True}}
        if case.prediction is not None:
            body["prediction"] = {"type": "content", "content": case.prediction}
        started, times, text, usage = time.perf_counter(), [], "", None
        async with session.post(f"{self._url}/chat/completions", json=body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ValueError(chunk["error"])
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    piece = choice["delta"].get("content") or ""
                    if piece or choice.get("finish_reason"):  # some servers send the role before any token exists
                        times.append(time.perf_counter())
                        text += piece
        if usage is None:
            raise ValueError("its stream has no usage")
        return TimedAnswer(
            text, usage["completion_tokens"], times[0] - started, times[-1] - times[0], usage["prompt_tokens"]
        )


class _Stopwatch:
    """A transformers streamer, which is handed the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is buffered."""


class TransformersContender(Contender):
    """transformers' own `generate`, in this process, one request at a time."""

    def __init__(self, model: str, revision: str | None, tokenizer: Any, dtype: str, device: str) -> None:
        import torch
        import transformers

        self._tokenizer = tokenizer
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=dtype)
        self._model.to(device)
        self._turn = asyncio.Lock()
        self.description = f"transformers {transformers.__version__}, {dtype}, {torch.get_num_threads()} threads"

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        started, stopwatch = time.perf_counter(), _Stopwatch()
        inputs = self._tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_tensors="pt")
        settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": limits.max_tokens}
        settings |= {"streamer": stopwatch, **({"eos_token_id": [], "pad_token_id": 0} if limits.ignore_eos else {})}
        async with self._turn:
            result = await asyncio.to_thread(self._model.generate, **inputs.to(self._model.device), **settings)
        token_ids = result[0, inputs["input_ids"].shape[1] :]
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        first, last = stopwatch.times[1], stopwatch.times[-1]
        return TimedAnswer(text, len(token_ids), first - started, last - first, inputs["input_ids"].shape[1])
