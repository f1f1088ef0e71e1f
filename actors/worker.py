"""What the target's ranks and the draft have in common: a node, a device, its kernels, and a channel."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import ray

from ..core.config import ModelConfig
from .channel import Endpoint, answer_calls, invite

if TYPE_CHECKING:
    from ..model.host import DeviceFacts
    from ..model.kernels.reference import Kernels


@dataclass(frozen=True, slots=True)
class Site:
    node_id: str
    address: str
    gpu_id: str | None  # the one that Ray gave it, as CUDA_VISIBLE_DEVICES names it


@dataclass(frozen=True, slots=True)
class KernelChoice:
    threads: int
    fastest: str
    batch_invariant: bool


@dataclass(frozen=True, slots=True)
class Loaded:
    kernels: str
    warnings: tuple[str, ...]


class Worker:
    concurrency_groups: ClassVar[dict[str, int]] = {"pings": 1}

    def __init__(self, device_type: str) -> None:
        self._device = device_type

    @ray.method(concurrency_group="pings")
    def ping(self) -> None:
        """It is answered whatever else the worker is doing."""

    def site(self) -> Site:
        context = ray.get_runtime_context()
        gpu_id = next(iter(context.get_accelerator_ids().get("GPU", [])), None)
        return Site(context.get_node_id(), ray.util.get_node_ip_address(), gpu_id)

    def show_gpus(self, gpu_ids: list[str]) -> None:
        """Before CUDA starts. Ray shows a worker only its own GPU, but NCCL checks its paths only to those it sees."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        if self._device != "cpu":
            self._device = f"cuda:{gpu_ids.index(self.site().gpu_id or '')}"

    def device_facts(self, gpu_memory_utilization: float) -> "DeviceFacts":
        from ..model import host

        return host.device_facts(host.use_device(self._device), gpu_memory_utilization)

    def _select_kernels(self, config: ModelConfig, choice: KernelChoice) -> tuple["Kernels", Loaded]:
        import torch

        from ..model.host import use_device
        from ..model.kernels.select import select_kernels

        if choice.batch_invariant:  # some releases of NCCL order that route's all-gather by GPU instead of by rank
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        device, dtype = use_device(self._device), getattr(torch, config.dtype)
        chosen = select_kernels(
            device, dtype, choice.threads, choice.fastest, choice.batch_invariant, config.quantization
        )
        return chosen.kernels, Loaded(chosen.kernels.name, chosen.warnings)

    def _invite(self, answer: Callable[[bytes], object]) -> Endpoint:
        from ..model.host import use_device

        def serve(line: socket.socket) -> None:
            use_device(self._device)
            answer_calls(line, answer)

        return invite(ray.util.get_node_ip_address(), serve)
