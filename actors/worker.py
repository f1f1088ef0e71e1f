"""What the target's ranks and the draft have in common: a node, a device, its kernels, and a channel."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import ray

from ..core.config import ModelConfig
from ..core.logs import configure_logging
from ..core.model_spec import ModelSource
from ..model.file_versions import WeightFiles
from .channel import Endpoint, listen

if TYPE_CHECKING:
    from ..model.host import DeviceFacts
    from ..model.kernels.reference import Kernels

LOADING = "loading"  # This concurrency group has its own thread, so that no step waits for an adapter or a draft.


@dataclass(frozen=True, slots=True)
class Location:
    """Where Ray has put a worker."""

    node_id: str
    address: str
    gpu_id: str | None  # Ray assigned this GPU. The id is as in CUDA_VISIBLE_DEVICES.


@dataclass(frozen=True, slots=True)
class KernelRequest:
    """What a worker is asked to select its kernels by."""

    threads: int
    fastest: str  # The worker may use this back end or a slower one.
    batch_invariant: bool


@dataclass(frozen=True, slots=True)
class KernelReport:
    """The kernels that a worker has selected."""

    kernels: str  # This is the back end's name.
    warnings: tuple[str, ...]


class Worker:
    """The base class of both worker actors. cluster/worker_group.py calls the start-up methods in order."""

    concurrency_groups: ClassVar[dict[str, int]] = {"heartbeats": 1, LOADING: 1}

    def __init__(self, device_type: str) -> None:
        self._device = device_type

    @ray.method(concurrency_group="heartbeats")
    def heartbeat(self) -> None:
        """Returns at once. It runs on a thread of its own, so it answers whatever else the worker is doing."""

    def location(self) -> Location:
        context = ray.get_runtime_context()
        gpu_id = next(iter(context.get_accelerator_ids().get("GPU", [])), None)
        return Location(context.get_node_id(), ray.util.get_node_ip_address(), gpu_id)

    def set_visible_gpus(self, gpu_ids: list[str]) -> None:
        """Lets this process see these GPUs. It must be called before CUDA starts.

        Ray shows a worker only its own GPU, but NCCL checks its peer-to-peer paths only to the GPUs that it sees.
        """
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        if self._device != "cpu":
            self._device = f"cuda:{gpu_ids.index(self.location().gpu_id or '')}"

    def device_facts(self, gpu_memory_utilization: float) -> "DeviceFacts":
        from ..model import host

        return host.device_facts(host.use_device(self._device), gpu_memory_utilization)

    def read_weight_files(self, source: ModelSource) -> WeightFiles:
        """Fetches a model's weight files to this node if necessary, and returns their versions."""
        configure_logging()  # Ray forwards the download's progress to the driver.
        return WeightFiles.read(source)

    def verify_weight_files(self, files: WeightFiles) -> WeightFiles:
        return files.verified()

    def check_untouched(self, files: WeightFiles) -> None:
        files.check_untouched()

    def _select_kernels(self, config: ModelConfig, request: KernelRequest) -> tuple["Kernels", KernelReport]:
        import torch

        from ..model.host import use_device
        from ..model.kernels.probe import extras_of, stored_quantization_of
        from ..model.kernels.select import select_kernels

        if request.batch_invariant:  # With NVLS, some releases of NCCL order an all-gather by GPU instead of by rank.
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        device = use_device(self._device)
        dtype = getattr(torch, config.dtype)
        chosen = select_kernels(
            device,
            dtype,
            request.threads,
            request.fastest,
            request.batch_invariant,
            config.quantization,
            extras_of(config),
            stored_quantization_of(config),
            config.is_draft,
        )
        return chosen.kernels, KernelReport(chosen.kernels.name, chosen.warnings)

    def _listen(self, serve_calls: Callable[[socket.socket], None]) -> Endpoint:
        """Opens the channel on which the scheduler sends steps. They run on the channel's own thread."""
        from ..model.host import use_device

        def serve(connection: socket.socket) -> None:
            use_device(self._device)
            serve_calls(connection)

        return listen(ray.util.get_node_ip_address(), serve)
