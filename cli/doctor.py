"""Check this machine's devices and kernels against the reference, with no Ray and no download."""

import argparse
from functools import partial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: every GPU, or else the CPU")
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto",
        help="default: bfloat16 where the device has it, and otherwise float16")  # fmt: skip
    add("--speed", action=argparse.BooleanOptionalAction, default=True, help="also time the kernels")


def run(args: argparse.Namespace) -> int:
    from ..doctor.examine import Examination, devices, versions

    say, num_faults = partial(print, flush=True), 0
    say(versions())
    for device in devices(args.device):
        examination = Examination(device, args.dtype, say)
        examination.run(args.speed)
        num_faults += examination.num_faults
    say(f"\n{num_faults} of the checks failed." if num_faults else "\nAll checks passed.")
    return 1 if num_faults else 0
