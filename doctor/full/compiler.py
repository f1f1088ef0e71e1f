"""Compiles the kernels that a piece of work would launch, on all cores and without a GPU. It fills Triton's cache."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from ...core.errors import first_line
from ...model.host import usable_cores
from . import machine_code
from .machine_code import CompiledKernel
from .process import CONTEXT

Job = Callable[[], object]  # it launches kernels on CPU tensors, whose values are never read

_MAX_COMPILERS = 32  # each takes several hundred MB


class _AbsentGpu:
    """All that Triton asks of its driver in order to compile."""

    def __init__(self, target: object) -> None:
        self._target = target

    def get_current_target(self) -> object:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def _inspect(compiled: Any) -> CompiledKernel:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return machine_code.inspect(compiled.name, compiled.hash, compiled.metadata.shared, listing)


def _compile(capability: tuple[int, int], job: Job) -> list[CompiledKernel] | str:
    """It changes Triton for the whole process, so it runs only in the pool's."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    launch, found = JITFunction.run, {}

    def compile_only(kernel: Any, *arguments: object, warmup: bool, **options: object) -> None:
        compiled = launch(kernel, *arguments, warmup=True, **options)
        found[compiled.hash] = compiled

    triton.runtime.driver.set_active(_AbsentGpu(GPUTarget("cuda", 10 * capability[0] + capability[1], 32)))
    JITFunction.run = compile_only
    try:
        job()
        return [_inspect(compiled) for compiled in found.values()]
    except Exception as error:  # Triton's failures have many types, and not all can be pickled
        return f"{type(error).__name__}: {first_line(error.__cause__ or error)}"
    finally:
        JITFunction.run = launch


def compile_jobs(capability: tuple[int, int], jobs: Sequence[Job]) -> list[list[CompiledKernel] | str]:
    """For each job, the variants that it launches, or why they do not compile. Call it before CUDA has started."""
    with ProcessPoolExecutor(min(usable_cores(), _MAX_COMPILERS), CONTEXT) as pool:
        return list(pool.map(_compile, [capability] * len(jobs), jobs))
