"""These kernels sort rows into groups on the device, and find a program's tile of one group's rows.

A group is the pairs of one expert, or the rows of one adapter slot. `Routing` describes `order` and `starts`.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

_KEYS = 1024  # A program that sorts reads this many keys at a time.


@triton.jit(do_not_specialize=["num_keys", "lowest"])
def _group_kernel(keys, order, starts, num_keys, lowest, KEYS: tl.constexpr):
    """Writes one group's start and its range of `order`, as a counting sort does."""
    key = lowest + tl.program_id(0)
    counts = tl.zeros((KEYS,), tl.int32)
    for first in range(0, num_keys, KEYS):
        indices = first + tl.arange(0, KEYS)
        counts += (tl.load(keys + indices, indices < num_keys, key) < key).to(tl.int32)
    start = tl.sum(counts)
    tl.store(starts + tl.program_id(0), start)
    for first in range(0, num_keys, KEYS):
        indices = first + tl.arange(0, KEYS)
        is_own = tl.load(keys + indices, indices < num_keys, key - 1) == key
        tl.store(order + start + tl.cumsum(is_own.to(tl.int32), 0) - 1, indices, is_own)
        start += tl.sum(is_own.to(tl.int32))


@triton.jit
def find_tile(starts, num_groups, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    """Returns the program's group, where its tile starts in `order`, and where that group's rows end.

    The groups' tiles are numbered in turn along the grid's first axis. A program beyond them gets an empty range.
    """
    tile = tl.program_id(0)
    ids = tl.arange(0, GROUPS)
    is_group = ids < num_groups
    num_rows = (tl.load(starts + ids + 1, is_group, 0) - tl.load(starts + ids, is_group, 0)).to(tl.int32)
    num_tiles = (num_rows + ROWS - 1) // ROWS
    is_earlier = is_group & (tl.cumsum(num_tiles, 0) <= tile)
    group = tl.sum(is_earlier.to(tl.int32))
    start = tl.load(starts + group) + (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS
    return group.to(tl.int64), start, tl.load(starts + tl.minimum(group + 1, num_groups))


def sort_into_groups(keys: Tensor, groups: range) -> tuple[Tensor, Tensor]:
    """Returns `order` and `starts` for int64 keys. The key that follows `groups` is sorted last, and gets no tiles."""
    order = keys.new_empty(len(keys))
    starts = keys.new_empty(len(groups) + 1)
    launch(_group_kernel, (len(starts),), keys, order, starts, len(keys), groups.start, KEYS=_KEYS)
    return order, starts


def most_tiles(order: Tensor, starts: Tensor, tile_rows: int) -> int:
    """Returns the most tiles that any groups of these shapes can need, so that a CUDA graph can hold the grid."""
    num_groups = min(len(starts) - 1, len(order))
    return num_groups + (len(order) - num_groups) // tile_rows  # Each group's last tile may hold a single row.
