"""Check this machine's devices and kernels against the reference, with no Ray and no download."""

import argparse
from functools import partial
from pathlib import Path

from ..core.errors import ConfigError
from .flags import positive_int

_DEFAULT_OUTPUT = Path("outrider-doctor.json")
_print_line = partial(print, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: every GPU, or else the CPU")
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto",
        help="default: bfloat16 where the device has it, and otherwise float16")  # fmt: skip
    add("--speed", action=argparse.BooleanOptionalAction, default=True, help="also time the kernels")
    add("--full", action="store_true",
        help="check and time the first GPU at real shapes, for up to nine minutes; without one, a dry run")  # fmt: skip
    add("--output", type=Path, metavar="FILE", help=f"the JSON results of --full (default: {_DEFAULT_OUTPUT})")
    add("--stage", action="append", default=[], metavar="NAME",
        help="run only this stage of --full, and keep the file's others; may be repeated")  # fmt: skip
    add("--stage-timeout", type=positive_int, metavar="SECONDS", help="one time limit for every stage")


def _run_full(args: argparse.Namespace) -> int:
    if not args.speed:
        raise ConfigError("--full always times the kernels; choose its stages with --stage instead of --no-speed")
    from ..doctor.full.run import run as run_stages

    path = args.output or _DEFAULT_OUTPUT
    return 0 if run_stages(args.device, args.dtype, args.stage, args.stage_timeout, path, _print_line) else 1


def run(args: argparse.Namespace) -> int:
    if args.full or args.stage:
        return _run_full(args)
    if args.output or args.stage_timeout:
        raise ConfigError("--output and --stage-timeout need --full")
    from ..doctor.examine import Examination
    from ..doctor.machine import devices, versions
    from ..model.driver import explain_missing_gpu

    _print_line(", ".join(f"{name} {version}" for name, version in versions().items()))
    names = devices(args.device)
    num_faults = 0
    if names == ["cpu"] and args.device == "auto":
        _print_line(f"{explain_missing_gpu()}.")
    for name in names:
        examination = Examination(name, args.dtype, _print_line)
        examination.run(args.speed)
        num_faults += examination.num_faults
    _print_line(f"\n{num_faults} of the checks failed." if num_faults else "\nAll checks passed.")
    return 1 if num_faults else 0
