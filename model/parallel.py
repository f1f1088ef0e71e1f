"""The target's ranks as a group: who holds which slice, and how results are put together."""

import os
import socket
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .exchange import open_exchange
from .kernels.reference import Kernels

# Long enough for the slowest rank's share of a large step on a busy CPU.
_TIMEOUT = timedelta(minutes=10)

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


class Group:
    """A group of its own rather than torch's global one, so that a process may take part in several."""

    def __init__(self, kernels: Kernels, rank: int = 0, size: int = 1, address: Address | None = None) -> None:
        self.rank, self.size = rank, size
        self._exchange = None
        if size > 1:
            assert address is not None
            on_cpu = kernels.device.type == "cpu"
            back_end = getattr(dist, "ProcessGroupGloo" if on_cpu else "ProcessGroupNCCL")
            self._group = back_end(_open_store(address), rank, size, _TIMEOUT)
            if on_cpu:
                self._exchange = open_exchange(kernels, rank, size, self._all_gather, _TIMEOUT.total_seconds())
        self.reduces_in_kernels = size == 1 or self._exchange is not None

    def _all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._group.allgather([parts], [x]).wait()
        return parts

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
        total, *others = self._all_gather(x)
        for part in others:
            total += part
        return total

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
