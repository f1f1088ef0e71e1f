"""Keeps the books of the paged KV cache. Every pool, of the target or the draft, is a `BlockPool`."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..core.messages import Chunk

if TYPE_CHECKING:
    from .states import StateTable


class BlockPool:
    """Counts references to blocks. A full block keeps its key after its last user leaves, until its space is needed."""

    def __init__(self, name: str, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.name = name
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._ref_counts = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # This is a stack, so that touched memory is reused first.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # These are cached but unused, oldest first.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def allocate_many(self, count: int) -> tuple[int, ...]:
        return tuple(self.allocate() for _ in range(count)) if count > 0 else ()

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def is_held(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Enters a full block into the prefix cache, in place of an unused copy, which would be evicted sooner."""
        self.discard(key)
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def discard(self, key: bytes) -> None:
        """Takes a block out of the prefix cache, unless it is in use."""
        if (block := self._block_of.get(key)) is not None and not self.is_held(block):
            del self._evictable[block], self._block_of[key], self._key_of[block]
            self._blank.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A sequence's tail is evicted before its head, which more prompts share.
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._key_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def evict_first(self, block: int) -> None:
        """Makes a block the next to be evicted, if it is cached and unused."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def forget_prefixes(self) -> None:
        self._blank += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._key_of.clear()

    def check_idle(self) -> None:
        if self.num_free != self.num_blocks:
            held = [block for block, count in enumerate(self._ref_counts) if count]
            raise AssertionError(f"no request is live, but the {self.name} pool still holds blocks {held}")


class Holding(NamedTuple):
    """Blocks that a table has let go of, and that are yet to be released."""

    pool: BlockPool
    blocks: Sequence[int]

    def release(self) -> None:
        self.pool.release(self.blocks)


class _PrefixKeys:
    """The prefix cache's keys for one sequence. Each covers a block and all the text before it."""

    def __init__(
        self, token_ids: list[int], block_size: int, namespace: tuple[str | None, ...], lookahead: int
    ) -> None:
        self._token_ids = token_ids
        self._block_size = block_size
        self._lookahead = lookahead
        self._keys = [hashlib.sha256(repr(namespace).encode()).digest()]  # Key i + 1 covers blocks 0 to i.

    def of_block(self, index: int) -> bytes:
        size = self._block_size
        while (known := len(self._keys) - 1) <= index:
            tokens = array("I", self._token_ids[known * size : (known + 1) * size + self._lookahead])
            self._keys.append(hashlib.sha256(self._keys[-1] + tokens.tobytes()).digest())
        return self._keys[index + 1]


class BlockTable:
    """One sequence's blocks in one pool, and the cursor up to which they hold its committed tokens."""

    state: "StateTable | None" = None  # Only a `HybridTable` has one.

    def __init__(
        self, pool: BlockPool, token_ids: list[int], namespace: tuple[str | None, ...], lookahead: int = 0
    ) -> None:
        """Tables share cached blocks only within a `namespace`.

        A block's content may also depend on the `lookahead` tokens after it, which then go into its key.
        """
        self.pool = pool
        # Messages hold this very tuple, so a channel and a worker see at once that the table has not changed.
        self.blocks: tuple[int, ...] = ()
        self.num_computed = 0  # This stays below len(token_ids), since the newest token has no KV yet.
        self._token_ids = token_ids  # This is the sequence's own list, which only ever grows.
        self._keys = _PrefixKeys(token_ids, pool.block_size, namespace, lookahead)
        self._num_published = 0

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

    def _hits(self, max_cached: int | None = None) -> list[int]:
        # The last token always runs, for its logits, so nothing is ever written into a shared block.
        most = len(self._token_ids) - 1 if max_cached is None else max_cached
        hits = []
        for index in range(most // self.pool.block_size if self.pool.prefix_caching else 0):
            if (block := self.pool.find(self._keys.of_block(index))) is None:
                break
            hits.append(block)
        return hits

    def count_cached(self) -> int:
        """Returns how many tokens `open` would find in the cache."""
        return len(self._hits()) * self.pool.block_size

    def open(self, max_cached: int | None = None) -> bool:
        """Takes blocks for all the tokens so far, cached ones first, or takes nothing if they do not fit."""
        return self._open_with(self._hits(max_cached))

    def _open_with(self, hits: list[int]) -> bool:
        assert not self.blocks
        pool = self.pool
        num_blocks = self._blocks_for(len(self._token_ids))
        if num_blocks - sum(map(pool.is_held, hits)) > pool.num_free:
            return False
        for block in hits:
            pool.share(block)
        self.blocks = (*hits, *pool.allocate_many(num_blocks - len(hits)))
        self._num_published = len(hits)
        self.num_computed = len(hits) * pool.block_size
        return True

    def grow(self, num_tokens: int) -> None:
        self.blocks += self.pool.allocate_many(self._blocks_for(num_tokens) - len(self.blocks))

    def chunk(self, token_ids: tuple[int, ...], start: int, sequence_id: int, earlier_end: int = 0) -> Chunk:
        """Returns the message for these tokens. `earlier_end` is how far an earlier call of this step has read."""
        return Chunk(token_ids, start, self.blocks, sequence_id)

    def advance(self, num_computed: int) -> None:
        """Moves the cursor after a step, and gives back the blocks that held only rejected tokens."""
        self.num_computed = min(num_computed, len(self._token_ids) - 1)
        if self.pool.prefix_caching:
            for index in range(self._num_published, self.num_computed // self.pool.block_size):
                self.pool.publish(self.blocks[index], self._keys.of_block(index))
                self._num_published = index + 1
        if (keep := self._blocks_for(len(self._token_ids))) < len(self.blocks):
            self.pool.release(self.blocks[keep:])
            self.blocks = self.blocks[:keep]

    def detach(self) -> list[Holding]:
        """Empties the table. The caller releases the blocks, once no plan in flight names them."""
        blocks, self.blocks = self.blocks, ()
        self.num_computed = self._num_published = 0
        return [Holding(self.pool, blocks)]
