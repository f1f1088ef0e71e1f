"""Measure engine configurations and OpenAI-compatible servers, in interleaved rounds or at given request rates."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ..bench.config import PLOT_TYPES, BenchConfig, check_config, select_engines
from ..bench.family_shapes import SHAPES
from ..bench.serve.config import check_serve_config
from ..bench.workload import DEFAULT_PROMPTS, read_cases
from ..core.errors import ConfigError
from .bench_serve import SERVE_FLAGS, add_serve_arguments, serve_config
from .flags import add_option_flags, given_options, json_object, positive_int, with_default_models, with_own_drafts

_ROUND_FLAGS = ("concurrency", "decode_only", "lora", "with_base", "with_few", "transformers", "memory", "limit")
_SPEED_FLAGS = (*_ROUND_FLAGS, "ignore_eos", "url", "url_model", "lora_modules", "api_key", "plot")
_PROMPT_FLAGS = ("prompts", "tasks", "per_task", "max_tokens")
# These are the flags that each suite has no use for. Giving one is an error, so that it is not ignored in silence.
_UNUSED_FLAGS = {
    "speed": ("families", "text"),
    "serve": (*_ROUND_FLAGS, "engine", "only", "families", "text", "profile"),
    "scaling": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "families", "text", "rounds"),
    "start": (*_SPEED_FLAGS, "families", "text", "profile"),
    "families": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "engine", "only", "text", "profile"),
    "gap": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "engine", "only", "families", "text", "rounds", "profile"),
    "perplexity": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "families", "rounds", "profile"),
    "update": (*_SPEED_FLAGS, *_PROMPT_FLAGS, "families", "text", "profile"),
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
    add("--suite", choices=_UNUSED_FLAGS,
        help="speed (default); serve: servers' throughput and latency by request rate; "
        "scaling: step time by batch, context and queue; start: time and memory; "
        "families: each model family against Llama; perplexity: what quantization loses; "
        "update: how long a new adapter from tensors takes; "
        "gap: how long a GPU would wait for the host between steps")  # fmt: skip
    add("--families", nargs="+", choices=SHAPES, metavar="NAME", help=f"measure only these of {', '.join(SHAPES)}")
    add("--text", type=Path, metavar="FILE", help="the text whose perplexity is measured")
    add("--prompts", type=Path, metavar="FILE", help='JSON Lines with "prompt" and "task" (default: a built-in set)')
    add("--tasks", nargs="+", metavar="TASK", help="use only these tasks")
    add("--per-task", type=positive_int, metavar="N", help="prompts from each task (default: 1; serve: all)")
    add("--max-tokens", type=positive_int, default=128, metavar="N", help="the longest answer (default: 128)")
    add("--ignore-eos", action="store_true", help="make every answer that long")
    add(
        "--rounds",
        type=positive_int,
        metavar="N",
        help="how often everything is run (default: 3; serve: 1; update: 20)",
    )
    add("--concurrency", type=positive_int, default=1, metavar="N", help="requests at once (default: 1)")
    add("--decode-only", action="store_true", help="start those requests together, with their prompts already cached")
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
    add("--url", "--base-url", type=_named_url, action="append", default=[], metavar="[NAME=]URL",
        help="measure an OpenAI-compatible server; may be repeated")  # fmt: skip
    add("--url-model", metavar="NAME", help="the model to ask those servers for (default: the first that each lists)")
    add("--lora-modules", nargs="+", action="extend", default=[], metavar="NAME",
        help="adapters on those servers, taken in turn; under serve, the most popular comes first")  # fmt: skip
    add("--api-key", metavar="KEY", help="the key for those servers (default: OUTRIDER_API_KEY)")
    add("--only", nargs="+", metavar="NAME", help="leave out all contenders but these")
    add("--profile", action="store_true", help="split the steps' time, with the share of drafts and rejected rows")
    add("--output", type=Path, metavar="FILE", help="write every measurement here, as JSON")
    add("--plot", type=Path, metavar="FILE", help=f"draw the speeds here ({', '.join(PLOT_TYPES)})")
    add_serve_arguments(parser)
    add_option_flags(parser)
    parser.set_defaults(default_of=parser.get_default)


def _api_key(args: argparse.Namespace) -> str | None:
    key = (args.api_key or os.environ.get("OUTRIDER_API_KEY", "")).strip()  # A key read from a file ends in a newline.
    if args.url and not key.isprintable():
        raise ConfigError("the API key holds a control character")
    return key or None


def run(args: argparse.Namespace) -> int:
    args.suite = args.suite or ("serve" if args.request_rate else "speed")
    foreign = (*_UNUSED_FLAGS[args.suite], *(() if args.suite == "serve" else SERVE_FLAGS))
    unused = [name for name in foreign if getattr(args, name) != args.default_of(name)]
    if args.suite in ("families", "gap"):  # These suites have models and options of their own.
        unused += given_options(args)
    if unused:
        raise ConfigError(f"--suite {args.suite} does not use --{unused[0].replace('_', '-')}")
    if args.suite == "serve":
        _run_serve_suite(args)
    else:
        _run_engine_suite(args)
    return 0


def _run_serve_suite(args: argparse.Namespace) -> None:
    config = serve_config(args, read_cases(args.prompts or DEFAULT_PROMPTS, args.per_task, args.tasks), _api_key(args))
    check_serve_config(config)
    from ..bench.serve.run import run_serve_benchmark  # This import takes seconds, so the checks come first.

    run_serve_benchmark(config)


def _run_engine_suite(args: argparse.Namespace) -> None:
    config = BenchConfig(
        suite=args.suite,
        engine_options=with_own_drafts(with_default_models(given_options(args)), args.lora),
        variants=args.engine,
        draft_limits=args.limit,
        urls=args.url,
        url_model=args.url_model,
        lora_modules=args.lora_modules,
        api_key=_api_key(args),
        cases=read_cases(args.prompts or DEFAULT_PROMPTS, args.per_task or 1, args.tasks),
        max_tokens=args.max_tokens,
        ignore_eos=args.ignore_eos,
        rounds=args.rounds or (20 if args.suite == "update" else 3),
        concurrency=args.concurrency,
        decode_only=args.decode_only,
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
