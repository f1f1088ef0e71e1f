"""Times work on a device, and measures the most that the device can do."""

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
    """The median of a few rounds, after one call that warms up.

    On a GPU each round queues several calls, so that starting one hides behind another.
    """
    repeats, times = 4 if device.type == "cuda" else 1, []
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
    """The work as a graph, where a step would be one. Launching from Python takes longer than most kernels do."""
    if (recorder := graphs.new_recorder(kernels)) is None:
        return work

    def without_outputs() -> list[torch.Tensor]:
        work()
        return []

    work()
    return recorder.capture(without_outputs)[0]


def bandwidth(device: torch.device, threads: int, num_bytes: int) -> float:
    """Bytes a second. A GPU copies, which counts the bytes read and those written; a CPU's threads only read."""
    data = torch.rand(num_bytes // 4, device=device)
    if device.type == "cuda":
        copy = torch.empty_like(data)
        return 2 * num_bytes / seconds(lambda: copy.copy_(data), device)
    with ThreadPoolExecutor(threads) as pool:
        return num_bytes / seconds(lambda: list(pool.map(torch.sum, data.chunk(threads))), device)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Operations a second of torch's product of two random square matrices, which on a GPU is cuBLAS's."""
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    return 2 * size**3 / seconds(lambda: left @ right.T, device)


def kernel_seconds(work: Work, device: torch.device) -> dict[str, float]:
    """How long the device spends in each kernel during the work, by the kernel's name."""
    kind = device.type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        work()
        synchronize(device)
    totals: defaultdict[str, float] = defaultdict(float)
    for event in profile.events():
        if event.device_type.name == kind:
            totals[event.name] += event.time_range.elapsed_us() / 1e6
    return totals
