"""This module chooses the fastest back end that is installed, runs on this device and passes the probe."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from ...core.errors import ConfigError, first_line
from ...core.model_spec import QuantizationSpec
from ..host import compute_capability, processor_facts
from .gpu.tiles import TENSOR_CORE_CAPABILITY, read_tiles
from .native import NativeKernels
from .probe import ALL_EXTRAS, Extras, find_fault, layouts_of
from .probe.trials import adopt_trials
from .reference import Kernels

if TYPE_CHECKING:
    from .gpu.back_end import TritonKernels

_AVX2_FLAGS = {"avx2", "fma", "f16c"}
_VNNI_FLAGS = _AVX2_FLAGS | {"avx512f", "avx512bw", "avx512vl", "avx512_vnni"}
# A name begins with its library's. avx512_vnni is the AVX-512 library without its products of bf16 values.
_NATIVE_FLAGS = {"avx512": _VNNI_FLAGS | {"avx512_bf16"}, "avx512_vnni": _VNNI_FLAGS, "avx2": _AVX2_FLAGS}
BACK_ENDS = ("triton", *_NATIVE_FLAGS, "reference")  # The fastest back end comes first.
_FASTEST_NATIVE = BACK_ENDS[1]
INTERPRETED_CAPABILITY = (9, 0)  # On CPU, Triton's interpreter runs the tiles of this kind of card.
_REFUSED_TRIAL = "The faster {} tiles are not used, because on this card they give other bits or do not fit"


@dataclass(frozen=True, slots=True)
class Selection:
    """The chosen back end, with the reasons why any faster one was not used."""

    kernels: Kernels
    warnings: tuple[str, ...]  # The driver logs the warnings, since a worker's own log is easily missed.


def requested_back_end() -> str:
    """Returns the fastest back end that OUTRIDER_KERNELS allows. On a GPU, any but "reference" means Triton."""
    name = os.environ.get("OUTRIDER_KERNELS") or _FASTEST_NATIVE
    if name not in BACK_ENDS:
        raise ConfigError(f"OUTRIDER_KERNELS={name!r} is not one of {', '.join(BACK_ENDS)}")
    return name


def _processor_flags() -> set[str]:
    return set(processor_facts().get("flags", "").split())


def runnable_native_back_ends() -> list[str]:
    """Returns the C++ back ends whose instructions this processor has, fastest first."""
    flags = _processor_flags()
    return [name for name, needed in _NATIVE_FLAGS.items() if needed <= flags]


def open_native(name: str, threads: int) -> NativeKernels:
    """Loads a C++ back end, or raises OSError if it was not built."""
    library = find_spec(f"{__package__}._{name.partition('_')[0]}")
    if library is None or library.origin is None:
        # Ray's workers import from the working directory first, so this may not be the copy that was installed.
        raise OSError(
            f"they were not built in {os.path.dirname(__file__)}; install a C++20 compiler and reinstall Outrider, "
            "or, if that is not the installed copy, run from another folder"
        )
    return NativeKernels(name, library.origin, threads)


def open_triton(device: torch.device, dtype: torch.dtype, batch_invariant: bool = True) -> "TritonKernels":
    """Returns the Triton back end with this card's usual tiles, or raises OSError if it cannot run here."""
    try:
        from triton import knobs

        from .gpu.back_end import TritonKernels
    except ImportError as error:
        raise OSError(f"{first_line(error)}; Triton comes with the CUDA build of torch") from None
    if device.type == "cpu" and not knobs.runtime.interpret:
        raise OSError("on CPU they need TRITON_INTERPRET=1")
    if knobs.runtime.interpret and dtype is torch.bfloat16:
        raise OSError("Triton's interpreter cannot multiply in bfloat16")
    capability = compute_capability(device) or INTERPRETED_CAPABILITY
    has_tensor_cores = capability >= TENSOR_CORE_CAPABILITY
    tiles = read_tiles(capability, dtype)
    if device.type == "cuda":
        tiles = replace(tiles, multiprocessors=torch.cuda.get_device_properties(device).multi_processor_count)
    kernels = TritonKernels(device, tiles, batch_invariant and has_tensor_cores)
    kernels.has_int8 = has_tensor_cores
    return kernels


