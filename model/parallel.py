"""The target's ranks as a group: who holds which slice, and how results are put together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.config import STEP_TIMEOUT_S
from ..core.errors import EngineError
from .collectives import Address, Collectives
from .kernels.reference import Kernels
from .shared_memory_reduce import open_exchange

_MAX_GATHERED = 2**18  # numbers; beyond this, an all-reduce is bound by its traffic and not by its rounds


def _sum_in_order(parts: Tensor) -> Tensor:
    total, *others = parts.unbind()
    for part in others:
        total += part
    return total


class Group:
    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1, address: Address | None = None) -> None:
        self.rank, self.size = rank, size
        self._exchange, self._keeps_order = None, kernels.is_batch_invariant
        if size > 1:
            assert address is not None
            self._collectives = Collectives(kernels.device, address, rank, size)
            # NCCL connects at its first collective, and some releases have mixed up the parts of an all-gather.
            order = self._collectives.all_gather(kernels.upload([rank])).flatten().tolist()
            if self._keeps_order and order != list(range(size)):  # otherwise no step has an all-gather
                raise EngineError(f"the ranks' first all-gather came back in the order {order}")
            if kernels.device.type == "cpu":
                self._exchange = open_exchange(kernels, rank, size, self._collectives.all_gather, STEP_TIMEOUT_S)
        self.reduces_in_kernels = size == 1 or self._exchange is not None

    def share(self, total: int, rank: int | None = None) -> slice:
        """A rank's part of range(total). Parts differ in length by one at most."""
        rank = self.rank if rank is None else rank
        return slice(total * rank // self.size, total * (rank + 1) // self.size)

    def head_share(self, num_heads: int, head_dim: int) -> slice:
        """This rank's features of a projection into heads. With fewer heads than ranks, neighbours hold copies."""
        first = num_heads * self.rank // self.size
        return slice(first * head_dim, (first + max(1, num_heads // self.size)) * head_dim)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in rank order, perhaps in place. A library's all-reduce picks its order by the size of the message."""
        if self.size == 1:
            return x
        if self._exchange is not None:
            return self._exchange.all_reduce(x)
        collectives = self._collectives
        if not self._keeps_order:
            return collectives.all_reduce(x)
        if x.numel() <= _MAX_GATHERED or self.size == 2 or x.numel() % self.size:
            return _sum_in_order(collectives.all_gather(x))
        # Each rank sums one slice. The additions are the same, and the traffic no longer grows with the group.
        return collectives.all_gather(_sum_in_order(collectives.all_to_all(x))).view_as(x)

    def check(self) -> None:
        """Raises if an all-reduce has given up waiting for a rank."""
        if self._exchange is not None:
            self._exchange.check()

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Joins each rank's share of `total` columns on rank 0. The others get None."""
        if self.size == 1:
            return x
        parts = self._collectives.gather(F.pad(x, (0, -(-total // self.size) - x.shape[1])).contiguous())
        shares = [self.share(total, rank) for rank in range(len(parts))]
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, shares, strict=True)], 1) if parts else None
