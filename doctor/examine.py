"""Runs the checks on each device, and writes the report."""

import platform
from collections.abc import Callable

import torch

from ..core.errors import ConfigError, first_line
from ..core.versions import installed_version
from ..model import host
from ..model.kernels.probe import check
from ..model.kernels.reference import Kernels
from ..model.kernels.select import candidates, requested_back_end
from .generation import check_generation
from .speed import bandwidth, kernel_speeds

_PACKAGES = ("outrider", "torch", "triton", "transformers", "ray")
_SPEED_BYTES = 2**29
_REFERENCE_SPEED_BYTES = 2**24  # it is far from being bound by memory


def versions() -> str:
    found = {"Python": platform.python_version(), **{package: installed_version(package) for package in _PACKAGES}}
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    if torch.cuda.is_available() and torch.distributed.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(f"{name} {version}" for name, version in found.items())


def devices(kind: str) -> list[str]:
    if kind == "cuda":
        host.use_device(kind)  # which refuses if there is none
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return gpus if gpus and kind != "cpu" else ["cpu"]


class Examination:
    def __init__(self, device_name: str, dtype: str, say: Callable[[str], None]) -> None:
        self._device, self._say, self.num_faults = host.use_device(device_name), say, 0
        self._facts = facts = host.device_facts(self._device)
        kind = "compute capability {}.{}".format(*facts.capability) if facts.capability else f"{facts.cores} cores"
        if dtype == "bfloat16" and not facts.has_bfloat16:
            raise ConfigError(f"{facts.name} has {kind}, and so no bfloat16; use --dtype float16")
        self._dtype_name = ("bfloat16" if facts.has_bfloat16 else "float16") if dtype == "auto" else dtype
        self._dtype: torch.dtype = getattr(torch, self._dtype_name)
        say(f"\n{device_name}: {facts.name}, {kind}, {facts.available_bytes / 2**30:.1f} GiB free")

    def _line(self, name: str, text: str) -> None:
        self._say(f"  {name:<18}{text}")

    def _finding(self, name: str, fault: str | None, otherwise: str = "ok") -> None:
        self.num_faults += fault is not None
        self._line(name, f"FAILED: {fault}" if fault else otherwise)

    def _open_kernels(self) -> Kernels:
        """The back end that an engine would try first."""
        tuned = candidates(self._device, self._dtype, self._facts.cores, requested_back_end())
        for name, open_kernels in tuned.items():
            try:
                return open_kernels()
            except OSError as error:
                self._finding(f"{name} kernels", first_line(error))
        return Kernels(self._device, self._facts.cores)

    def run(self, with_speed: bool) -> None:
        kernels = self._open_kernels()
        self._line("kernels", f"{kernels.name}, in {self._dtype_name}")
        try:
            for name, fault in check(kernels, self._dtype):
                self._finding(name, fault, "matches the reference, and is batch-invariant")
            seen, fault = check_generation(kernels, self._dtype_name)
            self._finding("generation", fault, f"the same text as plain decoding; {seen}")
            if with_speed:
                self._measure(kernels)
        except Exception as error:  # a kernel that does not compile or launch is a finding too
            self._finding("the next check", f"{type(error).__name__}: {first_line(error)}")

    def _measure(self, kernels: Kernels) -> None:
        if kernels.is_queued and self._device.type == "cpu":
            self._line("speed", "not measured under Triton's interpreter")
            return
        most = bandwidth(self._device, self._facts.cores, _SPEED_BYTES)
        self._line("memory", f"{most / 1e9:.1f} GB/s")
        num_bytes = _REFERENCE_SPEED_BYTES if kernels.name == "reference" else _SPEED_BYTES
        for name, speed in kernel_speeds(kernels, self._dtype, num_bytes):
            self._line(name, f"{speed / 1e9:.1f} GB/s, {speed / most:.0%} of that")
