"""The bounded cache of adapters' weights in host memory, from which the ranks load them."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from ...core.requests import AdapterRef
from ...model.adapters.weights import Adapter
from ..engine.protocol import Engine
from ..inputs.tokenizer_info import TokenizerInfo
from .registry import Registration


def share_adapter(engine: Engine, weights: Adapter, digest: str) -> AdapterRef:
    """Offers the weights to the ranks, and returns what the scheduler needs to know of them."""
    return AdapterRef(digest, engine.share(weights), weights.vocab_size, weights.invocation_ids, weights.changes_prefix)


@dataclass(slots=True)
class CachedAdapter:
    ref: AdapterRef
    tokenizer_info: TokenizerInfo
    num_pins: int = 0  # Each request that is with the scheduler holds one.
    names: set[str] = field(default_factory=set)  # It was read for these. Without any, it leaves with its last pin.
    registration: Registration | None = None  # This keeps an adapter from memory known for as long as it is cached.


class HostCache:
    """Holds at most `capacity` adapters by digest, and evicts the least recently used one that is not pinned."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.adapters: OrderedDict[str, CachedAdapter] = OrderedDict()  # The least recently used comes first.
        # Pins are granted in order of arrival, so that requests for cached adapters cannot starve one that needs room.
        self._pin_order = asyncio.Lock()
        self._was_unpinned = asyncio.Event()

    def add(self, name: str, adapter: CachedAdapter) -> CachedAdapter | None:
        """Returns the cache's entry for the adapter, or None if the cache is full of pinned adapters."""
        digest = adapter.ref.digest
        if digest not in self.adapters and len(self.adapters) == self._capacity:
            unpinned = next((key for key, cached in self.adapters.items() if not cached.num_pins), None)
            if unpinned is None:
                return None
            del self.adapters[unpinned]
        cached = self.adapters.setdefault(digest, adapter)
        cached.names.add(name)
        return cached

    async def pin(self, digest: str) -> CachedAdapter | None:
        """Pins the adapter if it is cached, and returns None if it is not."""
        async with self._pin_order:
            if (cached := self.adapters.get(digest)) is not None:
                cached.num_pins += 1
            return cached

    async def add_and_pin(self, name: str, adapter: CachedAdapter) -> CachedAdapter:
        """Waits until there is room for the adapter, and pins it."""
        async with self._pin_order:
            while (cached := self.add(name, adapter)) is None:
                self._was_unpinned.clear()
                await self._was_unpinned.wait()
            cached.num_pins += 1
            return cached

    def unpin(self, digest: str) -> None:
        cached = self.adapters[digest]
        cached.num_pins -= 1
        self.adapters.move_to_end(digest)
        self._drop_if_unused(cached)
        self._was_unpinned.set()

    def remove_name(self, name: str, except_digest: str | None = None) -> None:
        """Takes the name from the adapters that have it, and drops each that has no name or pin left."""
        for digest, cached in list(self.adapters.items()):
            if digest != except_digest:
                cached.names.discard(name)
                self._drop_if_unused(cached)

    def _drop_if_unused(self, cached: CachedAdapter) -> None:
        if not cached.names and not cached.num_pins:
            del self.adapters[cached.ref.digest]
