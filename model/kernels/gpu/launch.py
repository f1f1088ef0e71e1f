"""The one place where a kernel is started."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    # Without fusion, two kernels that spell the same formula also round it alike.
    kernel[grid](*arguments, **constants, enable_fp_fusion=False)