def open_tried_triton(device: torch.device, dtype: torch.dtype, batch_invariant: bool = True) -> Kernels:
    """Does what `open_triton` does, and adopts the tiles on trial that give the same bits on this card."""
    return adopt_trials(open_triton(device, dtype, batch_invariant), dtype)


def candidates(
    device: torch.device, dtype: torch.dtype, threads: int, fastest: str, batch_invariant: bool = True
) -> dict[str, Callable[[], Kernels]]:
    """Returns a function that opens each tuned back end, fastest first. It raises OSError if that one is missing."""
    allowed = BACK_ENDS[BACK_ENDS.index(fastest) :]
    found: dict[str, Callable[[], Kernels]] = {}
    if fastest == "triton" or (device.type == "cuda" and fastest != "reference"):
        found["triton"] = partial(open_tried_triton, device, dtype, batch_invariant)
    if device.type == "cpu":
        found |= {name: partial(open_native, name, threads) for name in runnable_native_back_ends() if name in allowed}
    return found


def _old_card_warnings(device: torch.device, is_quantized: bool, wants_int8_draft: bool) -> list[str]:
    capability = compute_capability(device)
    if capability is None or capability >= TENSOR_CORE_CAPABILITY:
        return []
    warning = (
        "Triton uses no tensor cores at compute capability {}.{}, so dense layers run on cuBLAS. A target on this card "
        "gives up batch invariance: its text may depend on the batch and on speculation. Attention, LoRA and experts "
        "are slow on it".format(*capability)
    )
    if is_quantized:
        return [warning, "Quantized weights cannot run on cuBLAS, so they save memory on this card but are slow"]
    return [warning, *["The draft's weights are not quantized on this card"] * wants_int8_draft]


def select_kernels(
    device: torch.device,
    dtype: torch.dtype,
    threads: int,
    fastest: str = _FASTEST_NATIVE,
    batch_invariant: bool = True,
    quantization: str = "none",
    extras: Extras = ALL_EXTRAS,
    stored: QuantizationSpec | None = None,
    is_draft: bool = False,
) -> Selection:
    """Returns the fastest back end that passes the probe, for a checkpoint whose `quantization_config` is `stored`.

    On CPU, a failure is a warning, and the next back end is tried. On a GPU it raises ConfigError, because the
    reference kernels are far too slow for serving.
    """

    def layouts(kernels: Kernels) -> tuple[str, ...]:
        if is_draft and quantization in ("auto", "int8"):  # The kernels decide whether such a draft is rounded.
            return layouts_of("int8" if kernels.uses_int8(quantization, dtype) else "none", stored)
        return layouts_of(quantization, stored)

    warnings: list[str] = []
    tuned = candidates(device, dtype, threads, fastest, batch_invariant)
    for name, open_kernels in tuned.items():
        try:
            kernels = open_kernels()
            fault = find_fault(kernels, dtype, layouts(kernels), extras)
        except Exception as error:  # Triton compiles here, and its failures have many types.
            failure = f"The {name} kernels are not used: {first_line(error)}"
        else:
            if fault is None:
                warnings += _old_card_warnings(device, bool(layouts(kernels)), quantization == "int8")
                warnings += [_REFUSED_TRIAL.format(trial) for trial in kernels.refused_trials]
                return Selection(kernels, tuple(warnings))
            failure = f"The {name} kernels failed their start-up probe: {fault}"
        if device.type == "cuda":
            raise ConfigError(
                f"{failure}. `outrider doctor` shows more. OUTRIDER_KERNELS=reference runs without them, but far too "
                "slowly for serving"
            )
        warnings.append(failure)
    if fastest != "reference":
        if not tuned:
            warnings.append("The tuned kernels need Linux and a processor with AVX2")
        warnings.append("Falling back to the torch reference kernels, which are several times slower")
    reference = Kernels(device, threads)
    if fault := find_fault(reference, dtype, layouts(reference), extras):
        warnings.append(f"On this device the text may depend on the batch: torch's {fault}")
    return Selection(reference, tuple(warnings))
