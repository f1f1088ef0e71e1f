"""The sequences that wait for a place in the batch, and the rules by which one may overtake another."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from .kv import BlockTable
from .sequence import Sequence
from .slots import AdapterSlots

# For this many steps, later requests on loaded adapters may overtake one that finds every slot taken.
SLOT_PATIENCE = 16
# A step looks at no more waiting sequences than this, so that its cost does not grow with the queue.
MAX_PASSED_OVER = 256
ORDER = attrgetter("order")


def _shared_tables(sequence: Sequence) -> list[BlockTable]:
    """Returns the tables that limit a sequence's prefix hit. A draft's does if it is made from the target's states."""
    draft = sequence.draft
    return [sequence.target, draft] if draft is not None and draft.scope.lookahead else [sequence.target]


def _upcoming_keys(running: Iterable[Sequence]) -> set[bytes]:
    """Returns the keys that the sequences which are reading a prompt will add to the prefix cache next."""
    # Such a draft reads the prompt a step after the target, when the sequence has its first token.
    reading = (sequence for sequence in running if sequence.num_output <= 1 or not sequence.is_decoding)
    tables = (table for sequence in reading for table in _shared_tables(sequence) if table.blocks)
    return {key for table in tables if (key := table.upcoming_key())}


class WaitingQueue:
    """It is sorted by `Sequence.order`."""

    def __init__(self, max_num_seqs: int, slots: AdapterSlots) -> None:
        self._max_num_seqs = max_num_seqs
        self._slots = slots
        self._sequences: list[Sequence] = []
        # A request's other samples join the queue once its first one has read the prompt, which they then share.
        self._unforked: dict[Sequence, list[Sequence]] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add_request(self, samples: list[Sequence]) -> None:
        first, *others = samples
        self.put(first)
        if others:
            self._unforked[first] = others

    def put(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=ORDER)

    def fork(self, sequence: Sequence) -> None:
        """Queues any samples that have waited for this one to read their prompt."""
        for other in self._unforked.pop(sequence, ()):
            self.put(other)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect_left(self._sequences, sequence.order, key=ORDER)]

    def remove_request(self, samples: list[Sequence]) -> None:
        """Removes those of a request's unfinished samples that are not running."""
        unforked = set(self._unforked.pop(samples[0], ()))
        for sequence in samples:
            if not sequence.target.blocks and sequence not in unforked:
                self.remove(sequence)

    def next_in_line(self, num_running: int) -> list[Sequence]:
        """Returns the first sequences, as many as the batch has places for."""
        return self._sequences[: self._max_num_seqs - num_running]

    def admissible(self, running: list[Sequence], step_id: int) -> Iterator[Sequence]:
        """Yields the sequences that may start, in their order. The caller moves each to `running`, or stops.

        It passes over a sequence whose adapter is not on the device. It also passes over one whose next block a running
        sequence is about to compute, and keeps a place in the batch for that one.
        """
        index = 0
        num_reserved = 0
        is_draining = False
        upcoming: set[bytes] | None = None
        while index < min(len(self), MAX_PASSED_OVER) and len(running) + num_reserved < self._max_num_seqs:
            sequence = self._sequences[index]
            adapter = sequence.request.adapter
            if adapter is not None and (is_draining or not self._slots.is_loaded(adapter.digest)):
                if not self._slots.has_slot(adapter.digest):
                    if sequence.passed_over_at is None:
                        sequence.passed_over_at = step_id
                    # From here on no adapter gains a user, so a slot must come free for this sequence.
                    is_draining = is_draining or step_id - sequence.passed_over_at >= SLOT_PATIENCE
                index += 1
                continue
            if upcoming is None:
                upcoming = _upcoming_keys(running)
            if upcoming and sequence.max_cached and any(t.missing_key() in upcoming for t in _shared_tables(sequence)):
                num_reserved += 1
                index += 1
                continue
            yield sequence
            upcoming |= _upcoming_keys([sequence])

    def check_idle(self) -> None:
        assert not (self._sequences or self._unforked), "no request is live, but sequences still wait"
