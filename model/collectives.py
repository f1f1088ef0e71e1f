"""The collective operations of NCCL (gloo on CPU), and the rendezvous through which the ranks connect."""

import os
import socket
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.config import STEP_TIMEOUT_S

_TIMEOUT = timedelta(seconds=STEP_TIMEOUT_S)

Address = str | tuple[str, int]  # An address is a file, or a host and port.


class Rendezvous:
    """The store through which the ranks connect to each other. Rank 0 keeps it open."""

    address: Address

    def __init__(self, host: str, scratch_folder: str) -> None:
        # On loopback all ranks share a disk, so they use a file store. A TCP store would query the DNS.
        if host in ("127.0.0.1", "::1"):
            self.address = os.path.join(scratch_folder, f"outrider-ranks-{uuid.uuid4().hex}")
            return
        # The store is given a socket, because by default it listens on every interface.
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


class Collectives:
    """One rank's process group. It is separate from torch's global one, so that a process can join several.

    With NCCL, each `wait` blocks the device's stream and not the host.
    """

    def __init__(self, device: torch.device, address: Address, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._group = _join(device, address, rank, size)

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's x, as [size, *x.shape]."""
        parts = x.new_empty(self._size * x.numel())
        self._group._allgather_base(parts, x.flatten()).wait()
        return parts.view(self._size, *x.shape)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place, in an order that the library picks by the size of the message."""
        self._group.allreduce([x]).wait()
        return x

    def all_to_all(self, x: Tensor, lengths: list[int]) -> Tensor:
        """Cuts x into this many rows for each rank, and returns [size, own length, ...] with every rank's cut."""
        length = lengths[self._rank]
        parts = x.new_empty(self._size, length, *x.shape[1:])
        self._group.alltoall_base(parts.flatten(0, 1), x, [length] * self._size, lengths).wait()
        return parts

    def gather(self, x: Tensor) -> list[Tensor]:
        """Returns every rank's x on rank 0, and an empty list on the other ranks."""
        parts = [torch.empty_like(x) for _ in range(self._size if self._rank == 0 else 0)]
        options = dist.GatherOptions()
        options.rootRank = 0
        self._group.gather([parts] if parts else [], [x], options).wait()
        return parts
