"""This module times work on a device, and measures the device's peak bandwidth and arithmetic rate."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from ..model import graphs
from ..model.kernels.reference import Kernels

Work = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(work: Work, device: torch.device, rounds: int = 5) -> float:
    """Returns the work's median time over a few rounds, after one warm-up call.

    On a GPU each round queues several calls, so that the launch of one overlaps the run of another.
    """
    repeats = 4 if device.type == "cuda" else 1
    times = []
    work()
    synchronize(device)
    for _ in range(rounds):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        times.append((time.perf_counter() - started) / repeats)
    return statistics.median(times)


def replayed(work: Work, kernels: Kernels) -> Work:
    """Returns the work as a CUDA graph if the engine would use one, since a launch takes longer than most kernels."""
    if (recorder := graphs.new_recorder(kernels)) is None:
        return work

    def without_outputs() -> list[torch.Tensor]:
        work()
        return []

    work()
    return recorder.capture(without_outputs)[0]


def bandwidth(device: torch.device, threads: int, num_bytes: int) -> float:
    """Returns the memory's bytes per second. A GPU copies, and both reads and writes count. A CPU only reads."""
    data = torch.rand(num_bytes // 4, device=device)
    if device.type == "cuda":
        copy = torch.empty_like(data)
        return 2 * num_bytes / seconds(lambda: copy.copy_(data), device)
    with ThreadPoolExecutor(threads) as pool:
        return num_bytes / seconds(lambda: list(pool.map(torch.sum, data.chunk(threads))), device)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Returns the FLOP/s of torch's product of two random square matrices, which on a GPU runs on cuBLAS."""
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    return 2 * size**3 / seconds(lambda: left @ right.T, device)


def kernel_seconds(work: Work, device: torch.device) -> dict[str, float]:
    """Returns the seconds that the device spends in each kernel during the work, by the kernel's name."""
    kind = device.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        work()
        synchronize(device)
    totals: defaultdict[str, float] = defaultdict(float)
    for event in profile.events():
        if event.device_type.name == kind:
            totals[event.name] += event.time_range.elapsed_us() / 1e6
    return totals
