"""Train an MLP speculator on a target's own answers. After a kill, the same command resumes."""

import argparse
import json

from ..core.train_options import TrainOptions
from .flags import DEFAULT_TARGET, add_option_flags, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The default model is {DEFAULT_TARGET}."
    add_option_flags(parser, TrainOptions)


def run(args: argparse.Namespace) -> int:
    given = given_options(args, TrainOptions)
    for_adapter = {"enable_lora": True, "max_lora_rank": 256} if given.get("lora") else {}
    options = TrainOptions(**{"model": DEFAULT_TARGET, **for_adapter, **given})
    from ..train.job import train

    report = train(options)
    stages = ", ".join(f"{rate:.0%}" for rate in report.acceptance_by_stage)
    print(f"Held-out prompts: {report.num_answers}. Acceptance by stage: {stages}.")
    print(f"That is {report.tokens_per_step:.2f} tokens for each step of the target.")
    print(f"Use it with --speculative-config '{json.dumps({'model': str(options.output)})}'")
    return 0
