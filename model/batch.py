"""Flattens the chunks of a step into the rows that the decoder runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from ..core.cache_layout import CacheKind, CacheLayout
from ..core.messages import Chunk, StateSlots, VerifyItem
from .kernels.operands import PADDING, Rows, RowSlots, StateColumn
from .kernels.reference import Kernels
from .table_arrays import TableArrays

# A hybrid model's block tables are stacked, one for each kind of cache that it has. These are their indices.
TABLE_OF_KIND = {CacheKind.FULL: 0, CacheKind.WINDOW: 1, CacheKind.STATE: -1}


@dataclass(frozen=True)
class RowAdapters:
    """The adapter slot of each row in a batch."""

    slots: Tensor  # [num_rows] int64, -1 for the base model
    in_use: frozenset[int]  # With this, a layer can skip its LoRA kernel without reading from the device.
    # A row before an activated LoRA's invocation has -1 above. If there are such rows, this has their slots too.
    all_slots: Tensor | None = None

    @property
    def weight_slots(self) -> Tensor:
        """The slot whose replaced weights each row uses. They apply to the whole text, and never in a replayed pass."""
        return self.slots if self.all_slots is None else self.all_slots

    @cached_property
    def row_slots(self) -> RowSlots:
        """The operand of the LoRA kernels, through which a pass sorts its rows by slot only once."""
        return RowSlots(self.slots)

    def select(self, rows: Tensor) -> "RowAdapters":
        """Does what `gather` does, for a caller that reads the slots only if an adapter is in use."""
        return self.gather(rows) if self.in_use else self

    def gather(self, rows: Tensor) -> "RowAdapters":
        return RowAdapters(self.slots[rows], self.in_use, None if self.all_slots is None else self.all_slots[rows])


NO_ADAPTERS = RowAdapters(torch.empty(0, dtype=torch.int64), frozenset())


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of one forward pass, with one row for each token."""

    token_ids: Tensor  # [num_rows] int64
    rows: Rows
    adapters: RowAdapters
    ends: list[int]  # A chunk's end is the row after its last.


def tables_shape(layout: CacheLayout | None, num_sequences: int, width: int) -> tuple[int, ...]:
    if layout is None or not layout.is_hybrid:
        return num_sequences, width
    return 1 + bool(layout.window) + bool(layout.state_bytes), num_sequences, width


def _state_row(chunk: Chunk) -> tuple[int, ...]:
    slot = chunk.block_table[0]
    return astuple(chunk.state or StateSlots(slot, chunk.start, slot, chunk.start + len(chunk.token_ids)))


class BlockTables:
    """Builds the block tables of a runner's batches. It lasts from step to step, since few of their entries change."""

    def __init__(self) -> None:
        self._full = TableArrays()
        self._window = TableArrays()

    def of(self, chunks: Sequence[Chunk], layout: CacheLayout | None) -> np.ndarray:
        """Returns a new array of `tables_shape`, with a row for each chunk."""
        sequence_ids = [chunk.sequence_id for chunk in chunks]
        full_tables = [chunk.block_table for chunk in chunks]
        # The width is rounded up to a power of two, so that one recording fits many steps.
        width = max(32, 1 << max(map(len, full_tables)).bit_length())
        tables = np.zeros(tables_shape(layout, len(chunks), width), np.int64)
        if layout is None or not layout.is_hybrid:
            self._full.fill(tables, sequence_ids, full_tables)
            return tables
        self._full.fill(tables[TABLE_OF_KIND[CacheKind.FULL]], sequence_ids, full_tables)
        if layout.window:
            window_tables = [chunk.window_table or chunk.block_table for chunk in chunks]
            self._window.fill(tables[TABLE_OF_KIND[CacheKind.WINDOW]], sequence_ids, window_tables)
        if layout.state_bytes:
            tables[TABLE_OF_KIND[CacheKind.STATE], :, : len(StateColumn)] = [_state_row(chunk) for chunk in chunks]
        return tables


def continued_tables(tables: Tensor, layout: CacheLayout) -> Tensor:
    """Returns a batch's tables for the draft's later passes. It does on the device what `StateSlots.continued` does."""
    if not layout.state_bytes:
        return tables
    tables = tables.clone()
    states = tables[TABLE_OF_KIND[CacheKind.STATE]]
    states[:, StateColumn.READ_SLOT] = states[:, StateColumn.WRITE_SLOT]
    states[:, StateColumn.READ_POSITION] = states[:, StateColumn.WRITE_POSITION]
    states[:, StateColumn.SNAPSHOT_SLOT : len(StateColumn)].fill_(-1)
    return tables


def flatten(
    chunks: Sequence[Chunk],
    kernels: Kernels,
    slots: Sequence[int | None] | None = None,
    min_rows: int = 0,
    layout: CacheLayout | None = None,
    block_tables: BlockTables | None = None,
    num_unadapted: Sequence[int] = (),
) -> Batch:
    """Returns the chunks as one batch, padded to `min_rows`.

    `slots` gives each chunk's adapter slot, if it has one, and `num_unadapted` its rows before the LoRA starts.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    ends = []
    for index, chunk in enumerate(chunks):
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.start + len(chunk.token_ids))
        sequences += [index] * len(chunk.token_ids)
        ends.append(len(token_ids))
    tables = (block_tables or BlockTables()).of(chunks, layout)
    chunk_slots = [-1 if slot is None else slot for slot in slots or [None] * len(chunks)]

    lora_slots = [chunk_slots[index] for index in sequences]
    columns = [token_ids, positions, sequences, lora_slots]
    if any(num_unadapted):
        columns.append(lora_slots.copy())
        for start, count in zip([0, *ends], num_unadapted, strict=False):
            lora_slots[start : start + count] = [-1] * count
    num_rows = max(min_rows, len(token_ids))
    # An even length keeps each column aligned to 16 bytes. Triton would compile again for an unaligned one.
    missing = num_rows + num_rows % 2 - len(token_ids)
    padded = [column + [filler] * missing for column, filler in zip(columns, (0, PADDING, 0, -1, -1), strict=False)]
    row_token_ids, row_positions, row_sequences, row_slots, *all_slots = kernels.upload(padded)[:, :num_rows]
    rows = Rows(row_positions, row_sequences, kernels.upload(tables))
    return Batch(row_token_ids, rows, RowAdapters(row_slots, frozenset(chunk_slots) - {-1}, *all_slots), ends)


def with_siblings(batch: Batch, items: Sequence[VerifyItem], kernels: Kernels) -> Batch:
    """Appends a row for each of the items' siblings. It is like the row of the proposed token that it stands beside."""
    num_rows = len(batch.token_ids)
    added = [
        (end - item.num_proposed + sibling.index, sibling.token_id)
        for item, end in zip(items, batch.ends, strict=True)
        for sibling in item.siblings
    ]
    sources = kernels.upload([*range(num_rows), *(row for row, _ in added)])
    token_ids = torch.cat([batch.token_ids, kernels.upload([token_id for _, token_id in added])])
    sequences = batch.rows.sequences[sources]
    sequences[num_rows:].bitwise_not_()
    rows = Rows(batch.rows.positions[sources], sequences, batch.rows.block_tables)
    return Batch(token_ids, rows, batch.adapters.gather(sources), batch.ends)
