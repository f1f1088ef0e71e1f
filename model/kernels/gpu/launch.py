"""Every Triton kernel is launched through this module, so that all get the same compiler options."""

from typing import Any

# Without this as `maxnreg`, ptxas spills some kernels' values to fit one more program on a multiprocessor.
MAX_REGISTERS = 255


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    # Multiply-adds are not fused, so two kernels with the same formula also round it alike.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)
