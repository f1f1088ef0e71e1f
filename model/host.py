"""What the machine and the device under a worker can offer."""

import os
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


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


def available_gpu_bytes(utilization: float) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(total * utilization) - (total - free)
