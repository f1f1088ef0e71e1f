"""The pools of one model, and the table of a sequence that uses more than one of them."""

from collections.abc import Iterator

from ..core.cache_layout import CacheKind, CacheLayout
from ..core.config import SchedulerConfig
from ..core.messages import BlockCopy, Chunk
from .block_pool import BlockPool, Holding
from .kv import BlockTable
from .prefix_keys import CacheScope
from .states import StateTable
from .windows import WindowTable

# A chat template may render this many of a prompt's last tokens differently in the next turn.
_REWRITTEN_TOKENS = 8


class Pools:
    """The target's pools or the draft's, one for each kind of cache.

    There is always one for full attention. In a model without such layers, its blocks have no memory behind them.
    """

    def __init__(self, name: str, layout: CacheLayout, config: SchedulerConfig) -> None:
        sizes = config.pool_sizes
        settings = (config.block_size, config.enable_prefix_caching)
        self.layout = layout
        self.step_tokens = config.max_num_batched_tokens
        self.full = BlockPool(name, sizes.num_blocks, *settings)
        self.window = BlockPool(f"{name}'s window", sizes.num_window_blocks, *settings) if layout.window else None
        self.states = BlockPool(f"{name}'s state", sizes.num_states, *settings) if layout.state_bytes else None

    def __iter__(self) -> Iterator[BlockPool]:
        return (pool for pool in (self.full, self.window, self.states) if pool is not None)

    @property
    def num_free_blocks(self) -> int:
        """How many tables could each grow by a block."""
        return min(pool.num_free for pool in (self.full, self.window) if pool is not None)

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - pool.num_free / pool.num_blocks for pool in self)

    def new_table(self, token_ids: list[int], scope: CacheScope) -> BlockTable:
        if self.layout.is_hybrid:
            return HybridTable(self, token_ids, scope)
        return BlockTable(self.full, token_ids, scope)


class HybridTable(BlockTable):
    """A block table with a window, a recurrent state or both. All parts share one cursor, and so one prefix hit."""

    def __init__(self, pools: Pools, token_ids: list[int], scope: CacheScope) -> None:
        super().__init__(pools.full, token_ids, scope)
        size = pools.full.block_size
        # This many blocks of the prompt can serve its next turn, and the same prompt again.
        repeated = (len(token_ids) - 1) // size
        continued = max(0, len(token_ids) - _REWRITTEN_TOKENS) // size
        # Another question about the same document parts from this prompt a little earlier.
        forked = max(0, len(token_ids) - pools.layout.window // 2) // size
        # The base model and other activated LoRAs share the blocks before the invocation.
        invoked = scope.adapter_start // size if scope.adapter_start < len(token_ids) else 0
        self._prompt_ends = (forked, continued, repeated, invoked, self._blocks_for(scope.fork_at))
        self.window = None
        if pools.window is not None:
            self.window = WindowTable(pools.window, self._keys.of_block, pools.layout.window, pools.step_tokens)
        if pools.states is not None:
            prompt_end = min(continued or repeated, invoked or repeated) * size
            self.state = StateTable(pools.states, self._keys.before, prompt_end, scope.fork_at)

    @property
    def capacity(self) -> int:
        return min(super().capacity, self.window.capacity) if self.window else super().capacity

    @property
    def num_allocated(self) -> int:
        return len(self.window.blocks) * self.pool.block_size if self.window else super().num_allocated

    def _resumable(self, num_blocks: int) -> int:
        """Returns the longest part of a hit in the full-attention blocks that the other caches have too, in blocks."""
        lengths = self.window.resumable(num_blocks) if self.window else range(1, num_blocks + 1)
        size = self.pool.block_size
        return next((n for n in reversed(lengths) if self.state is None or self.state.has_snapshot(n * size)), 0)

    def _find_tail(self, num_hits: int, max_cached: int | None = None) -> bytes | None:
        if (key := super()._find_tail(num_hits, max_cached)) is None:
            return None
        if self.window and num_hits and num_hits not in self.window.resumable(num_hits):
            return None
        return key if all(part.pool.find(key) is not None for part in (self.window, self.state) if part) else None

    def _open_with(self, hits: list[int], num_used: int, tail: bytes | None) -> bool:
        window = self.window
        sources = window.pool.find_all([tail]) if window and tail else []
        if window and not window.can_open(num_used, self._blocks_for(len(self._token_ids)), sources):
            return False
        if (self.state and not self.state.pool.num_free) or not super()._open_with(hits, num_used, tail):
            return False
        if window:
            window.open(num_used, (num_used, len(hits), *self._prompt_ends))
            for source in sources:
                window.pool.share(source)
                window.grow(num_used + 1)
                self._plan_copy(window.pool, BlockCopy(CacheKind.WINDOW, source, window.blocks[num_used]))
        if self.state:
            self.state.open(self.num_computed, len(hits) * self.pool.block_size)
        return True

    def step_end(self, start: int) -> int:
        # A step takes one snapshot, so the one for the other samples gets a step of its own.
        if self.state and self.pool.prefix_caching:
            boundary = (self._blocks_for(self.scope.fork_at) - 1) * self.pool.block_size
            if start < boundary:
                return boundary
        return super().step_end(start)

    def grow(self, num_tokens: int) -> None:
        super().grow(num_tokens)
        if self.window:
            self.window.grow(self._blocks_for(num_tokens))

    def chunk(self, token_ids: tuple[int, ...], start: int, sequence_id: int, earlier_end: int = 0) -> Chunk:
        window_table = self.window.blocks if self.window else ()
        slots = self.state.slots(start + len(token_ids), earlier_end) if self.state else None
        copies = self._copies and self._copies_before(start, earlier_end)
        return Chunk(token_ids, start, self.blocks, sequence_id, window_table, slots, copies)

    def advance(self, num_computed: int) -> None:
        num_published = self._num_published
        super().advance(num_computed)
        if self.window:
            self.window.advance(self.num_computed, range(num_published, self._num_published), len(self.blocks))
        if self.state:
            self.state.advance(self.num_computed)

    def _publish_tail(self, index: int, key: bytes) -> None:
        super()._publish_tail(index, key)
        if self.window:
            self.window.pool.publish(self.window.blocks[index], key)

    def detach(self) -> list[Holding]:
        return [*super().detach(), *(Holding(part.pool, part.detach()) for part in (self.window, self.state) if part)]
