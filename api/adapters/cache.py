"""The bounded cache of adapters' weights in host memory, from which the ranks load them."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass

from ...core.requests import AdapterRef
from ..inputs.tokenizer_info import TokenizerInfo


@dataclass(slots=True)
class CachedAdapter:
    ref: AdapterRef
    tokenizer_info: TokenizerInfo
    num_pins: int = 0  # Each request that is with the scheduler holds one.
    is_retired: bool = False  # True if no name stands for it any more, so that it leaves with its last pin.


class HostCache:
    """Holds at most `capacity` adapters by digest, and evicts the least recently used one that is not pinned."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.adapters: OrderedDict[str, CachedAdapter] = OrderedDict()  # The least recently used comes first.
        # Pins are granted in order of arrival, so that requests for cached adapters cannot starve one that needs room.
        self._pin_order = asyncio.Lock()
        self._was_unpinned = asyncio.Event()

    def add(self, adapter: CachedAdapter) -> CachedAdapter | None:
        """Returns the cache's entry for the adapter, or None if the cache is full of pinned adapters."""
        digest = adapter.ref.digest
        if digest not in self.adapters and len(self.adapters) == self._capacity:
            unpinned = next((key for key, cached in self.adapters.items() if not cached.num_pins), None)
            if unpinned is None:
                return None
            del self.adapters[unpinned]
        cached = self.adapters.setdefault(digest, adapter)
        cached.is_retired = False
        return cached

    async def pin(self, digest: str) -> CachedAdapter | None:
        """Pins the adapter if it is cached, and returns None if it is not."""
        async with self._pin_order:
            if (cached := self.adapters.get(digest)) is not None:
                cached.num_pins += 1
            return cached

    async def add_and_pin(self, adapter: CachedAdapter) -> CachedAdapter:
        """Waits until there is room for the adapter, and pins it."""
        async with self._pin_order:
            while (cached := self.add(adapter)) is None:
                self._was_unpinned.clear()
                await self._was_unpinned.wait()
            cached.num_pins += 1
            return cached

    def unpin(self, digest: str) -> None:
        cached = self.adapters[digest]
        cached.num_pins -= 1
        self.adapters.move_to_end(digest)
        if cached.is_retired:
            self.retire(digest)
        self._was_unpinned.set()

    def retire(self, digest: str) -> None:
        """Drops the adapter as soon as it is not pinned."""
        if (cached := self.adapters.get(digest)) is not None:
            cached.is_retired = True
            if not cached.num_pins:
                del self.adapters[digest]
