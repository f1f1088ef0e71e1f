"""Splits the wall time of the steps between the draft, the target, the scheduler and the messages."""

from collections.abc import Callable

from ..core.stats import StepTimes


class StepTimer:
    """Time in which no worker has a call is the scheduler's. Time in which both have one is overlapped.

    A call that was sent ahead counts as open only once the scheduler waits for it.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._num_open_calls = 0
        self._updated_at = clock()
        self._scheduler_s = 0.0
        self.total_overlapped_s = 0.0
        self.restart()

    def _update(self) -> float:
        now = self._clock()
        if self._num_open_calls == 0:
            self._scheduler_s += now - self._updated_at
        elif self._num_open_calls == 2:
            self.total_overlapped_s += now - self._updated_at
        self._updated_at = now
        return now

    def restart(self) -> None:
        """Begins the next step's account."""
        self._update()
        self._scheduler_s = self._draft_s = self._target_s = self._messages_s = 0.0
        self._drafting_s = self._rejected_s = 0.0
        self._num_rejected_tokens = 0
        self._ahead_s = 0.0
        self._overlapped_before_s = self.total_overlapped_s

    def open_call(self) -> float:
        """Notes that a call to a worker begins, and returns the time."""
        now = self._update()
        self._num_open_calls += 1
        return now

    def close_call(self) -> float:
        """Notes that a call to a worker has ended, and returns the time."""
        now = self._update()
        self._num_open_calls -= 1
        return now

    def add_call(self, is_draft: bool, call_s: float, busy_s: float) -> None:
        """Books a call that took `call_s`, and for which the worker computed for `busy_s`.

        That is the longer of the two if the call was sent ahead. The scheduler has then worked beside the target.
        """
        self._messages_s += max(0.0, call_s - busy_s)
        self._ahead_s += max(0.0, busy_s - call_s)
        if is_draft:
            self._draft_s += busy_s
            self._drafting_s += call_s
        else:
            self._target_s += busy_s

    def add_rejected(self, num_tokens: int, seconds: float) -> None:
        """Books proposed tokens that the target rejected, and the part of its call that their rows took."""
        self._num_rejected_tokens += num_tokens
        self._rejected_s += seconds

    def read(self, num_sequences: int, num_tokens: int) -> StepTimes:
        """Returns the account since the last restart, as one step that emitted that many tokens."""
        self._update()
        parts = (self._draft_s, self._target_s, self._scheduler_s, self._messages_s)
        overlapped_s = self.total_overlapped_s - self._overlapped_before_s + self._ahead_s
        speculation = (self._drafting_s, self._rejected_s, self._num_rejected_tokens)
        return StepTimes(1, num_sequences, num_tokens, *parts, overlapped_s, *speculation)
