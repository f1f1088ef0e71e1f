"""Chooses the fastest back end that is built, runs on this processor and passes the probe."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from ...core.errors import ConfigError
from ..host import processor_facts
from .native import NativeKernels
from .probe import find_fault
from .reference import Kernels

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_NATIVE_FLAGS = {"avx512": _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512vl", "avx512_bf16"}, "avx2": _AVX2_FLAGS}
BACK_ENDS = (*_NATIVE_FLAGS, "reference")  # fastest first


@dataclass(frozen=True, slots=True)
class Selection:
    kernels: Kernels
    warnings: tuple[str, ...]  # for the caller's log, since a worker's own is easily missed


def requested_back_end() -> str:
    """The fastest back end that OUTRIDER_KERNELS allows."""
    name = os.environ.get("OUTRIDER_KERNELS") or BACK_ENDS[0]
    if name not in BACK_ENDS:
        raise ConfigError(f"OUTRIDER_KERNELS={name!r} is not one of {', '.join(BACK_ENDS)}")
    return name


def _processor_flags() -> set[str]:
    return set(processor_facts().get("flags", "").split())


def runnable_native_back_ends() -> list[str]:
    flags = _processor_flags()
    return [name for name, needed in _NATIVE_FLAGS.items() if needed <= flags]


def open_native(name: str, threads: int) -> NativeKernels:
    library = find_spec(f"{__package__}._{name}")
    if library is None or library.origin is None:
        raise OSError("they were not built; install a C++20 compiler, then reinstall Outrider")
    return NativeKernels(name, library.origin, threads)


def select_kernels(device: torch.device, dtype: torch.dtype, threads: int, fastest: str = BACK_ENDS[0]) -> Selection:
    warnings = []
    if device.type == "cpu" and fastest != "reference":
        candidates = [name for name in runnable_native_back_ends() if name in BACK_ENDS[BACK_ENDS.index(fastest) :]]
        if not candidates:
            warnings.append("The tuned kernels need Linux and a processor with AVX2")
        for name in candidates:
            try:
                native = open_native(name, threads)
            except OSError as error:
                warnings.append(f"The {name} kernels are not used: {error}")
                continue
            if (fault := find_fault(native, dtype)) is None:
                return Selection(native, tuple(warnings))
            warnings.append(f"The {name} kernels failed their start-up probe: {fault}")
        warnings.append("Falling back to the torch reference kernels, which are several times slower")
    reference = Kernels(device, threads)
    if fault := find_fault(reference, dtype):
        warnings.append(f"On this device the text may depend on the batch: torch's {fault}")
    return Selection(reference, tuple(warnings))
