"""Tracks which fine-tunes' own drafts are on the draft actor, are being loaded, or have been given up."""

import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from ..core.requests import DraftRef
from ..core.stats import EngineStats
from .quarantine import CRASHES_BEFORE_QUARANTINE

RETRY_S = 600.0  # A refused draft is tried again after this long, since the cause may have been a lack of memory.
_MAX_FAILURES = 1024  # Beyond this many, the oldest failure is forgotten.


@dataclass(frozen=True, slots=True, eq=False)
class DraftLoad:
    """One transfer of a draft to the draft actor. It is compared by identity, since the same one may be repeated."""

    draft: DraftRef


class _Failure(NamedTuple):
    error: str
    retry_at: float


class DraftSlots:
    """Drafts are named by their digests. The caller says which of them are in use, and so cannot be evicted."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        # The least recently used draft is first. The value is None once the load has ended.
        self._slots: OrderedDict[str, DraftLoad | None] = OrderedDict()
        self._last_users: dict[str, str] = {}  # Each draft with a slot has the name of a fine-tune that asked for it.
        self._replaced: set[str] = set()  # That fine-tune has since asked for another draft.
        self._failures: dict[str, _Failure] = {}
        self._crash_counts: Counter[str] = Counter()
        self._crashed_at = -inf
        self._num_loads = 0
        self._num_evictions = 0
        self._num_failures = 0

    @property
    def digests(self) -> frozenset[str]:
        """The drafts that are resident or being loaded."""
        return frozenset(self._slots)

    @property
    def is_full(self) -> bool:
        return len(self._slots) >= self._num_slots

    def is_resident(self, digest: str | None) -> bool:
        return digest is not None and digest in self._slots and self._slots[digest] is None

    def is_loading(self, digest: str) -> bool:
        return self._slots.get(digest) is not None

    def is_pending(self, load: DraftLoad) -> bool:
        """False once the load has ended, or the actor that it was meant for is gone."""
        return self._slots.get(load.draft.digest) is load

    def error(self, digest: str) -> str | None:
        """Returns why a draft is given up, if it is."""
        failure = self._failures.get(digest)
        return failure.error if failure and time.monotonic() < failure.retry_at else None

    def may_load(self, digest: str, in_use: Collection[str]) -> bool:
        """False if the draft has a slot or is given up. Drafts that keep crashing take turns, to show which does."""
        if digest in self._slots or self.error(digest):
            return False
        suspects = {key for key, count in self._crash_counts.items() if count >= CRASHES_BEFORE_QUARANTINE}
        return digest not in suspects or not any(key in self._slots and key in in_use for key in suspects)

    def least_used(self, in_use: Collection[str]) -> str | None:
        """Returns the draft to evict, if any can be. One that has been replaced goes first."""
        idle = [digest for digest, load in self._slots.items() if load is None and digest not in in_use]
        return max(idle, key=self.is_replaced, default=None)

    def is_replaced(self, digest: str | None) -> bool:
        return digest in self._replaced

    def note_users(self, users: Collection[tuple[str, str]]) -> None:
        """Takes the adapter's name and the draft's digest of each current request, to learn of swaps."""
        names = {name for name, _ in users if name}
        self._replaced.update(digest for digest, name in self._last_users.items() if name in names)
        for name, digest in users:
            if digest in self._slots:
                self._last_users[digest] = name
                self._replaced.discard(digest)

    def _free(self, digest: str) -> None:
        del self._slots[digest]
        self._last_users.pop(digest, None)
        self._replaced.discard(digest)

    def touch(self, digests: Iterable[str]) -> None:
        for digest in self._slots.keys() & digests:
            self._slots.move_to_end(digest)

    def start_load(self, draft: DraftRef, evicted: str | None) -> DraftLoad:
        if evicted is not None:
            self._free(evicted)
            self._num_evictions += 1
        load = self._slots[draft.digest] = DraftLoad(draft)
        return load

    def end_load(self, load: DraftLoad, error: str | None = None) -> None:
        digest = load.draft.digest
        if error is None:
            self._slots[digest] = None
            self._failures.pop(digest, None)
            self._num_loads += 1
        else:
            self._free(digest)
            self._give_up(digest, _Failure(error, time.monotonic() + RETRY_S))

    def _give_up(self, digest: str, failure: _Failure) -> None:
        self._num_failures += 1
        self._failures[digest] = failure
        if len(self._failures) > _MAX_FAILURES:
            del self._failures[next(iter(self._failures))]

    def record_crash(self, digests: Iterable[str], reason: str) -> None:
        """Counts a lost draft actor against the drafts that it was running or loading."""
        self._crashed_at = time.monotonic()
        for digest in digests:
            self._crash_counts[digest] += 1
            if self._crash_counts[digest] > CRASHES_BEFORE_QUARANTINE:
                error = f"the draft actor was lost {self._crash_counts.pop(digest)} times while it ran this draft"
                self._give_up(digest, _Failure(f"{error}: {reason}", inf))

    def record_success(self, digest: str, admitted_at: float) -> None:
        """Clears the crash count of a draft that has seen a sequence from start to end without a crash."""
        if admitted_at > self._crashed_at:
            del self._crash_counts[digest]

    def forget_weights(self) -> None:
        for digest in list(self._slots):
            self._free(digest)

    def with_counters(self, stats: EngineStats) -> EngineStats:
        return replace(
            stats,
            num_draft_loads=self._num_loads,
            num_draft_evictions=self._num_evictions,
            num_draft_failures=self._num_failures,
            resident_drafts=tuple(filter(self.is_resident, self._slots)),
            loading_drafts=tuple(filter(self.is_loading, self._slots)),
            draft_errors={digest: error for digest in self._failures if (error := self.error(digest))},
        )
