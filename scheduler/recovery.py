"""Keeps track of lost workers, and takes in their replacements.

Without a target, requests wait. Without a draft, they go on with the other sources. The watchdog in `cluster/` asks
for the losses, and starts the new actors.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ..core.config import STEP_TIMEOUT_S
from ..core.errors import EngineError
from ..core.messages import DraftBatch, DraftReply, StepTag
from .executor import TimedExecutor
from .workers import DraftWorker, Target, WorkerKind

_STALE_REPLY = DraftReply(StepTag(-1, -1), ())


class Recovery:
    def __init__(
        self,
        executor: TimedExecutor,
        on_target_lost: Callable[[str], None],
        on_draft_lost: Callable[[str, DraftBatch | None], bool],
        wake: Callable[[], None],
    ) -> None:
        """`on_target_lost` gets the reason. `wake` starts the step loop, if it has stopped.

        `on_draft_lost` also gets any call that the actor was running, and returns True if an own draft may be at fault.
        """
        self._on_draft_lost = on_draft_lost
        self._executor = executor
        self._on_target_lost = on_target_lost
        self._wake = wake
        self.lost: dict[WorkerKind, str] = {}  # The value is the reason.
        self._newly_lost = asyncio.Event()
        # The draft changes only between steps, so these two wait for `apply_draft_change`.
        self._draft_error: str | None = None
        self._next_draft: DraftWorker | None = None
        self._has_draft = True
        self._draft_calls: list[DraftBatch] = []  # The actor takes these in order, so a crash is the first one's.
        self._is_loss_counted = False  # True once `on_draft_lost` has been called for the current actor
        self._is_own_drafts_fault = False

    async def propose(self, batch: DraftBatch) -> DraftReply:
        """Calls the draft for the proposer. A lost draft's reply is stale, so that the step goes on without it."""
        self._draft_calls.append(batch)
        try:
            return await self._executor.propose(batch)
        except EngineError as error:
            self.fail_draft(str(error))
            return _STALE_REPLY
        finally:
            self._draft_calls = [call for call in self._draft_calls if call is not batch]

    def fail_draft(self, reason: str) -> None:
        """Notes that a call to the draft actor has failed. The actor counts as lost once no plan is in flight."""
        self._draft_error = reason
        self._count_draft_loss(reason)

    def _count_draft_loss(self, reason: str) -> None:
        if not self._is_loss_counted:
            self._is_loss_counted = True
            self._is_own_drafts_fault = self._on_draft_lost(reason, next(iter(self._draft_calls), None))

    def take_own_drafts_fault(self) -> bool:
        """Returns True, once, if the draft actor was lost while it ran or loaded a fine-tune's own draft."""
        is_fault = self._is_own_drafts_fault
        self._is_own_drafts_fault = False
        return is_fault

    def lose(self, worker: WorkerKind, reason: str) -> None:
        if worker not in self.lost:
            self.lost[worker] = reason
            self._newly_lost.set()
            if worker == "target":
                self._on_target_lost(reason)
            else:
                self._count_draft_loss(reason)

    async def losses(self, timeout_s: float, known: Collection[WorkerKind]) -> dict[WorkerKind, str]:
        """Waits up to that long for a loss that is not yet known. A worker that never ends a step is lost too."""
        if self.lost.keys() <= {*known}:
            self._newly_lost.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._newly_lost.wait(), timeout_s)
        for worker, called_at in self._executor.called_at.items():
            if time.monotonic() - called_at > STEP_TIMEOUT_S:
                self.lose(worker, f"the {worker} did not finish a step within {STEP_TIMEOUT_S:g} s")
        return {worker: reason for worker, reason in self.lost.items() if worker not in known}

    def replace_target(self, target: Target) -> None:
        self.lose("target", "it was replaced")
        del self.lost["target"]
        self._executor.target = target
        self._wake()

    def replace_draft(self, draft: DraftWorker) -> None:
        self.lost.pop("draft", None)
        self._next_draft = draft
        self._wake()

    @property
    def has_draft(self) -> bool:
        """False while the scheduler goes on without a lost draft."""
        return self._has_draft

    @property
    def has_draft_change(self) -> bool:
        """True if the draft was lost or replaced, and the scheduler does not know it yet."""
        is_lost = self._draft_error is not None or "draft" in self.lost
        return self._next_draft is not None or (is_lost and self._has_draft)

    def apply_draft_change(self) -> bool:
        """Switches to the new draft, or to none, and returns True if there is one. No plan may be in flight."""
        if self._next_draft is not None:
            self._executor.draft = self._next_draft
            self._next_draft = None
            self._is_loss_counted = False
        elif self._draft_error is not None:
            self.lose("draft", self._draft_error)
        self._draft_error = None
        self._has_draft = "draft" not in self.lost
        return self._has_draft
