"""The bounded cache of drafts' weights in host memory, from which the draft actor loads them."""

import time
from collections.abc import Set

from ...core.requests import DraftRef


class DraftCache:
    """Holds drafts by digest: `min_drafts` of them, or as many as fit in `max_bytes` if that is more.

    Its methods take two sets of digests: `current` are those that a name stands for, and `in_use` are those of them
    that have open requests. Any other draft has been replaced, and only serves until its successor has been read.
    """

    def __init__(self, min_drafts: int, max_bytes: int) -> None:
        self._min_drafts = min_drafts
        self._max_bytes = max_bytes
        self._largest_bytes = 0  # An engine's drafts have one shape, so the largest one stands for them all.
        self.drafts: dict[str, DraftRef] = {}
        self._used_at: dict[str, float] = {}

    @property
    def _capacity(self) -> int:
        return max(self._min_drafts, self._largest_bytes and self._max_bytes // self._largest_bytes)

    def get(self, digest: str | None) -> DraftRef | None:
        return None if digest is None else self.drafts.get(digest)

    def touch(self, digest: str | None) -> None:
        if digest in self._used_at:
            self._used_at[digest] = time.monotonic()

    def room(self, current: Set[str | None], in_use: Set[str | None], idle_s: float) -> int:
        """Returns how many more drafts fit, if those that have been idle for `idle_s` may be dropped."""
        return self._capacity - len(self.drafts) + len(self._spare(current, in_use, idle_s))

    def add(self, ref: DraftRef, num_bytes: int, current: Set[str | None], in_use: Set[str | None]) -> None:
        """Adds the draft, unless its weights are already here or the cache is full of drafts in use."""
        self._largest_bytes = max(self._largest_bytes, num_bytes)
        if ref.digest in self.drafts or self.room(current, in_use, 0) <= 0:
            return
        while len(self.drafts) >= self._capacity:
            self._drop(self._spare(current, in_use, 0)[0])
        self.drafts[ref.digest] = ref
        self._used_at[ref.digest] = time.monotonic()

    def keep_only(self, digests: Set[str | None]) -> None:
        for digest in [digest for digest in self.drafts if digest not in digests]:
            self._drop(digest)

    def _spare(self, current: Set[str | None], in_use: Set[str | None], idle_s: float) -> list[str]:
        """Returns the drafts that may be dropped: first the replaced ones, and then the least recently used."""
        now = time.monotonic()
        replaced = [digest for digest in self.drafts if digest not in current]
        idle = [digest for digest in self.drafts if digest in current and digest not in in_use]
        return replaced + sorted((d for d in idle if now - self._used_at[d] >= idle_s), key=self._used_at.__getitem__)

    def _drop(self, digest: str) -> None:
        del self.drafts[digest]
        del self._used_at[digest]
