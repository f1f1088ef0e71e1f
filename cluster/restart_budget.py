"""The count behind `max_restarts`, which limits the restarts in a row that do no good."""

import time
from collections.abc import Callable

from ..core.config import STEP_TIMEOUT_S
from ..core.draft_spec import DraftSpec
from ..core.requests import Update
from ..scheduler.workers import WorkerKind

_STABLE_S = 2 * STEP_TIMEOUT_S  # After this long without a fault, earlier restarts do not count.


class RestartBudget:
    """Counts the restarts of the target and of the draft. A count goes back to zero once that worker proves useful."""

    def __init__(
        self, max_restarts: int, draft_spec: DraftSpec | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_restarts = max_restarts
        self._draft_spec = draft_spec
        self._clock = clock
        self._counts: dict[WorkerKind, int] = {}
        self._is_draft_down = False
        self._recovered_at = clock()
        self._has_served_token = False  # This goes back to False each time that a request fails.

    def on_loss(self, kind: WorkerKind) -> None:
        self._is_draft_down |= kind == "draft"
        if self._clock() - self._recovered_at > _STABLE_S:
            self._counts.clear()

    def take(self, kind: WorkerKind, is_own_drafts_fault: bool = False) -> int | None:
        """Counts one more restart and returns its number, from 1. Returns None if the budget is used up.

        A loss that a fine-tune's own draft may have caused uses none of it. The scheduler gives that draft up.
        """
        count = self._counts.get(kind, 0)
        if count >= self._max_restarts:
            return None
        self._counts[kind] = count if is_own_drafts_fault else count + 1
        return count + 1

    def on_recovery(self, kind: WorkerKind) -> None:
        self._is_draft_down &= kind != "draft"
        self._recovered_at = self._clock()

    def observe(self, update: Update) -> None:
        """Resets the counts of the workers that saw a request to its end.

        A request that fails counts too, because it may have been what crashed the target. But it counts only if a token
        was served since the last failure: a target that crashes in every step fails one request after another.
        """
        finish = update.finish
        self._has_served_token |= bool(update.token_ids)
        # An error that names a field was raised before the request reached any worker.
        if finish is None or finish.reason == "abort" or finish.param is not None:
            return
        if finish.reason == "error":
            had_served_token = self._has_served_token
            self._has_served_token = False
            if not had_served_token:
                return
        self._counts.pop("target", None)
        if not self._is_draft_down and self._was_drafted(update):
            self._counts.pop("draft", None)

    def _was_drafted(self, update: Update) -> bool:
        """True if the draft actor, and not only a lookup, proposed tokens for this finished request."""
        if update.speculation is None:
            return False
        if self._draft_spec is None:
            return update.speculation.own_draft_digest is not None
        return self._draft_spec.method in update.speculation.by_source
