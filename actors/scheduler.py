"""The actor that owns all request state and runs every step."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import ray

from ..core import wire
from ..core.config import SchedulerConfig
from ..core.requests import DraftRef, PastAnswer, Request, Update
from ..core.stats import EngineStats
from ..scheduler.engine_core import EngineCore
from ..scheduler.executor import TimedExecutor
from ..scheduler.grammars import Grammars
from ..scheduler.workers import WorkerKind
from .channel import Endpoint, listen, serve_calls_async
from .remote import RemoteDraft, RemoteTarget


class SchedulerActor:
    """The actor that hosts an `EngineCore` and connects it to the worker actors."""

    def __init__(self, tokenizer_json: str, end_token_id: int | None) -> None:
        """Indexes the vocabulary for grammars, while the workers are still loading."""
        self._tokenizer_json = tokenizer_json
        self._grammars = Grammars(tokenizer_json)
        # A tokenizer that cannot be indexed fails only the requests for structured output.
        with suppress(ValueError):
            self._grammars.model_index(end_token_id)

    async def heartbeat(self) -> None:
        """Returns at once. After the first start, `losses` serves as the heartbeat."""

    async def start(self, config: SchedulerConfig, ranks: list[Any], draft: Any) -> list[str]:
        """Connects to the workers, calibrates the cost model, and returns any warnings."""
        self._config = config
        self._target = RemoteTarget(ranks, config.max_num_seqs, config.runs_ahead)
        self._draft = None if draft is None else RemoteDraft(draft, config.max_num_seqs)
        warnings = await self._target.connect() + (await self._draft.connect() if self._draft else [])
        executor = TimedExecutor(self._target, self._draft)
        await executor.calibrate(config)
        self._engine = EngineCore(config, executor, self._tokenizer_json, self._grammars)
        return warnings

    async def losses(self, timeout_s: float, known: list[WorkerKind]) -> dict[WorkerKind, str]:
        return await self._engine.recovery.losses(timeout_s, known)

    async def lose(self, worker: WorkerKind, reason: str) -> bool:
        """Marks a worker as lost and closes its connection, which would stay open if the worker is only frozen.

        Returns True if a fine-tune's own draft may have caused the loss.
        """
        self._engine.recovery.lose(worker, reason)
        if remote := self._target if worker == "target" else self._draft:
            remote.shutdown()
        return worker == "draft" and self._engine.recovery.take_own_drafts_fault()

    async def replace(self, worker: WorkerKind, actors: list[Any]) -> list[str]:
        """Connects to the new actors of a lost worker, and returns any warnings."""
        if worker == "target":
            self._target = RemoteTarget(actors, self._config.max_num_seqs, self._config.runs_ahead)
            warnings = await self._target.connect()
            self._engine.recovery.replace_target(self._target)
        else:
            self._draft = RemoteDraft(actors[0], self._config.max_num_seqs)
            warnings = await self._draft.connect()
            self._engine.recovery.replace_draft(self._draft)
        return warnings

    async def open_channel(self) -> Endpoint:
        """Opens a direct channel for `next_updates`, whose replies follow every step."""
        loop = asyncio.get_running_loop()

        async def encoded_updates() -> bytes:
            return wire.encode(await self.next_updates())

        def serve(connection: socket.socket) -> None:
            asyncio.run_coroutine_threadsafe(serve_calls_async(connection, encoded_updates), loop).result()

        return listen(ray.util.get_node_ip_address(), serve)

    async def submit(self, requests: list[Request]) -> None:
        self._engine.submit(requests)

    async def abort(self, request_ids: list[int]) -> None:
        self._engine.abort(request_ids)

    async def set_draft(self, request_ids: list[int], draft: DraftRef | None) -> None:
        self._engine.set_draft(request_ids, draft)

    async def has_begun(self, request_ids: list[int]) -> bool:
        return self._engine.has_begun(request_ids)

    async def next_updates(self) -> list[Update]:
        return await self._engine.next_updates()

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        self._engine.reset_memory(answers)

    async def pause(self) -> None:
        await self._engine.pause()

    async def resume(self) -> None:
        self._engine.resume()

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        return await self._engine.reset_prefix_cache(preempts)

    async def forget_device_memory(self) -> None:
        self._engine.forget_device_memory()

    async def stats(self) -> EngineStats:
        return self._engine.stats()
