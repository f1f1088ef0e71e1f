"""This module compiles the kernels that a job would launch into Triton's cache, on all cores and without a GPU."""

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

# A job launches kernels on CPU tensors. The launches only compile, so the tensors' values are never read.
Job = Callable[[], object]

_MAX_COMPILERS = 32  # Each compiler takes several hundred MB.


class _StubDriver:
    """A stand-in for Triton's CUDA driver, with only the methods that compiling calls."""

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
    """Compiles one job's launches. It patches Triton for the whole process, so only the pool's processes call it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    launch = JITFunction.run
    variants = {}

    def compile_only(kernel: Any, *arguments: object, warmup: bool, **options: object) -> None:
        compiled = launch(kernel, *arguments, warmup=True, **options)
        variants[compiled.hash] = compiled

    triton.runtime.driver.set_active(_StubDriver(GPUTarget("cuda", 10 * capability[0] + capability[1], 32)))
    JITFunction.run = compile_only
    try:
        job()
        return [_inspect(compiled) for compiled in variants.values()]
    except Exception as error:  # Triton's failures have many types, and not all can be pickled
        return f"{type(error).__name__}: {first_line(error.__cause__ or error)}"
    finally:
        JITFunction.run = launch


def compile_jobs(capability: tuple[int, int], jobs: Sequence[Job]) -> list[list[CompiledKernel] | str]:
    """Returns each job's compiled variants, or its error message. It forks, so call it before CUDA is initialized."""
    with ProcessPoolExecutor(min(usable_cores(), _MAX_COMPILERS), CONTEXT) as pool:
        return list(pool.map(_compile, [capability] * len(jobs), jobs))
