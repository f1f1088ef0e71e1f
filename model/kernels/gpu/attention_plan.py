"""The plan of an attention launch. It is made on the device, so that one CUDA graph serves every batch of its size.

A *run* is a sequence's consecutive positions in the batch. Each run is cut into *tiles* of rows, from its first row on,
and the rows of a tile share the keys that they load. The keys are cut into *splits* of a fixed length, at absolute
positions. A tile is one work *item*, or one for each of its splits if it would otherwise leave the card idle. Those
items put their results in *slots* of a workspace, one for each row and split.

The plan decides only which program does the work, and never changes a result.
"""

import triton
import triton.language as tl

# A plan is an int32 matrix with one row for each of these fields, and one column for each row of the batch.
TILE_ROWS = tl.constexpr(0)  # The number of rows in this row's tile, or 0 for padding
NUM_SPLITS = tl.constexpr(1)  # The number of splits that the tile's rows see between them
FIRST_SLOT = tl.constexpr(2)  # The first of this row's slots, or -1 if its tile is a single item
ITEMS_END = tl.constexpr(3)  # The number of items of all the tiles that start at this row or before it
FIRST_ROW = tl.constexpr(4)  # The first row of this row's tile
_RUN_STARTS = tl.constexpr(5)  # The first row of each run, and then the number of rows. It needs one more column.
NUM_FIELDS = 7

_BLOCK = tl.constexpr(512)
# A tile is split if it has more work than a multiprocessor's share of its class. The classes are the full tiles, which
# are mostly prefill, and the partial ones. Those need few slots, so they are split at this fraction of a share already.
_PARTIAL_SHARES = tl.constexpr(8)


@triton.jit
def visible_range(positions, spans, rows, mask, window):
    """Returns the first and the last position that each of these rows attends to, or zeros outside the mask."""
    if spans is None:
        last = tl.load(positions + rows, mask, 0).to(tl.int32)
        first = tl.maximum(last - window + 1, 0)
    else:
        first = tl.load(spans + 2 * rows, mask, 0).to(tl.int32)
        last = tl.load(spans + 2 * rows + 1, mask, 0).to(tl.int32)
    return first, last


@triton.jit
def _find_runs(positions, sequences, rows, num_rows):
    """Returns which of these rows are not padding, and which start a run. A padding row is a run of its own."""
    is_row = rows < num_rows
    has_previous = is_row & (rows > 0)
    position = tl.load(positions + rows, is_row, -1)
    continues = (position > 0) & (tl.load(positions + rows - 1, has_previous, -1) == position - 1)
    continues &= tl.load(sequences + rows, is_row, 0) == tl.load(sequences + rows - 1, has_previous, 0)
    return position >= 0, is_row & ~continues


@triton.jit
def make_plan(
    plan, positions, sequences, spans, num_rows, window, max_tile_rows, split_keys, head_programs, multiprocessors,
    num_slots,
):  # fmt: skip
    """Fills `plan`, in one program. `head_programs` programs serve each item, and the workspace has `num_slots`."""
    run_starts = plan + _RUN_STARTS * num_rows
    num_runs = 0
    for start in range(0, num_rows, _BLOCK):
        rows = start + tl.arange(0, _BLOCK)
        starts_run = _find_runs(positions, sequences, rows, num_rows)[1].to(tl.int32)
        tl.store(run_starts + num_runs + tl.cumsum(starts_run, 0) - 1, rows, starts_run > 0)
        num_runs += tl.sum(starts_run)
    tl.store(run_starts + num_runs, num_rows)
    tl.debug_barrier()  # Each pass reads what other threads wrote in the pass before.

    num_runs = 0
    full_work = 0
    partial_work = 0
    partial_slots = 0
    for start in range(0, num_rows, _BLOCK):
        rows = start + tl.arange(0, _BLOCK)
        is_real, is_start = _find_runs(positions, sequences, rows, num_rows)
        runs = num_runs + tl.cumsum(is_start.to(tl.int32), 0) - 1
        num_runs += tl.sum(is_start.to(tl.int32))
        place = (rows - tl.load(run_starts + runs)) % max_tile_rows
        first_row = rows - place
        tile_rows = tl.where(is_real, tl.minimum(tl.load(run_starts + runs + 1) - first_row, max_tile_rows), 0)
        earliest = visible_range(positions, spans, first_row, is_real, window)[0]
        latest = visible_range(positions, spans, first_row + tile_rows - 1, is_real, window)[1]
        num_splits = tl.where(is_real, latest // split_keys - earliest // split_keys + 1, 0)
        is_full = tile_rows == max_tile_rows
        full_work += tl.sum(tl.where(is_full & (place == 0), num_splits, 0))
        partial_work += tl.sum(tl.where(~is_full & (place == 0), num_splits, 0))
        partial_slots += tl.sum(tl.where(~is_full & (num_splits > 1), num_splits, 0))
        tl.store(plan + TILE_ROWS * num_rows + rows, tile_rows, rows < num_rows)
        tl.store(plan + NUM_SPLITS * num_rows + rows, num_splits, rows < num_rows)
        tl.store(plan + FIRST_ROW * num_rows + rows, first_row, rows < num_rows)
    tl.debug_barrier()

    # Full tiles get only the slots that the others cannot need, so that a prefill chunk takes none from decoding.
    next_full_slot = partial_slots
    next_partial_slot = 0
    num_items = 0
    for start in range(0, num_rows, _BLOCK):
        rows = start + tl.arange(0, _BLOCK)
        tile_rows = tl.load(plan + TILE_ROWS * num_rows + rows, rows < num_rows, 0)
        num_splits = tl.load(plan + NUM_SPLITS * num_rows + rows, rows < num_rows, 0)
        place = rows - tl.load(plan + FIRST_ROW * num_rows + rows, rows < num_rows, 0)
        is_full = tile_rows == max_tile_rows
        is_long = tl.where(
            is_full,
            num_splits * multiprocessors > full_work * head_programs,
            num_splits * multiprocessors * _PARTIAL_SHARES > partial_work * head_programs,
        )
        wanted = tl.where(is_long & (num_splits > 1), num_splits, 0)
        full_wanted = tl.where(is_full, wanted, 0)
        partial_wanted = wanted - full_wanted
        full_ends = next_full_slot + tl.cumsum(full_wanted, 0)
        first_slot = tl.where(is_full, full_ends, next_partial_slot + tl.cumsum(partial_wanted, 0)) - wanted
        is_split = (wanted > 0) & (first_slot + (tile_rows - place) * num_splits <= num_slots)
        items = tl.where((tile_rows > 0) & (place == 0), tl.where(is_split, num_splits, 1), 0)
        tl.store(plan + FIRST_SLOT * num_rows + rows, tl.where(is_split, first_slot, -1), rows < num_rows)
        tl.store(plan + ITEMS_END * num_rows + rows, num_items + tl.cumsum(items, 0), rows < num_rows)
        next_full_slot += tl.sum(full_wanted)
        next_partial_slot += tl.sum(partial_wanted)
        num_items += tl.sum(items)


@triton.jit
def row_of_item(plan, item, num_rows):
    """Returns the first row of the tile that a work item belongs to."""
    row = 0
    for start in range(0, num_rows, _BLOCK):
        rows = start + tl.arange(0, _BLOCK)
        row += tl.sum((tl.load(plan + ITEMS_END * num_rows + rows, rows < num_rows, item + 1) <= item).to(tl.int32))
    return row
