"""What the target's ranks and the draft have in common: a node, a device and a decoder."""

from dataclasses import dataclass

import ray
import torch

from ..core.config import RunnerConfig
from ..core.errors import ConfigError
from ..model import host
from ..model.decoder import Decoder
from ..model.kernels.select import select_kernels
from ..model.parallel import Address, Group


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
    decoder: Decoder

    def __init__(self, config: RunnerConfig, device_type: str) -> None:
        self._config = config
        self._device = torch.device(device_type)  # Ray shows each worker only its own GPU

    def site(self, gpu_memory_utilization: float) -> Site:
        if self._device.type == "cpu":
            available = host.available_host_bytes()
        elif torch.cuda.is_available():
            available = host.available_gpu_bytes(gpu_memory_utilization)
        else:
            raise ConfigError(f"torch {torch.__version__} cannot use a GPU; install a CUDA build, or set device='cpu'")
        node_id = ray.get_runtime_context().get_node_id()
        return Site(node_id, ray.util.get_node_ip_address(), host.usable_cores(), available)

    def _load(
        self, threads: int, fastest_kernels: str, rank: int = 0, size: int = 1, address: Address | None = None
    ) -> Loaded:
        selection = select_kernels(self._device, getattr(torch, self._config.dtype), threads, fastest_kernels)
        self.decoder = Decoder(self._config, selection.kernels, Group(selection.kernels, rank, size, address))
        return Loaded(selection.kernels.name, selection.warnings)

    def allocate_cache(self, num_blocks: int) -> None:
        self.decoder.allocate_cache(num_blocks)
