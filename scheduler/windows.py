"""Keeps the books of the sliding layers' KV blocks, which a sequence gives back as its window moves on."""

from collections.abc import Callable, Sequence

from ..core.cache_layout import window_blocks
from .block_pool import BlockPool


class WindowTable:
    """One sequence's blocks in the sliding layers. Unlike those of full attention, they are taken step by step."""

    def __init__(self, pool: BlockPool, key: Callable[[int], bytes], window: int, step_tokens: int) -> None:
        """`key` returns the prefix cache's key for the block with that index."""
        self.pool = pool
        self._key = key
        self._window = window
        self._most_blocks = min(pool.num_blocks, window_blocks(window, step_tokens, pool.block_size))
        # The tuple is indexed by position // block_size. Stale entries stay, so that a channel sends only new ones.
        self.blocks: tuple[int, ...] = ()
        self._first_held = 0
        self._resume_points: Sequence[int] = ()

    @property
    def capacity(self) -> int:
        """The position that the table could reach if it took every free block."""
        return (len(self.blocks) + self.pool.num_free) * self.pool.block_size

    def _first_needed(self, position: int) -> int:
        """Returns the index of the first block that the token at this position attends to."""
        return max(0, position - self._window + 1) // self.pool.block_size

    def resumable(self, num_blocks: int) -> list[int]:
        """Returns the lengths, in blocks and up to that many, whose last window is in the prefix cache."""
        lengths = []
        first_cached = 0
        for index in range(num_blocks):
            if self.pool.find(self._key(index)) is None:
                first_cached = index + 1
            if first_cached <= self._first_needed((index + 1) * self.pool.block_size):
                lengths.append(index + 1)
        return lengths

    def _hits(self, num_cached_blocks: int) -> list[int]:
        indices = range(self._first_needed(num_cached_blocks * self.pool.block_size), num_cached_blocks)
        return self.pool.find_all(map(self._key, indices))

    def can_open(self, num_cached_blocks: int, num_blocks: int, sources: list[int]) -> bool:
        """True if the free blocks suffice for the largest step from that hit to that length, and to hold `sources`."""
        hits = self._hits(num_cached_blocks)
        needed = min(self._most_blocks, len(hits) + num_blocks - num_cached_blocks)
        return needed + len(sources) - sum(map(self.pool.is_held, hits + sources)) <= self.pool.num_free

    def open(self, num_cached_blocks: int, resume_points: Sequence[int]) -> None:
        """Takes the window of a hit. Later requests are likely to start at the `resume_points`, counted in blocks."""
        self._resume_points = resume_points
        hits = self._hits(num_cached_blocks)
        for block in hits:
            self.pool.share(block)
        self._first_held = num_cached_blocks - len(hits)
        self.blocks = (0,) * self._first_held + tuple(hits)

    def grow(self, num_blocks: int) -> None:
        self.blocks += self.pool.allocate_many(num_blocks - len(self.blocks))

    def advance(self, num_computed: int, filled: range, num_blocks: int) -> None:
        """Publishes the `filled` blocks, then gives back those before the window and those after `num_blocks`."""
        for index in filled:
            self.pool.publish(self.blocks[index], self._key(index))
        first_needed = self._first_needed(num_computed)
        for index in range(self._first_held, first_needed):
            self.pool.release([self.blocks[index]])
            # Otherwise, one long sequence would push the windows of all other prompts out of the pool.
            if not any(self._first_needed(end * self.pool.block_size) <= index < end for end in self._resume_points):
                self.pool.evict_first(self.blocks[index])
        self._first_held = first_needed
        self.pool.release(self.blocks[num_blocks:])
        self.blocks = self.blocks[:num_blocks]

    def detach(self) -> tuple[int, ...]:
        held = self.blocks[self._first_held :]
        self.blocks = ()
        self._first_held = 0
        return held
