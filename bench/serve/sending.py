"""Sends a run's requests to a server in an open loop: each goes out at its time, whatever became of the others."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...core.errors import OutriderError
from ..openai_client import OpenAIClient, ServerError
from ..workload import WARM_UP_CASE, WARM_UP_LIMITS
from .arrivals import Arrival
from .config import ServeConfig


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestRecord:
    """What became of one request. Times count from the start of the run, and the field names are keys of the file."""

    model: str
    case: int
    arrival_s: float  # The request was due at this time, and all of its latencies count from it.
    lag_s: float  # The client was this late in taking the request up.
    end_s: float
    chunk_times_s: list[float] = field(default_factory=list)
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    error: str | None = None  # A request with an error has no chunks and no tokens.


async def warm_up(client: OpenAIClient, config: ServeConfig) -> str:
    """Checks that the server answers, and returns the model for requests that have no adapter.

    Only one adapter that the server lists and one that it does not list are tried. A server may load adapters on first
    use, and trying them all would hide what that costs.
    """
    adapters = config.traffic.lora_modules
    try:
        models = adapters[:1] or [config.model or (await client.models())[0]]
        if adapters:
            with suppress(ServerError):  # Without the list, a wrong name shows as failed requests.
                listed = set(await client.models())
                models += [name for name in adapters[1:] if name not in listed][:1]
        for model in models:
            await client.stream(model, WARM_UP_CASE, WARM_UP_LIMITS, uuid.uuid4().hex)
    except ServerError as error:
        raise OutriderError(f"{client.url} gave no usable answer: {error}") from error
    return models[0]


async def send_run(
    client: OpenAIClient, base_model: str, arrivals: list[Arrival], config: ServeConfig, on_end: Callable[[], object]
) -> list[RequestRecord]:
    """Returns one record for each arrival, once every request has been answered or has failed."""
    slots = asyncio.Semaphore(config.max_concurrency or len(arrivals))
    started = time.perf_counter()

    def now_s() -> float:
        return time.perf_counter() - started

    async def send(arrival: Arrival) -> RequestRecord:
        model = arrival.adapter or base_model
        lag_s = max(0.0, now_s() - arrival.at_s)
        record = RequestRecord(model=model, case=arrival.case, arrival_s=arrival.at_s, lag_s=lag_s, end_s=0.0)
        try:
            async with slots:
                # Each request gets a new cache salt, so that none finds its prompt in the prefix cache.
                answer = await client.stream(model, config.traffic.cases[arrival.case], config.limits, uuid.uuid4().hex)
        except ServerError as error:
            return replace(record, end_s=now_s(), error=str(error))
        finally:
            on_end()
        return replace(
            record,
            end_s=answer.finished_at - started,
            chunk_times_s=[arrived - started for arrived in answer.chunk_times],
            num_tokens=answer.num_tokens,
            num_prompt_tokens=answer.num_prompt_tokens,
        )

    tasks = []
    async with asyncio.TaskGroup() as group:
        for arrival in arrivals:
            while (early_s := arrival.at_s - now_s()) > 0:
                await asyncio.sleep(early_s)
            tasks.append(group.create_task(send(arrival)))
    return [task.result() for task in tasks]
