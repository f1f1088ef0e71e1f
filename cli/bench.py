"""Measure engine configurations and OpenAI-compatible servers against each other, in interleaved rounds."""

import argparse
import re
from pathlib import Path
from typing import Any

from ..bench.config import PLOT_TYPES, BenchConfig, check_config, select_engines
from ..bench.family_shapes import SHAPES
from ..bench.workload import DEFAULT_PROMPTS, read_cases
from ..core.errors import ConfigError
from .flags import add_option_flags, given_options, json_object, positive_int, with_default_models, with_own_drafts

_SPEED_FLAGS = (
    "concurrency", "lora", "with_base", "with_few", "ignore_eos", "transformers", "url", "url_model", "plot", "memory",
    "limit",
)  # fmt: skip
_PROMPT_FLAGS = ("prompts", "tasks", "per_task", "max_tokens")
# These are the flags that each suite has no use for. Giving one is an error, so that it is not ignored in silence.
_UNUSED_FLAGS = {
    "speed": ("families", "text"),
    "scaling": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "families", "text", "rounds"),
    "start": (*_SPEED_FLAGS, "families", "text", "profile"),
    "families": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "engine", "only", "text", "profile"),
    "perplexity": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "families", "rounds", "profile"),
}


def _named_options(text: str) -> tuple[str, dict[str, Any]]:
    name, equals, options = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=JSON")
    return name, json_object(options)


def _named_limit(text: str) -> tuple[str, tuple[str, int]]:
    if (match := re.fullmatch(r"([^=]+)=(.+):(\d+)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=ENGINE:K")
    return match[1], (match[2], int(match[3]))


def _named_url(text: str) -> tuple[str, str]:
    name, equals, url = text.partition("=")
    return (name, url) if equals and "://" not in name else (text, text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", choices=_UNUSED_FLAGS, default="speed",
        help="speed (default); scaling: step time by batch, context and queue; start: time and memory; "
        "families: each model family against Llama; perplexity: what quantization loses")  # fmt: skip
    add("--families", nargs="+", choices=SHAPES, metavar="NAME", help=f"measure only these of {', '.join(SHAPES)}")
    add("--text", type=Path, metavar="FILE", help="the text whose perplexity is measured")
    add("--prompts", type=Path, metavar="FILE", help='JSON Lines with "prompt" and "task" (default: a built-in set)')
    add("--tasks", nargs="+", metavar="TASK", help="use only these tasks")
    add("--per-task", type=positive_int, default=1, metavar="N", help="prompts from each task (default: 1)")
    add("--max-tokens", type=positive_int, default=128, metavar="N", help="the longest answer (default: 128)")
    add("--ignore-eos", action="store_true", help="make every answer that long")
    add("--rounds", type=positive_int, default=3, metavar="N", help="how often each prompt is run (default: 3)")
    add("--concurrency", type=positive_int, default=1, metavar="N", help="requests at once (default: 1)")
    add(
        "--lora",
        nargs="+",
        default=[],
        metavar="PATH",
        help="PEFT adapters with any draft/, which prompts take in turn",
    )
    add("--with-base", action="store_true", help='under --lora, also measure "base": plain, with no adapter')
    add("--with-few", type=positive_int, metavar="N", help='also measure "few": plain, with the first N adapters alone')
    add("--engine", type=_named_options, action="append", default=[], metavar="NAME=JSON",
        help="also measure the engine with these options changed; may be repeated")  # fmt: skip
    add("--limit", type=_named_limit, action="append", default=[], metavar="NAME=ENGINE:K",
        help="also measure that engine with each request's num_speculative_tokens at K; may be repeated")  # fmt: skip
    add("--memory", type=Path, metavar="FILE", help="prompts whose answers each suffix memory starts a round with")
    add("--transformers", action="store_true", help="also measure transformers' generate")
    add("--url", type=_named_url, action="append", default=[], metavar="[NAME=]URL",
        help="also measure an OpenAI-compatible server; may be repeated")  # fmt: skip
    add("--url-model", metavar="NAME", help="the model to ask those servers for (default: the first that each lists)")
    add("--only", nargs="+", metavar="NAME", help="leave out all contenders but these")
    add("--profile", action="store_true", help="split a step's time into draft, target, scheduler and messages")
    add("--output", type=Path, metavar="FILE", help="write every measurement here, as JSON")
    add("--plot", type=Path, metavar="FILE", help=f"draw the speeds here ({', '.join(PLOT_TYPES)})")
    add_option_flags(parser)
    parser.set_defaults(default_of=parser.get_default)


def run(args: argparse.Namespace) -> int:
    unused = [name for name in _UNUSED_FLAGS[args.suite] if getattr(args, name) != args.default_of(name)]
    if args.suite == "families":  # This suite has models and options of its own.
        unused += given_options(args)
    if unused:
        raise ConfigError(f"--suite {args.suite} does not use --{unused[0].replace('_', '-')}")
    config = BenchConfig(
        suite=args.suite,
        engine_options=with_own_drafts(with_default_models(given_options(args)), args.lora),
        variants=args.engine,
        draft_limits=args.limit,
        urls=args.url,
        url_model=args.url_model,
        cases=read_cases(args.prompts or DEFAULT_PROMPTS, args.per_task, args.tasks),
        max_tokens=args.max_tokens,
        ignore_eos=args.ignore_eos,
        rounds=args.rounds,
        concurrency=args.concurrency,
        lora=args.lora,
        with_base=args.with_base,
        with_few=args.with_few,
        memory=args.memory,
        transformers=args.transformers,
        only=args.only,
        families=args.families or list(SHAPES),
        text=args.text,
        profile=args.profile,
        output=args.output,
        plot=args.plot,
    )
    engines = select_engines(config)
    check_config(config, engines)
    from ..bench.run import run_benchmark  # This import takes seconds, so the checks come first.

    run_benchmark(config, engines)
    return 0
