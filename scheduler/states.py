"""Keeps the books of the recurrent layers' state slots, and decides where snapshots are taken.

A running sequence has one slot, which each step updates in place. A snapshot is a copy of its state at a block
boundary, or where a request's samples part. It lies in the same pool under the key of the text before it, and is
evicted like a cached block.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..core.messages import StateSlots
from .block_pool import BlockPool


class _Snapshot(NamedTuple):
    slot: int
    position: int


class _FollowedStep(NamedTuple):
    """What a step in flight still holds, once the next one has been planned."""

    read_slot: int
    snapshot: _Snapshot | None


class StateTable:
    """One sequence's slot, the position of the state in it, and the snapshot that its current step takes."""

    def __init__(self, pool: BlockPool, key_at: Callable[[int], bytes], prompt_end: int, fork_at: int) -> None:
        """`key_at` returns the prefix cache's key for the text before a position. `prompt_end` is a block boundary."""
        self.pool = pool
        self._key_at = key_at
        self._fork_at = fork_at
        self._prompt_end = prompt_end
        self._slot = self._read_slot = -1  # They differ until the first step after a prefix hit.
        self._position = 0  # The slot's log holds the tokens from here to the block table's cursor.
        self._limit = 0  # The current step stores the state no later than here.
        self._hit = 0
        self._kv_hit = 0  # An earlier request shared the text up to here, whether or not it left a snapshot.
        self._snapshot: _Snapshot | None = None
        self._latest = 0  # The snapshot at this position is replaced as the sequence grows.
        self._followed: _FollowedStep | None = None

    def _boundary(self, position: int) -> int:
        return position - position % self.pool.block_size

    def has_snapshot(self, position: int) -> bool:
        return self.pool.find(self._key_at(position)) is not None

    def open(self, hit: int, kv_hit: int) -> None:
        """Takes a free slot, for a sequence that starts from the snapshot at `hit`, or from nothing at 0."""
        pool = self.pool
        snapshot = pool.find(self._key_at(hit)) if hit else None
        # If the snapshot is in the only free slot, the sequence takes that slot over, with the state in it.
        if snapshot is not None and (pool.is_held(snapshot) or pool.num_free > 1):
            pool.share(snapshot)
        self._slot = pool.allocate()
        self._read_slot = self._slot if snapshot is None else snapshot
        self._position = self._hit = hit
        self._kv_hit = kv_hit

    def follow_step(self) -> None:
        """Lets the next step begin where the one in flight ends. That one must have no proposal."""
        self._followed = _FollowedStep(self._read_slot, self._snapshot)
        self._read_slot = self._slot
        self._position = self._limit
        self._snapshot = None

    def begin_step(self, limit: int, snapshot_limit: int, awaits_token: bool = False) -> None:
        """Prepares a step that stores the state at `limit`, or where it ends before that. A snapshot is optional.

        With `awaits_token`, the step's one token is not known yet, and so neither is the key of a block that it ends.
        """
        self._limit = limit
        boundary = self._boundary(snapshot_limit)
        position = 0
        if self._position < self._fork_at <= snapshot_limit and not self.has_snapshot(self._fork_at):
            position = self._fork_at
        elif self.pool.prefix_caching and boundary > self._position and self.pool.num_free:
            position = self._lasting_position(snapshot_limit) or self._replace_latest(boundary, awaits_token)
        if position and self.pool.num_free:
            self._snapshot = _Snapshot(self.pool.allocate(), position)

    def _lasting_position(self, end: int) -> int:
        """Returns where the step passes the end of a shared prefix or of the prompt, or 0 if it passes neither."""
        shared_end, prompt_end = (
            position if self._position < position <= end and not self.has_snapshot(position) else 0
            for position in (self._kv_hit, self._prompt_end)
        )
        if not (shared_end and prompt_end):
            return shared_end or prompt_end
        # A step takes one snapshot. A chat shares its own last turn, which must not win over the prompt each time.
        saves_more = not self._hit or shared_end - self._hit > prompt_end - shared_end
        return shared_end if shared_end < prompt_end and saves_more else prompt_end

    def _replace_latest(self, position: int, awaits_token: bool) -> int:
        """Gives up the sequence's latest snapshot for one at this position. Returns that, or 0 if none is to be taken.

        With half of the slots in use, there is no room for one of each sequence, and they would evict all others.
        """
        if 2 * self.pool.num_free <= self.pool.num_blocks or (not awaits_token and self.has_snapshot(position)):
            return 0
        if self._latest:
            self.pool.discard(self._key_at(self._latest))
        self._latest = position
        return position

    def slots(self, end: int, earlier_end: int = 0) -> StateSlots:
        """Returns the slots for a chunk up to `end`. `earlier_end` is how far an earlier call of this step has read."""
        read_slot = self._slot if earlier_end else self._read_slot
        read_position = min(earlier_end, self._limit) or self._position
        write_position = min(end, self._limit)
        snapshot = self._snapshot
        if snapshot is not None and read_position < snapshot.position <= write_position:
            return StateSlots(read_slot, read_position, self._slot, write_position, *snapshot)
        return StateSlots(read_slot, read_position, self._slot, write_position)

    def advance(self, num_computed: int) -> None:
        """Notes that the step has run, and has moved the block table's cursor there."""
        if self._followed is not None:
            self._complete(*self._followed)
            self._followed = None
            return
        self._position = min(num_computed, self._limit)
        self._complete(self._read_slot, self._snapshot)
        self._read_slot = self._slot
        self._snapshot = None

    def _complete(self, read_slot: int, snapshot: _Snapshot | None) -> None:
        """Lets go of the snapshot that a step has read, and publishes the one that it has filled."""
        if read_slot != self._slot:
            self.pool.release([read_slot])
        if snapshot is not None:
            if snapshot.position <= self._position:
                self.pool.publish(snapshot.slot, self._key_at(snapshot.position))
            self.pool.release([snapshot.slot])

    def end_step(self) -> None:
        """Lets go of the snapshot's slot, whether or not the step has filled it."""
        if self._snapshot is not None:
            self.pool.release([self._snapshot.slot])
            self._snapshot = None

    def detach(self) -> list[int]:
        held = {self._slot}
        for read_slot, snapshot in filter(None, [(self._read_slot, self._snapshot), self._followed]):
            held |= {read_slot, snapshot.slot if snapshot else -1}
        if self._snapshot is not None and self._snapshot.position == self._latest:
            self._latest = 0  # That snapshot is never published, and its last token may never be committed.
        self._slot = self._read_slot = -1
        self._snapshot = None
        self._followed = None
        return sorted(held - {-1})
