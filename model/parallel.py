"""The tensor-parallel group, which assigns each rank its shards and combines the ranks' results."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.config import STEP_TIMEOUT_S
from ..core.errors import EngineError
from .collectives import Address, Collectives
from .kernels.reference import Kernels
from .shared_memory_reduce import open_shared_memory_reduce

# An all-reduce of more values than this is limited by bandwidth and not by latency.
_MAX_GATHERED = 2**18


@dataclass(frozen=True, slots=True)
class Parts:
    """An all-reduce that the next norm finishes. It holds every rank's partial sums of the rows that this rank adds."""

    values: Tensor  # [num_ranks, own rows, width]
    rows: slice  # In a small step these are all the rows. In a large one, each rank has its share.
    num_rows: int
    spare_rows: int = 0  # The last rank's share is shorter than the others' by this many rows.


Addend = Tensor | Parts  # An addend is a block's output, which has yet to be added to the residual stream.


class Group:
    """One rank's view of a tensor-parallel group. The default is a group of one, which never communicates."""

    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1, address: Address | None = None) -> None:
        self.rank = rank
        self.size = size
        self._kernels = kernels
        self._shared_memory = None
        self._keeps_order = kernels.is_batch_invariant
        if size > 1:
            assert address is not None
            self._collectives = Collectives(kernels.device, address, rank, size)
            # NCCL connects at its first collective, and some releases have mixed up the parts of an all-gather.
            order = self._collectives.all_gather(kernels.upload([rank])).flatten().tolist()
            if self._keeps_order and order != list(range(size)):  # Only an ordered sum uses all-gather.
                raise EngineError(f"the ranks' first all-gather came back in the order {order}")
            if kernels.device.type == "cpu":
                self._shared_memory = open_shared_memory_reduce(
                    kernels, rank, size, self._collectives.all_gather, STEP_TIMEOUT_S
                )
        self.reduces_in_kernels = size == 1 or self._shared_memory is not None

    def share(self, total: int, rank: int | None = None) -> slice:
        """Returns a rank's part of range(total), by default this rank's. Parts differ in length by at most one."""
        rank = self.rank if rank is None else rank
        return slice(total * rank // self.size, total * (rank + 1) // self.size)

    def head_share(self, num_heads: int, head_dim: int) -> slice:
        """Returns the features of this rank's heads. With fewer heads than ranks, adjacent ranks replicate a head."""
        first = num_heads * self.rank // self.size
        return slice(first * head_dim, (first + max(1, num_heads // self.size)) * head_dim)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of x over the ranks, added in rank order. It may overwrite x."""
        parts = self.start_reduce(x)
        return self.join_rows(self._kernels.sum_parts(parts.values), parts) if isinstance(parts, Parts) else parts

    def start_reduce(self, x: Tensor) -> Addend:
        """Returns either the sum of x over the ranks, or the parts that remain to be added. It may overwrite x.

        A library's all-reduce picks its order by the size of the message, which would break batch invariance.
        """
        if self.size == 1:
            return x
        if self._shared_memory is not None:
            return self._shared_memory.all_reduce(x)
        if not self._keeps_order:
            return self._collectives.all_reduce(x)
        num_rows = len(x)
        share = -(-num_rows // self.size)
        lengths = [min(share, num_rows - rank * share) for rank in range(self.size)]
        if x.numel() <= _MAX_GATHERED or self.size == 2 or lengths[-1] <= 0:
            return Parts(self._collectives.all_gather(x), slice(0, num_rows), num_rows)
        # Each rank sums its share of the rows. The additions are the same, and there is far less traffic.
        first = self.rank * share
        length = lengths[self.rank]
        return Parts(self._collectives.all_to_all(x, lengths), slice(first, first + length), num_rows, share - length)

    def join_rows(self, y: Tensor, parts: Parts) -> Tensor:
        """Returns all the rows of a result, given those of `parts.rows`. With the spare rows too, y needs no copy."""
        num_own = parts.values.shape[1]
        if num_own == parts.num_rows:
            return y
        if len(y) < num_own + parts.spare_rows:
            y = torch.cat([y, y.new_empty(parts.spare_rows, *y.shape[1:])])
        return self._collectives.all_gather(y).flatten(0, 1)[: parts.num_rows]

    def broadcast(self, integers: Tensor) -> Tensor:
        """Returns rank 0's integers on every rank. The others pass a tensor of the same shape."""
        if self.size == 1:
            return integers
        return self._collectives.all_reduce(integers.clone() if self.rank == 0 else torch.zeros_like(integers))

    def check(self) -> None:
        """Raises if an all-reduce has given up waiting for a rank."""
        if self._shared_memory is not None:
            self._shared_memory.check()

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Concatenates the ranks' shares of `total` columns on rank 0, and returns None on the other ranks."""
        if self.size == 1:
            return x
        parts = self._collectives.gather(F.pad(x, (0, -(-total // self.size) - x.shape[1])).contiguous())
        if not parts:
            return None
        shares = [self.share(total, rank) for rank in range(self.size)]
        return torch.cat([part[:, : share.stop - share.start] for part, share in zip(parts, shares, strict=True)], 1)
