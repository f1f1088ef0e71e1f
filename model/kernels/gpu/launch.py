"""The one place where a kernel is started."""

from typing import Any

FEW_ROWS = 64  # up to here, a sum's pieces run side by side


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    # Without fusion, two kernels that spell the same formula also round it alike.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)
