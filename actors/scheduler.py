"""The actor that owns all request state and runs every step."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from ray.exceptions import ObjectLostError, RayError, RayTaskError

from ..core.config import SchedulerConfig
from ..core.errors import AdapterError, EngineError, first_line
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef, Answered, Request, Update
from ..core.stats import EngineStats
from ..scheduler.engine import Engine
from ..scheduler.meter import Meter


def root_cause(error: BaseException) -> BaseException:
    """The actor's own error, without the wrapper in which Ray delivers it."""
    return root_cause(error.cause) if isinstance(error, RayTaskError) else error


async def _answer(role: str, call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RayError as error:
        raise EngineError(f"{role} failed: {first_line(root_cause(error))}") from error


class _RemoteTarget:
    def __init__(self, ranks: list[Any]) -> None:
        self._ranks = ranks
        self._verify_and_share = ranks[0].verify_and_share.options(num_returns=2)

    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        # Ray opens the reference on each rank, so the weights never pass through this process.
        loads = asyncio.gather(*(rank.load_adapter.remote(slot, adapter.weights) for rank in self._ranks))
        try:
            await loads
        except (RayTaskError, ObjectLostError) as error:
            raise AdapterError(f"the adapter could not be loaded: {first_line(root_cause(error))}") from None

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        if any(item.shares_states for item in batch.items):
            first, states = self._verify_and_share.remote(batch)
        else:
            first, states = self._ranks[0].verify.remote(batch), None
        calls = [first, *(rank.verify.remote(batch) for rank in self._ranks[1:])]
        replies = await asyncio.gather(*(_answer(f"target rank {i}", call) for i, call in enumerate(calls)))
        reply: VerifyReply = replies[0]
        return replace(reply, states=states)


class _RemoteDraft:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def propose(self, batch: DraftBatch) -> DraftReply:
        # As arguments of their own, Ray opens the references on the way, with no further round trip.
        places: dict[object, int] = {}
        batch = batch.with_states(lambda states: places.setdefault(states, len(places)))
        reply: DraftReply = await _answer("the draft", self._actor.propose.remote(batch, *places))
        return reply


class SchedulerActor:
    async def start(self, config: SchedulerConfig, ranks: list[Any], draft: Any, tokenizer_json: str) -> None:
        remote_draft = None if draft is None else _RemoteDraft(draft)
        workers = Meter(_RemoteTarget(ranks), remote_draft)
        await workers.calibrate(config)
        self._engine = Engine(config, workers, tokenizer_json)

    async def submit(self, requests: list[Request]) -> None:
        self._engine.submit(requests)

    async def abort(self, request_ids: list[int]) -> None:
        self._engine.abort(request_ids)

    async def next_updates(self) -> list[Update]:
        return await self._engine.next_updates()

    async def reset_memory(self, answers: list[Answered]) -> None:
        self._engine.reset_memory(answers)

    async def stats(self) -> EngineStats:
        return self._engine.stats()
