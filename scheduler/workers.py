"""The protocols through which the step loop calls the workers.

Ray actors implement them, and so do objects in the same process. An EngineError from a call means that the worker
is lost.
"""

from collections.abc import Collection
from typing import Literal, Protocol

from ..core.draft_pool import DraftPool
from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef, DraftRef

WorkerKind = Literal["target", "draft"]


class Target(Protocol):
    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        """Loads an adapter while steps that do not use the slot go on. AdapterError means that it alone is at fault."""

    async def verify(self, batch: VerifyBatch) -> VerifyReply:
        """Runs a step. A second call may begin before the first returns, and the steps then run in that order."""


class Draft(Protocol):
    async def propose(self, batch: DraftBatch) -> DraftReply: ...


class DraftWorker(Draft, Protocol):
    async def load_draft(self, draft: DraftRef, kept: Collection[str]) -> DraftPool:
        """Frees the own drafts whose digests are not `kept`, and loads this one while steps go on.

        ModelError means that the draft alone is at fault.
        """
