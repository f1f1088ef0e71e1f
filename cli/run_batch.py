"""Answer an OpenAI batch file. After a kill, the same command resumes."""

import argparse
import sys
import time

from ..core.service_options import BatchOptions
from .flags import add_option_flags, given_options

_TOO_MANY_FAILURES = 3  # The command exits with this status.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser, BatchOptions)


def run(args: argparse.Namespace) -> int:
    options = BatchOptions(**given_options(args, BatchOptions))
    from ..deploy.batch.job import run_batch

    started = time.monotonic()
    result = run_batch(options)
    print(
        f"{result.num_lines} lines in {options.output_file}: {result.num_lines - result.num_failed} answered, "
        f"{result.num_failed} failed; {result.prompt_tokens} prompt and {result.completion_tokens} completion tokens; "
        f"this run took {time.monotonic() - started:.0f} s"
    )
    if result.num_failed > options.max_failure_rate * result.num_lines:
        share = result.num_failed / result.num_lines
        print(
            f"outrider: error: {share:.1%} of the lines failed, above max_failure_rate={options.max_failure_rate:g}",
            file=sys.stderr,
        )
        return _TOO_MANY_FAILURES
    return 0
