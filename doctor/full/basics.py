"""The stage `machine` measures the device's roofline, and the stage `probe` runs the plain doctor's checks."""

import torch

from ...model import host
from ...model.kernels.probe import check
from ..generation import check_generation
from .report import FAILED, PASSED
from .stage import Failure, Stage

# The probe may keep this much GPU memory, for our kernels' code and torch's. A kernel that spills keeps about a GB.
_MAX_PROBE_BYTES = 2**29


def measure_machine(stage: Stage) -> None:
    facts = host.device_facts(stage.device)
    stage.measure("memory", free_gib=facts.available_bytes / 2**30, cores=facts.cores)
    stage.measure("bandwidth", gb_per_s=stage.roofline.bytes_per_s / 1e9)
    stage.measure("torch's matmul", tflop_per_s=stage.roofline.operations_per_s / 1e12)
    with stage.attempt("multiprocessors"):
        stage.require_gpu()
        stage.measure("multiprocessors", count=torch.cuda.get_device_properties(stage.device).multi_processor_count)


def probe(stage: Stage) -> None:
    kernels = stage.kernels
    stage.measure("tiles on trial", refused=list(kernels.refused_trials))
    free_before = host.device_facts(stage.device).available_bytes
    for name, fault in check(kernels, stage.dtype, stage.scale.layouts):
        stage.record(f"{kernels.name} {name}", FAILED if fault else PASSED, fault or "")
    with stage.check("the probe leaves the GPU's memory free") as details:
        stage.require_gpu()
        kept = free_before - host.device_facts(stage.device).available_bytes
        details["kept_mib"] = kept / 2**20
        if kept > _MAX_PROBE_BYTES:
            raise Failure(f"{kept / 2**20:.0f} MiB did not come back")
    with stage.check("a speculative generation on a tiny model") as details:
        details["detail"], fault = check_generation(kernels, stage.setup.dtype_name)
        if fault:
            raise Failure(fault)
