"""Keeps the books of one sequence's blocks in the paged KV cache."""

from typing import TYPE_CHECKING

from ..core.cache_layout import CacheKind
from ..core.messages import BlockCopy, Chunk
from .block_pool import BlockPool, Holding
from .prefix_keys import CacheScope, PrefixKeys

if TYPE_CHECKING:
    from .states import StateTable


class BlockTable:
    """One sequence's blocks in one pool, and the cursor up to which they hold its committed tokens.

    A request's samples share the full blocks before `scope.fork_at`. The block in which that position lies is their
    *tail*. It is cached while it is partly filled, and each sample goes on in a copy of it.
    """

    state: "StateTable | None" = None  # Only a `HybridTable` has one.

    def __init__(self, pool: BlockPool, token_ids: list[int], scope: CacheScope) -> None:
        self.pool = pool
        self.scope = scope
        # Messages hold this very tuple, so a channel and a worker see at once that the table has not changed.
        self.blocks: tuple[int, ...] = ()
        self.num_computed = 0  # This stays below len(token_ids), since the newest token has no KV yet.
        self._token_ids = token_ids  # This is the sequence's own list, which only ever grows.
        self._keys = PrefixKeys(token_ids, pool.block_size, scope)
        self._uses_cache = pool.prefix_caching or scope.fork_at > 0
        self._num_published = 0
        self._has_tail_to_publish = False
        self._copies: tuple[BlockCopy, ...] = ()  # The first step makes these, and `_sources` holds what they read.
        self._sources: list[Holding] = []

    @property
    def capacity(self) -> int:
        """The number of tokens that the table could hold if it took every free block."""
        return (len(self.blocks) + self.pool.num_free) * self.pool.block_size

    @property
    def num_allocated(self) -> int:
        """The number of tokens that a step may reach with the blocks that the table has."""
        return len(self.blocks) * self.pool.block_size

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.pool.block_size)

    def _max_cached(self, max_cached: int | None) -> int:
        # The last token always runs, for its logits, so nothing is ever written into a shared block.
        return len(self._token_ids) - 1 if max_cached is None else max_cached

    def _hits(self, max_cached: int | None = None) -> list[int]:
        hits = []
        for index in range(self._max_cached(max_cached) // self.pool.block_size if self._uses_cache else 0):
            if (block := self.pool.find(self._keys.of_block(index))) is None:
                break
            hits.append(block)
        return hits

    def _resumable(self, num_blocks: int) -> int:
        """Returns the longest part of a hit from which the sequence can start, in blocks."""
        return num_blocks

    def _find_tail(self, num_hits: int, max_cached: int | None = None) -> bytes | None:
        """Returns the tail's key if the sequence can start from it, after a hit of that many blocks."""
        fork_at = self.scope.fork_at
        if not 0 < fork_at - num_hits * self.pool.block_size < self.pool.block_size:
            return None
        key = self._keys.before(fork_at)
        return key if fork_at <= self._max_cached(max_cached) and self.pool.find(key) is not None else None

    def count_cached(self) -> int:
        """Returns how many tokens `open` would find in the cache."""
        num_hits = len(self._hits())
        return self.scope.fork_at if self._find_tail(num_hits) else self._resumable(num_hits) * self.pool.block_size

    def _key_after(self, position: int) -> bytes | None:
        """Returns the key of the next block or tail that ends after this position, and before the newest token."""
        end = position - position % self.pool.block_size + self.pool.block_size
        if position < self.scope.fork_at:
            end = min(end, self.scope.fork_at)
        return self._keys.before(end) if self._uses_cache and end < len(self._token_ids) else None

    def upcoming_key(self) -> bytes | None:
        """Returns the next key that an open table will add to the cache for the tokens so far, if there is one."""
        return self._key_after(self.num_computed)

    def missing_key(self) -> bytes | None:
        """Returns the first key that `open` would look for in vain, if there is one."""
        key = self._key_after(len(self._hits()) * self.pool.block_size)
        return key if key and self.pool.find(key) is None else None

    def open(self, max_cached: int | None = None) -> bool:
        """Takes blocks for all the tokens so far, cached ones first, or takes nothing if they do not fit."""
        hits = self._hits(max_cached)
        if (tail := self._find_tail(len(hits), max_cached)) and self._open_with(hits, len(hits), tail):
            return True
        return self._open_with(hits, self._resumable(len(hits)), None)

    def _open_with(self, hits: list[int], num_used: int, tail: bytes | None) -> bool:
        """Starts from the first `num_used` of the hits, followed by the tail with this key."""
        assert not self.blocks
        pool = self.pool
        hits = hits[:num_used]
        sources = pool.find_all([tail] if tail else [])
        num_blocks = self._blocks_for(len(self._token_ids))
        if num_blocks + len(sources) - sum(map(pool.is_held, hits + sources)) > pool.num_free:
            return False
        for block in hits + sources:
            pool.share(block)
        self.blocks = (*hits, *pool.allocate_many(num_blocks - num_used))
        self._num_published = num_used
        self.num_computed = self.scope.fork_at if tail else num_used * pool.block_size
        self._has_tail_to_publish = self.num_computed <= self.scope.fork_at and self.scope.fork_at % pool.block_size > 0
        for source in sources:
            self._plan_copy(pool, BlockCopy(CacheKind.FULL, source, self.blocks[num_used]))
        return True

    def _plan_copy(self, pool: BlockPool, copy: BlockCopy) -> None:
        self._copies += (copy,)
        self._sources.append(Holding(pool, [copy.source]))

    def _end_copies(self) -> list[Holding]:
        sources = self._sources
        self._sources = []
        self._copies = ()
        return sources

    def step_end(self, start: int) -> int:
        """Returns the position at which a prefill step from `start` must end, however large its budget is."""
        return len(self._token_ids)

    def grow(self, num_tokens: int) -> None:
        self.blocks += self.pool.allocate_many(self._blocks_for(num_tokens) - len(self.blocks))

    def _copies_before(self, start: int, earlier_end: int = 0) -> tuple[BlockCopy, ...]:
        """Returns the copies that a chunk from `start` needs. Only the table's first chunk has any."""
        return self._copies if start == self.num_computed and not earlier_end else ()

    def chunk(self, token_ids: tuple[int, ...], start: int, sequence_id: int, earlier_end: int = 0) -> Chunk:
        """Returns the message for these tokens. `earlier_end` is how far an earlier call of this step has read."""
        copies = self._copies and self._copies_before(start, earlier_end)
        return Chunk(token_ids, start, self.blocks, sequence_id, (), None, copies)

    def advance(self, num_computed: int) -> None:
        """Moves the cursor after a step, and gives back the blocks that held only rejected tokens."""
        self.num_computed = min(num_computed, len(self._token_ids) - 1)
        if self._has_tail_to_publish and self.num_computed >= self.scope.fork_at:
            self._has_tail_to_publish = False
            for source in self._end_copies():
                source.release()
            self._publish_tail(self.scope.fork_at // self.pool.block_size, self._keys.before(self.scope.fork_at))
        if self._uses_cache:
            for index in range(self._num_published, self.num_computed // self.pool.block_size):
                self.pool.publish(self.blocks[index], self._keys.of_block(index))
                self._num_published = index + 1
        if (keep := self._blocks_for(len(self._token_ids))) < len(self.blocks):
            self.pool.release(self.blocks[keep:])
            self.blocks = self.blocks[:keep]

    def _publish_tail(self, index: int, key: bytes) -> None:
        """The sequence goes on writing to the block, but only at positions that the key does not cover."""
        self.pool.publish(self.blocks[index], key)

    def detach(self) -> list[Holding]:
        """Empties the table. The caller releases the blocks, once no plan in flight names them."""
        blocks, self.blocks = self.blocks, ()
        self.num_computed = self._num_published = 0
        self._has_tail_to_publish = False
        return [*self._end_copies(), Holding(self.pool, blocks)]
