"""The actor that owns all request state and runs every step."""

import asyncio
from contextlib import suppress
from typing import Any

import ray

from ..core.config import SchedulerConfig
from ..core.requests import PastAnswer, Request, Update
from ..core.stats import EngineStats
from ..scheduler.engine_core import EngineCore
from ..scheduler.executor import TimedExecutor
from ..scheduler.grammars import Grammars
from ..scheduler.workers import WorkerKind
from .channel import Endpoint, answer_calls_async, listen
from .remote import RemoteDraft, RemoteTarget


class SchedulerActor:
    def __init__(self, tokenizer_json: str, end_token_id: int | None) -> None:
        """This runs while the workers load."""
        self._tokenizer_json, self._grammars = tokenizer_json, Grammars(tokenizer_json)
        with suppress(ValueError):  # which only a request for structured output will see
            self._grammars.model_index(end_token_id)

    async def start(self, config: SchedulerConfig, ranks: list[Any], draft: Any) -> list[str]:
        """Returns any warnings."""
        self._max_sequences = config.max_num_seqs
        self._target = RemoteTarget(ranks, config.max_num_seqs)
        self._draft = None if draft is None else RemoteDraft(draft, config.max_num_seqs)
        warnings = await self._target.connect() + (await self._draft.connect() if self._draft else [])
        workers = TimedExecutor(self._target, self._draft)
        await workers.calibrate(config)
        self._engine = EngineCore(config, workers, self._tokenizer_json, self._grammars)
        return warnings

    async def losses(self, timeout_s: float, known: list[WorkerKind]) -> dict[WorkerKind, str]:
        return await self._engine.losses(timeout_s, known)

    async def lose(self, part: WorkerKind, reason: str) -> None:
        """A frozen worker's connection would stay open."""
        self._engine.lose(part, reason)
        if remote := self._target if part == "target" else self._draft:
            remote.shutdown()

    async def replace(self, part: WorkerKind, actors: list[Any]) -> list[str]:
        """Returns any warnings."""
        if part == "target":
            self._target = RemoteTarget(actors, self._max_sequences)
            warnings = await self._target.connect()
            self._engine.replace_target(self._target)
        else:
            self._draft = RemoteDraft(actors[0], self._max_sequences)
            warnings = await self._draft.connect()
            self._engine.replace_draft(self._draft)
        return warnings

    async def open_channel(self) -> Endpoint:
        """For `next_updates`, which follows every step."""
        loop = asyncio.get_running_loop()
        return listen(
            ray.util.get_node_ip_address(),
            lambda line: asyncio.run_coroutine_threadsafe(answer_calls_async(line, self.next_updates), loop).result(),
        )

    async def submit(self, requests: list[Request]) -> None:
        self._engine.submit(requests)

    async def abort(self, request_ids: list[int]) -> None:
        self._engine.abort(request_ids)

    async def has_begun(self, request_ids: list[int]) -> bool:
        return self._engine.has_begun(request_ids)

    async def next_updates(self) -> list[Update]:
        return await self._engine.next_updates()

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        self._engine.reset_memory(answers)

    async def stats(self) -> EngineStats:
        return self._engine.stats()
