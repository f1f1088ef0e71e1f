"""Finds out why torch cannot use a GPU. Each cause has its own remedy, but torch reports them all alike."""

import ctypes

import torch

from ..core.errors import first_line

_LIBRARY = "libcuda.so.1"
_OLDEST_DRIVERS = {12: 525, 13: 580}  # The key is the major version of CUDA.


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA version that NVIDIA's driver supports, or None if its library cannot be loaded."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _cause_and_remedy() -> str:
    if torch.version.cuda is None:
        return "it is a CPU build; install a CUDA build of torch"
    if (supported := driver_cuda_version()) is None:
        return (
            f"NVIDIA's driver ({_LIBRARY}) was not found; install it, or in a container, give the container a GPU and "
            "put the driver's folder on LD_LIBRARY_PATH"
        )
    needed = int(torch.version.cuda.partition(".")[0])
    if supported[0] < needed:
        wanted = f"driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else "a newer driver"
        return (
            f"it is built for CUDA {torch.version.cuda}, and NVIDIA's driver is too old for that, since it supports "
            f"CUDA {supported[0]}.{supported[1]}; install {wanted}, or a build of torch for CUDA {supported[0]}"
        )
    return "NVIDIA's driver shows it none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def explain_missing_gpu() -> str:
    return f"torch {torch.__version__} cannot use a GPU: {_cause_and_remedy()}. device='cpu' runs without one"


def explain_refusal(error: RuntimeError) -> str:
    """Explains an error from creating a CUDA context on a GPU that torch can see."""
    if "busy or unavailable" not in str(error):
        return f"cannot use the GPU: {first_line(error)}"
    return (
        "the GPU refuses another process, as it does in exclusive compute mode. A draft that shares a GPU is a second "
        "process on it: set draft_placement='separate', run NVIDIA's MPS, or use the default compute mode"
    )
