"""The interface of anything that the speed suite measures, with its implementations for servers and transformers."""

import asyncio
import json
import os
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp

from ..core.errors import OutriderError
from ..core.stats import SpeculationStats, StepTimes
from .workload import Case, Limits

# The read timeout is long because a slow server sends nothing during a long prefill.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=3600)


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
        await self.answer(Case("warm-up", "Say hello."), Limits(4), uuid.uuid4().hex)

    async def start_round(self) -> None:
        """Drops whatever the contender has kept from the previous round's answers."""
        return

    async def answer(self, case: Case, limits: Limits, cache_salt: str) -> TimedAnswer:
        """Answers one prompt with greedy decoding, and times it."""

    def step_times(self) -> StepTimes:
        """Returns the total times of all decoding steps so far, or zeros if the contender does not expose them."""
        return StepTimes()


class UrlContender(Contender):
    """Measures any server that has OpenAI's chat API. Without a model name, it uses the first model listed."""

    def __init__(self, url: str, model: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._model = model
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
        times: list[float] = []
        text = ""
        usage = None
        started = time.perf_counter()
        async with session.post(f"{self._url}/chat/completions", json=body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise ValueError(event["error"])
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    piece = choice["delta"].get("content") or ""
                    if piece or choice.get("finish_reason"):  # Some servers send the role before any token exists.
                        times.append(time.perf_counter())
                        text += piece
        if usage is None:
            raise ValueError("its stream has no usage")
        return TimedAnswer(
            text, usage["completion_tokens"], times[0] - started, times[-1] - times[0], usage["prompt_tokens"]
        )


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
