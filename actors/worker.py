"""What the target's ranks and the draft have in common: a node, a device and a decoder."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from ..core.config import RunnerConfig
from ..core.errors import ConfigError

if TYPE_CHECKING:
    from ..model.parallel import Address


@dataclass(frozen=True, slots=True)
class Site:
    node_id: str
    address: str
    cores: int
    available_bytes: int  # on the device that the worker computes on


@dataclass(frozen=True, slots=True)
class Loaded:
    kernels: str
    warnings: tuple[str, ...]


class Worker:
    def __init__(self, config: RunnerConfig, device_type: str) -> None:
        self._config, self._device_type = config, device_type  # Ray shows each worker only its own GPU

    def site(self, gpu_memory_utilization: float) -> Site:
        import torch

        from ..model import host

        if self._device_type == "cpu":
            available = host.available_host_bytes()
        elif torch.cuda.is_available():
            available = host.available_gpu_bytes(gpu_memory_utilization)
        else:
            raise ConfigError(f"torch {torch.__version__} cannot use a GPU; install a CUDA build, or set device='cpu'")
        node_id = ray.get_runtime_context().get_node_id()
        return Site(node_id, ray.util.get_node_ip_address(), host.usable_cores(), available)

    def _load(
        self, threads: int, fastest_kernels: str, rank: int = 0, size: int = 1, address: "Address | None" = None
    ) -> Loaded:
        import torch

        from ..model.decoder import Decoder
        from ..model.kernels.select import select_kernels
        from ..model.parallel import Group

        device, dtype = torch.device(self._device_type), getattr(torch, self._config.dtype)
        selection = select_kernels(device, dtype, threads, fastest_kernels)
        self.decoder = Decoder(self._config, selection.kernels, Group(selection.kernels, rank, size, address))
        return Loaded(selection.kernels.name, selection.warnings)

    def allocate_cache(self, num_blocks: int) -> None:
        self.decoder.allocate_cache(num_blocks)
