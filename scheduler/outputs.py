"""The queue of updates from the step loop to the caller."""

import asyncio

from ..core.errors import EngineError, first_line
from ..core.requests import Update


class OutputQueue:
    def __init__(self) -> None:
        self._pending: list[Update] = []
        self._changed = asyncio.Event()
        self.failure: BaseException | None = None  # This is the first error that stopped the engine.

    def put(self, updates: list[Update]) -> None:
        if updates:
            self._pending += updates
            self._changed.set()

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self._changed.set()

    async def take_all(self) -> list[Update]:
        """Waits for an update, and returns all that are pending, so messages never pile up behind a slow caller."""
        while not self._pending:
            if self.failure is not None:
                raise EngineError(f"the engine has stopped: {first_line(self.failure)}") from self.failure
            await self._changed.wait()
            self._changed.clear()
        updates = self._pending
        self._pending = []
        return updates
