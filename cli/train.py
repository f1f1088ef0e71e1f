"""Train a draft model or an MLP speculator on a target's own answers. After a kill, the same command resumes."""

import argparse
import json
from typing import Any

from ..core.train_options import TrainOptions
from .flags import DEFAULT_DRAFT, DEFAULT_TARGET, add_option_flags, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The default model is {DEFAULT_TARGET}, whose default draft model is {DEFAULT_DRAFT}."
    add_option_flags(parser, TrainOptions)


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"model": DEFAULT_TARGET}
    if given.get("lora"):
        defaults |= {"enable_lora": True, "max_lora_rank": 256}
    if given.get("lora") and "speculative_config" not in given:  # The adapter's draft/ may be this run's own output.
        defaults["max_drafts"] = 0
    if given.get("method") == "draft_model" and given.get("model", DEFAULT_TARGET) == DEFAULT_TARGET:
        defaults["draft_model"] = DEFAULT_DRAFT
    return defaults | given


def _use_as_shared(options: TrainOptions) -> str:
    return f"--speculative-config '{json.dumps({'model': str(options.output)})}'"


def _train_speculator(options: TrainOptions) -> None:
    from ..train.job import train

    report = train(options)
    stages = ", ".join(f"{rate:.0%}" for rate in report.acceptance_by_stage)
    print(f"Held-out prompts: {report.num_answers}. Acceptance by stage: {stages}.")
    print(f"That is {report.tokens_per_step:.2f} tokens for each step of the target.")
    print(f"Use it with {_use_as_shared(options)}")


def _train_draft(options: TrainOptions) -> None:
    from ..train.distill.job import distill

    report = distill(options)
    print(f"Held-out answers: {report.num_held_out}.")
    for label, score in (("Before", report.before), ("After", report.after), ("The adapter's draft", report.installed)):
        if score is not None:
            print(f"{label}: {score.tokens_per_step:.2f} tokens a step, {score.agreement:.1%} of its guesses right.")
    if report.is_installed:
        print(f"The new draft is installed in {options.lora}.")
    elif options.install:
        print(f"The new draft is no better, so {options.lora} is left as it was.")
    elif options.lora is None:
        print(f"Use it with {_use_as_shared(options)}")
    else:
        print(f"An engine uses it if it is the draft/ folder in {options.lora}, or that adapter's draft_path.")
    if report.swapped:
        print(f"The server has loaded the adapter's draft for {', '.join(map(repr, report.swapped))}.")
    elif options.server_url and report.is_installed:
        print("The server has not loaded that adapter. It reads the draft when it does.")


def run(args: argparse.Namespace) -> int:
    options = TrainOptions(**_with_defaults(given_options(args, TrainOptions)))
    if options.method == "draft_model":
        _train_draft(options)
    else:
        _train_speculator(options)
    return 0
