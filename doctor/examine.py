"""Runs the checks on each device, and writes the report."""

from collections.abc import Callable

import torch

from ..core.errors import first_line
from ..model import host
from ..model.kernels.probe import check
from ..model.kernels.reference import Kernels
from ..model.kernels.select import candidates, requested_back_end
from .generation import check_generation
from .machine import choose_dtype, describe
from .speed import kernel_speeds
from .timing import bandwidth

_SPEED_BYTES = 2**29
_REFERENCE_SPEED_BYTES = 2**24  # it is far from being bound by memory


class Examination:
    def __init__(self, device_name: str, dtype: str, say: Callable[[str], None]) -> None:
        self._device, self._say, self.num_faults = host.use_device(device_name), say, 0
        self._facts = facts = host.device_facts(self._device)
        self._dtype_name = choose_dtype(dtype, facts)
        self._dtype: torch.dtype = getattr(torch, self._dtype_name)
        say(f"\n{device_name}: {facts.name}, {describe(facts)}, {facts.available_bytes / 2**30:.1f} GiB free")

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
            invariance = ", and is batch-invariant" if kernels.is_batch_invariant else ""
            for name, fault in check(kernels, self._dtype, kernels.has_int8):
                self._finding(name, fault, f"matches the reference{invariance}")
            seen, fault = check_generation(kernels, self._dtype_name)
            self._finding("generation", fault, seen)
            if with_speed:
                self._measure(kernels)
        except Exception as error:  # a kernel that does not compile or launch is a finding too
            self._finding("the next check", f"{type(error).__name__}: {first_line(error)}")

    def _measure(self, kernels: Kernels) -> None:
        if kernels.is_capturable and self._device.type == "cpu":
            self._line("speed", "not measured under Triton's interpreter")
            return
        most = bandwidth(self._device, self._facts.cores, _SPEED_BYTES)
        self._line("memory", f"{most / 1e9:.1f} GB/s")
        num_bytes = _REFERENCE_SPEED_BYTES if kernels.name == "reference" else _SPEED_BYTES
        for name, speed in kernel_speeds(kernels, self._dtype, num_bytes):
            self._line(name, f"{speed / 1e9:.1f} GB/s, {speed / most:.0%} of that")
