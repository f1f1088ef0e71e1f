"""The pools of one model, and the table of a sequence that uses more than one of them."""

from collections.abc import Iterator

from ..core.cache_layout import CacheLayout
from ..core.config import SchedulerConfig
from ..core.messages import Chunk
from .kv import BlockPool, BlockTable, Holding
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

    def new_table(self, token_ids: list[int], namespace: tuple[str | None, ...], lookahead: int = 0) -> BlockTable:
        if self.layout.is_hybrid:
            return HybridTable(self, token_ids, namespace, lookahead)
        return BlockTable(self.full, token_ids, namespace, lookahead)


class HybridTable(BlockTable):
    """A block table with a window, a recurrent state or both. All parts share one cursor, and so one prefix hit."""

    def __init__(self, pools: Pools, token_ids: list[int], namespace: tuple[str | None, ...], lookahead: int) -> None:
        super().__init__(pools.full, token_ids, namespace, lookahead)
        size = pools.full.block_size
        # This many blocks of the prompt can serve its next turn, and the same prompt again.
        repeated = (len(token_ids) - 1) // size
        continued = max(0, len(token_ids) - _REWRITTEN_TOKENS) // size
        # Another question about the same document parts from this prompt a little earlier.
        forked = max(0, len(token_ids) - pools.layout.window // 2) // size
        self._prompt_ends = (forked, continued, repeated)
        self.window = None
        if pools.window is not None:
            self.window = WindowTable(pools.window, self._keys.of_block, pools.layout.window, pools.step_tokens)
        if pools.states is not None:
            self.state = StateTable(pools.states, self._keys.of_block, (continued or repeated) * size)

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

    def count_cached(self) -> int:
        return self._resumable(len(self._hits())) * self.pool.block_size

    def open(self, max_cached: int | None = None) -> bool:
        hits = self._hits(max_cached)
        num_cached_blocks = self._resumable(len(hits))
        if self.window and not self.window.can_open(num_cached_blocks, self._blocks_for(len(self._token_ids))):
            return False
        if (self.state and not self.state.pool.num_free) or not self._open_with(hits[:num_cached_blocks]):
            return False
        if self.window:
            self.window.open(num_cached_blocks, (num_cached_blocks, len(hits), *self._prompt_ends))
        if self.state:
            self.state.open(self.num_computed, len(hits) * self.pool.block_size)
        return True

    def grow(self, num_tokens: int) -> None:
        super().grow(num_tokens)
        if self.window:
            self.window.grow(self._blocks_for(num_tokens))

    def chunk(self, token_ids: tuple[int, ...], start: int, sequence_id: int, earlier_end: int = 0) -> Chunk:
        window_table = self.window.blocks if self.window else ()
        slots = self.state.slots(start + len(token_ids), earlier_end) if self.state else None
        return Chunk(token_ids, start, self.blocks, sequence_id, window_table, slots)

    def advance(self, num_computed: int) -> None:
        num_published = self._num_published
        super().advance(num_computed)
        if self.window:
            self.window.advance(self.num_computed, range(num_published, self._num_published), len(self.blocks))
        if self.state:
            self.state.advance(self.num_computed)

    def detach(self) -> list[Holding]:
        return [*super().detach(), *(Holding(part.pool, part.detach()) for part in (self.window, self.state) if part)]
