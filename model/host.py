"""What the machine and the device under a worker can offer."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from ..core.errors import ConfigError, first_line
from .driver import explain_missing_gpu, explain_refusal

_CGROUP = Path("/sys/fs/cgroup")
BFLOAT16_CAPABILITY = (8, 0)


@dataclass(frozen=True, slots=True)
class DeviceFacts:
    name: str
    cores: int
    available_bytes: int
    capability: tuple[int, int] | None = None  # a GPU's

    @property
    def has_bfloat16(self) -> bool:
        return self.capability is None or self.capability >= BFLOAT16_CAPABILITY


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor_facts() -> dict[str, str]:
    """What Linux says of the processor; nothing on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def available_host_bytes() -> int:
    """Memory that can be taken without swapping, and without passing a container's limit."""
    available = int(psutil.virtual_memory().available)
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - int(usage["anon"]) - int(usage["shmem"]))
    except (OSError, ValueError, KeyError):  # no cgroup, or no limit
        return available


def use_device(name: str) -> torch.device:
    """Makes it the calling thread's current device, on which Triton launches and graphs are captured."""
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ConfigError(explain_missing_gpu())
        try:
            torch.cuda.set_device(device.index or 0)
            torch.cuda.mem_get_info()  # this needs a context on the card, so a refusal shows here
        except RuntimeError as error:
            raise ConfigError(explain_refusal(error)) from None
    return device


def compute_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


@cache
def side_stream(device: torch.device, purpose: str) -> "torch.cuda.Stream":
    """The process's one stream for this purpose.

    torch deals its streams round from a pool of 32. Asking for a new one each time would sooner or later give an
    adapter's load the stream of a graph capture or of NCCL.
    """
    return torch.cuda.Stream(device)


def spare_gpu_bytes(device: torch.device, gpu_memory_utilization: float) -> int:
    """What is left of that share of the card, beside all that any process holds."""
    free, total = torch.cuda.mem_get_info(device)
    return int(total * gpu_memory_utilization) - (total - free)


def device_facts(device: torch.device, gpu_memory_utilization: float = 1.0) -> DeviceFacts:
    """On a GPU, what every process holds counts against the share that may be used."""
    if device.type == "cpu":
        return DeviceFacts(processor_facts().get("model name", "CPU"), usable_cores(), available_host_bytes())
    torch.cuda.empty_cache()
    available = spare_gpu_bytes(device, gpu_memory_utilization)
    return DeviceFacts(torch.cuda.get_device_name(device), usable_cores(), available, compute_capability(device))


def peak_gpu_bytes(work: Callable[[], object]) -> int:
    """The most that torch held during the work, beyond what it held before."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    try:
        work()
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"too little GPU memory for the largest step; lower max_num_batched_tokens or max_num_seqs. "
            f"{first_line(error)}"
        ) from None
    peak = torch.cuda.max_memory_reserved() - before
    torch.cuda.synchronize()
    return peak
