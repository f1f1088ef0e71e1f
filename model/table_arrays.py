"""Keeps each sequence's block table as an array from step to step, so that a step converts only the new blocks."""

from collections.abc import Sequence

import numpy as np

from ..core.wire import split_at_change

_NO_BLOCKS: tuple[tuple[int, ...], np.ndarray] = ((), np.empty(0, np.int64))


class TableArrays:
    """A cache: each table is checked against the one that was last seen for its sequence, so any message is valid."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[tuple[int, ...], np.ndarray]] = {}  # The least recently used comes first.
        self._capacity = 0

    def fill(self, rows: np.ndarray, sequence_ids: Sequence[int], tables: Sequence[tuple[int, ...]]) -> None:
        """Writes each table to the start of its row."""
        seen = self._seen
        self._capacity = max(self._capacity, 4 * len(tables))  # Microbatches take turns, each with half of the batch.
        for index, (sequence_id, table) in enumerate(zip(sequence_ids, tables, strict=True)):
            old_table, array = seen.pop(sequence_id, _NO_BLOCKS)
            if table is not old_table:
                num_kept, new_blocks = split_at_change(old_table, table)
                array = np.concatenate((array[:num_kept], np.array(new_blocks, np.int64)))
            seen[sequence_id] = (table, array)
            rows[index, : len(table)] = array
        while len(seen) > self._capacity:
            del seen[next(iter(seen))]
