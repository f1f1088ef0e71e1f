"""What the target's ranks and the draft have in common: a node, a device and its kernels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from ..core.errors import ConfigError

if TYPE_CHECKING:
    from ..model.kernels.reference import Kernels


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
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type  # Ray shows each worker only its own GPU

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

    def _select_kernels(self, dtype: str, threads: int, fastest_kernels: str) -> tuple["Kernels", Loaded]:
        import torch

        from ..model.kernels.select import select_kernels

        selection = select_kernels(torch.device(self._device_type), getattr(torch, dtype), threads, fastest_kernels)
        return selection.kernels, Loaded(selection.kernels.name, selection.warnings)
