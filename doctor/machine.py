"""This module finds the versions, the devices and the dtype that the doctor checks."""

import platform

import torch

from ..core.errors import ConfigError
from ..core.versions import installed_version
from ..model import host
from ..model.driver import driver_cuda_version

_PACKAGES = ("outrider", "torch", "triton", "transformers", "ray")


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), **{package: installed_version(package) for package in _PACKAGES}}
    if torch.version.cuda:
        found["CUDA"] = torch.version.cuda
    if supported := driver_cuda_version():
        found["the driver's CUDA"] = "{}.{}".format(*supported)
    if torch.cuda.is_available() and torch.distributed.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def devices(kind: str) -> list[str]:
    """Returns the names of the devices that `--device` selects."""
    if kind == "cuda":
        host.use_device(kind)  # The call raises ConfigError if there is no GPU.
    if kind == "cpu" or not torch.cuda.is_available():
        return ["cpu"]
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def describe(facts: host.DeviceFacts) -> str:
    return "compute capability {}.{}".format(*facts.capability) if facts.capability else f"{facts.cores} cores"


def choose_dtype(asked: str, facts: host.DeviceFacts) -> str:
    if asked == "bfloat16" and not facts.has_bfloat16:
        raise ConfigError(f"{facts.name} has {describe(facts)}, and so no bfloat16; use --dtype float16")
    return ("bfloat16" if facts.has_bfloat16 else "float16") if asked == "auto" else asked
