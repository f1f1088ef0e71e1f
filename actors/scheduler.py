"""The actor that owns all request state and runs every step."""

import asyncio
from contextlib import suppress
from typing import Any

import ray

from ..core.config import SchedulerConfig
from ..core.requests import Answered, Request, Update
from ..core.stats import EngineStats
from ..scheduler.engine import Engine
from ..scheduler.grammars import Grammars
from ..scheduler.meter import Meter
from .channel import Invitation, answer_calls_async, invite
from .remote import RemoteDraft, RemoteTarget


class SchedulerActor:
    def __init__(self, tokenizer_json: str, end_token_id: int | None) -> None:
        """This runs while the workers load."""
        self._tokenizer_json, self._grammars = tokenizer_json, Grammars(tokenizer_json)
        with suppress(ValueError):  # which only a request for structured output will see
            self._grammars.model_index(end_token_id)

    async def start(self, config: SchedulerConfig, ranks: list[Any], draft: Any, timeout_s: float | None) -> list[str]:
        """Returns any warnings."""
        target = RemoteTarget(ranks, config.max_num_seqs, timeout_s)
        remote_draft = None if draft is None else RemoteDraft(draft, config.max_num_seqs)
        warnings = await target.connect() + (await remote_draft.connect() if remote_draft else [])
        workers = Meter(target, remote_draft)
        await workers.calibrate(config)
        self._engine = Engine(config, workers, self._tokenizer_json, self._grammars)
        return warnings

    async def open_channel(self) -> Invitation:
        """For `next_updates`, which follows every step."""
        loop = asyncio.get_running_loop()
        return invite(
            ray.util.get_node_ip_address(),
            lambda line: asyncio.run_coroutine_threadsafe(answer_calls_async(line, self.next_updates), loop).result(),
        )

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
