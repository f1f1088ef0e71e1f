"""The interface between the frontend and an engine, which is a scheduler together with its workers."""

from typing import Protocol

from ...core.config import EngineInfo
from ...core.requests import DraftRef, PastAnswer, Request, Update
from ...core.sleep import Tag
from ...core.stats import EngineStats
from ...model.adapters.base import Base
from ...model.adapters.weights import Adapter
from ...model.drafts.own import OwnDraft
from ...model.file_versions import WeightFiles
from ...scheduler.workers import WorkerKind


class Engine(Base, Protocol):
    """A started engine: `RayEngine` runs it in Ray actors, and `InProcessEngine` in the calling process.

    The coroutines all run on the frontend's event loop, and an EngineError from one means that the engine has stopped.
    `share` and the methods of `Base` may block, because they are called from the thread that reads an adapter.
    """

    info: EngineInfo
    weight_files: dict[WorkerKind, WeightFiles]  # The workers have loaded these versions, and keep to them.

    async def submit(self, requests: list[Request]) -> None:
        """Adds the requests to the scheduler's queue."""

    async def abort(self, request_ids: list[int]) -> None:
        """Ends these requests. Each that was still open confirms it with a last update."""

    async def set_draft(self, request_ids: list[int], draft: DraftRef | None) -> None:
        """Gives these requests another draft of their own, or none. Those that have ended are passed over."""

    async def has_begun(self, request_ids: list[int]) -> bool:
        """Returns True if any of these requests has left the queue."""

    async def next_updates(self) -> list[Update]:
        """Waits until there is an update, and returns all that were produced since the last call."""

    async def stats(self) -> EngineStats:
        """Returns the scheduler's counters. It answers during a step too."""

    async def reset_memory(self, answers: list[PastAnswer]) -> None:
        """Replaces the earlier answers that suffix lookup draws on."""

    async def pause(self) -> None:
        """Stops planning, and returns once no step or load is under way. Requests are still queued and aborted."""

    async def resume(self) -> None:
        """Goes on with the steps. The workers must be awake."""

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        """Empties the prefix caches. If requests are running, it either `preempts` them or returns False."""

    async def sleep(self, level: int) -> None:
        """Frees the memory of a paused engine's workers, at level 1 or 2. Running requests go back to the queue."""

    async def wake_up(self, tag: Tag) -> None:
        """Restores the weights, or after them the pools. After an error the engine is intact, and needs `sleep`."""

    async def watch(self) -> None:
        """Replaces lost workers until it is cancelled. It may return at once if no worker can be lost."""

    def share(self, weights: Adapter | OwnDraft) -> object:
        """Returns a reference through which the workers can load an adapter or a draft, for as long as it lives."""

    def close(self) -> None:
        """Frees the workers and all that they hold."""
