"""Chooses the fastest back end that is installed, runs on this device and passes the probe."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch

from ...core.errors import ConfigError, first_line
from ..host import processor_facts
from .native import NativeKernels
from .probe import find_fault
from .reference import Kernels

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_NATIVE_FLAGS = {"avx512": _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512vl", "avx512_bf16"}, "avx2": _AVX2_FLAGS}
BACK_ENDS = ("triton", *_NATIVE_FLAGS, "reference")  # fastest first
_FASTEST_NATIVE = BACK_ENDS[1]


@dataclass(frozen=True, slots=True)
class Selection:
    kernels: Kernels
    warnings: tuple[str, ...]  # for the caller's log, since a worker's own is easily missed


def requested_back_end() -> str:
    """The fastest CPU back end that OUTRIDER_KERNELS allows. On a GPU, all but "reference" mean Triton."""
    name = os.environ.get("OUTRIDER_KERNELS") or _FASTEST_NATIVE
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
        # Ray's workers import from the working directory first, so this may not be the copy that was installed.
        raise OSError(
            f"they were not built in {os.path.dirname(__file__)}; install a C++20 compiler and reinstall Outrider, "
            "or, if that is not the installed copy, run from another folder"
        )
    return NativeKernels(name, library.origin, threads)


def open_triton(device: torch.device, dtype: torch.dtype, batch_invariant: bool = True) -> Kernels:
    try:
        from triton import knobs

        from .gpu.back_end import TritonKernels
    except ImportError as error:
        raise OSError(f"{first_line(error)}; Triton comes with the CUDA build of torch") from None
    if device.type == "cpu" and not knobs.runtime.interpret:
        raise OSError("on CPU they need TRITON_INTERPRET=1")
    if knobs.runtime.interpret and dtype is torch.bfloat16:
        raise OSError("Triton's interpreter cannot multiply in bfloat16")
    return TritonKernels(device, batch_invariant)


def candidates(
    device: torch.device, dtype: torch.dtype, threads: int, fastest: str, batch_invariant: bool = True
) -> dict[str, Callable[[], Kernels]]:
    """The tuned back ends to try, in order. Opening one raises OSError if it cannot be had."""
    allowed, found = BACK_ENDS[BACK_ENDS.index(fastest) :], dict[str, Callable[[], Kernels]]()
    if fastest == "triton" or (device.type == "cuda" and fastest != "reference"):
        found["triton"] = partial(open_triton, device, dtype, batch_invariant)
    if device.type == "cpu":
        found |= {name: partial(open_native, name, threads) for name in runnable_native_back_ends() if name in allowed}
    return found


def select_kernels(
    device: torch.device, dtype: torch.dtype, threads: int, fastest: str = _FASTEST_NATIVE, batch_invariant: bool = True
) -> Selection:
    warnings, tuned = [], candidates(device, dtype, threads, fastest, batch_invariant)
    for name, open_kernels in tuned.items():
        try:
            fault = find_fault(kernels := open_kernels(), dtype)
        except Exception as error:  # Triton compiles here, and its failures have many types
            warnings.append(f"The {name} kernels are not used: {first_line(error)}")
            continue
        if fault is None:
            return Selection(kernels, tuple(warnings))
        warnings.append(f"The {name} kernels failed their start-up probe: {fault}")
    if fastest != "reference":
        if not tuned:
            warnings.append("The tuned kernels need Linux and a processor with AVX2")
        warnings.append("Falling back to the torch reference kernels, which are several times slower")
    reference = Kernels(device, threads)
    if fault := find_fault(reference, dtype):
        warnings.append(f"On this device the text may depend on the batch: torch's {fault}")
    return Selection(reference, tuple(warnings))
