"""The workers, as the step loop sees them. Ray actors implement these, and so can objects in the same process.

An EngineError from a call means that the worker is lost.
"""

from typing import Literal, Protocol

from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef

WorkerKind = Literal["target", "draft"]


class Target(Protocol):
    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        """Runs beside steps that do not use the slot. Raises AdapterError if only this adapter is at fault."""

    async def verify(self, batch: VerifyBatch) -> VerifyReply: ...


class Draft(Protocol):
    async def propose(self, batch: DraftBatch) -> DraftReply: ...
