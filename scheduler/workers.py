"""The workers, as the step loop sees them. Ray actors implement these, and so can objects in the same process."""

from typing import Protocol

from ..core.messages import DraftBatch, DraftReply, VerifyBatch, VerifyReply
from ..core.requests import AdapterRef


class Target(Protocol):
    async def load_adapter(self, slot: int, adapter: AdapterRef) -> None:
        """Runs beside steps that do not use the slot. Raises AdapterError if only this adapter is at fault."""

    async def verify(self, batch: VerifyBatch) -> VerifyReply: ...


class Draft(Protocol):
    async def propose(self, batch: DraftBatch) -> DraftReply: ...
