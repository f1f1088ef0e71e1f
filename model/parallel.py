"""The target's ranks as a group: who holds which slice, and how results are put together."""

import os
import socket
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..core.config import STEP_TIMEOUT_S
from ..core.errors import EngineError
from .exchange import open_exchange
from .kernels.reference import Kernels

_TIMEOUT = timedelta(seconds=STEP_TIMEOUT_S)
_MAX_GATHERED = 2**18  # numbers; beyond this, an all-reduce is bound by its traffic and not by its rounds

Address = str | tuple[str, int]  # a file, or a host and port


class Rendezvous:
    """Where the ranks find each other. Rank 0 keeps it open."""

    address: Address

    def __init__(self, host: str, scratch_folder: str) -> None:
        if host in ("127.0.0.1", "::1"):  # all ranks are on this machine, and a TCP store would query the DNS
            self.address = os.path.join(scratch_folder, f"outrider-ranks-{uuid.uuid4().hex}")
            return
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = (host, listener.getsockname()[1])
        self._store = dist.TCPStore(
            *self.address, is_master=True, wait_for_workers=False, timeout=_TIMEOUT, master_listen_fd=listener.detach()
        )


def _open_store(address: Address) -> dist.Store:
    if isinstance(address, tuple):
        return dist.TCPStore(*address, timeout=_TIMEOUT)
    return dist.FileStore(address, -1)


def _join(device: torch.device, address: Address, rank: int, size: int) -> Any:
    if device.type == "cpu":
        return dist.ProcessGroupGloo(_open_store(address), rank, size, _TIMEOUT)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(_open_store(address), rank, size, options)


def _sum_in_order(parts: Tensor) -> Tensor:
    total, *others = parts.unbind()
    for part in others:
        total += part
    return total


class Group:
    """A group of its own rather than torch's global one, so that a process may take part in several."""

    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1, address: Address | None = None) -> None:
        self.rank, self.size = rank, size
        self._exchange, self._keeps_order = None, kernels.is_batch_invariant
        if size > 1:
            assert address is not None
            self._group = _join(kernels.device, address, rank, size)
            # NCCL connects at its first collective, and some releases have mixed up the parts of an all-gather.
            if (order := self._all_gather(kernels.upload([rank])).flatten().tolist()) != list(range(size)):
                raise EngineError(f"the ranks' first all-gather came back in the order {order}")
            if kernels.device.type == "cpu":
                self._exchange = open_exchange(kernels, rank, size, self._all_gather, _TIMEOUT.total_seconds())
        self.reduces_in_kernels = size == 1 or self._exchange is not None

    def _all_gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]. With NCCL, `wait` holds up the device's queue and not the host."""
        parts = x.new_empty(self.size * x.numel())
        self._group._allgather_base(parts, x.flatten()).wait()
        return parts.view(self.size, *x.shape)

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
        if not self._keeps_order:
            self._group.allreduce([x]).wait()
            return x
        if x.numel() <= _MAX_GATHERED or self.size == 2 or x.numel() % self.size:
            return _sum_in_order(self._all_gather(x))
        # Each rank sums one slice. The additions are the same, and the traffic no longer grows with the group.
        slices = x.new_empty(x.numel())
        self._group.alltoall_base(slices, x.flatten(), [], []).wait()
        return self._all_gather(_sum_in_order(slices.view(self.size, -1))).view_as(x)

    def check(self) -> None:
        """Raises if an all-reduce has given up waiting for a rank."""
        if self._exchange is not None:
            self._exchange.check()

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Joins each rank's share of `total` columns on rank 0. The others get None."""
        if self.size == 1:
            return x
        padded = F.pad(x, (0, -(-total // self.size) - x.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in range(self.size if self.rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._group.gather([parts] if parts else [], [padded], options).wait()
        shares = [self.share(total, rank) for rank in range(len(parts))]
        return torch.cat([p[:, : s.stop - s.start] for p, s in zip(parts, shares, strict=True)], 1) if parts else None
