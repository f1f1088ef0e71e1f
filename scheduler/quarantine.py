"""Finds the request that keeps crashing the target, so that it fails alone."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from .sequence import Sequence

CRASHES_BEFORE_QUARANTINE = 2


class _Crashes(NamedTuple):
    number: int
    position: int  # The step of the latest crash reached this many of the sequence's tokens.


class Quarantine:
    """A sequence that was in two crashed steps runs alone, until it gets past them or the target crashes once more."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # While this holds a sequence, no other runs.
        self._crashes: WeakKeyDictionary[Sequence, _Crashes] = WeakKeyDictionary()

    def crash_count(self, sequence: Sequence) -> int:
        return self._crashes[sequence].number if sequence in self._crashes else 0

    def admit(self, sequence: Sequence) -> bool:
        """Quarantines a sequence that starts to run, if its crash count calls for that, and returns True if so."""
        if is_quarantined := self.crash_count(sequence) >= CRASHES_BEFORE_QUARANTINE:
            self.running.append(sequence)
        return is_quarantined

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)

    def record_crash(self, sequence: Sequence, position: int) -> bool:
        """Counts a crash in a step of this sequence. Returns True if it ran alone, and so must be the cause."""
        self._crashes[sequence] = _Crashes(self.crash_count(sequence) + 1, position)
        return sequence in self.running

    def record_progress(self, sequence: Sequence, position: int) -> None:
        """Clears the count of a sequence that has got past its latest crash."""
        if self._crashes and sequence in self._crashes and position >= self._crashes[sequence].position:
            del self._crashes[sequence]
            self.remove(sequence)
