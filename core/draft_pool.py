"""The one KV pool that all of an engine's drafts share, and the memory in which it must fit."""

from dataclasses import dataclass

from .cache_layout import CacheLayout, PoolSizes
from .draft_spec import DraftSpec


@dataclass(frozen=True, slots=True)
class DraftPool:
    """What the drafts on one draft actor have in common. The shared draft decides it, or else the first one loaded."""

    spec: DraftSpec
    layout: CacheLayout
    sizes: PoolSizes
    state_width: int  # The target shares this many values with a draft for each token.


@dataclass(frozen=True, slots=True)
class DraftRoom:
    """The memory that start-up has left to fine-tunes' own drafts."""

    sizes: PoolSizes  # The drafts' pools have these sizes, or are smaller to stay within `pool_bytes`.
    pool_bytes: int | None = None  # This much is set aside for the pools, if no shared draft has allocated them.
    working_bytes: int = 0  # A draft's weights must leave this much of the device free, for the steps.

    def sizes_for(self, layout: CacheLayout, block_size: int) -> PoolSizes:
        """Returns the sizes of the pools for drafts with this layout."""
        wanted = layout.pool_bytes(self.sizes, block_size)
        if self.pool_bytes is None or wanted <= self.pool_bytes:
            return self.sizes
        return PoolSizes(*(max(1, size * self.pool_bytes // wanted) for size in self.sizes))
