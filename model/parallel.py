"""The tensor-parallel group, which assigns each rank its shards and combines the ranks' results."""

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


def _sum_in_order(parts: Tensor) -> Tensor:
    total, *others = parts.unbind()
    for part in others:
        total += part
    return total


class Group:
    """One rank's view of a tensor-parallel group. The default is a group of one, which never communicates."""

    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1, address: Address | None = None) -> None:
        self.rank = rank
        self.size = size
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
        """Returns the sum of x over the ranks, added in rank order. It may overwrite x.

        A library's all-reduce picks its order by the size of the message, which would break batch invariance.
        """
        if self.size == 1:
            return x
        if self._shared_memory is not None:
            return self._shared_memory.all_reduce(x)
        collectives = self._collectives
        if not self._keeps_order:
            return collectives.all_reduce(x)
        if x.numel() <= _MAX_GATHERED or self.size == 2 or x.numel() % self.size:
            return _sum_in_order(collectives.all_gather(x))
        # Each rank sums one slice. The additions are the same, and the traffic no longer grows with the group.
        return collectives.all_gather(_sum_in_order(collectives.all_to_all(x))).view_as(x)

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
