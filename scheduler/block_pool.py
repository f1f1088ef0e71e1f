"""Hands out the blocks of one pool, and keeps its prefix cache. Every pool, of the target or the draft, is one."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class BlockPool:
    """Counts references to blocks. A cached block outlasts its last user, until its space is needed."""

    def __init__(self, name: str, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.name = name
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._ref_counts = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # This is a stack, so that touched memory is reused first.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # These are cached but unused, oldest first.
        self._block_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}  # A block may have a key as a tail, and another once it is full.

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            for key in self._keys_of.pop(block):
                del self._block_of[key]
        self._ref_counts[block] = 1
        return block

    def allocate_many(self, count: int) -> tuple[int, ...]:
        return tuple(self.allocate() for _ in range(count)) if count > 0 else ()

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def find_all(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the blocks of those keys that are cached."""
        return [block for key in keys if (block := self._block_of.get(key)) is not None]

    def is_held(self, block: int) -> bool:
        return self._ref_counts[block] > 0

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Enters a block into the prefix cache, in place of an unused copy, which would be evicted sooner."""
        self.discard(key)
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def discard(self, key: bytes) -> None:
        """Takes a key out of the prefix cache, unless its block is in use."""
        if (block := self._block_of.get(key)) is None or self.is_held(block):
            return
        del self._block_of[key]
        self._keys_of[block].remove(key)
        if not self._keys_of[block]:
            del self._evictable[block], self._keys_of[block]
            self._blank.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A sequence's tail is evicted before its head, which more prompts share.
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._keys_of:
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
        self._keys_of.clear()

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
