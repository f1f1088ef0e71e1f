"""Measure an engine configuration against itself without speculation, in interleaved rounds."""

import argparse
import asyncio
import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from ..core.options import FLAT_SPECULATIVE_OPTIONS, EngineOptions
from .flags import add_option_flags, given_options, positive_int, with_default_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help='JSON Lines with "prompt" and "task" (default: a built-in set)')
    add("--tasks", nargs="+", metavar="TASK", help="use only these tasks")
    add("--per-task", type=positive_int, default=1, metavar="N", help="prompts from each task (default: 1)")
    add("--max-tokens", type=positive_int, default=128, metavar="N", help="the longest answer (default: 128)")
    add("--rounds", type=positive_int, default=3, metavar="N", help="how often each prompt is run (default: 3)")
    add("--concurrency", type=positive_int, default=1, metavar="N", help="requests at once (default: 1)")
    add("--lora", metavar="PATH", help="a PEFT adapter for every request")
    add("--transformers", action="store_true", help="also measure transformers' generate")
    add("--url", action="append", default=[], help="also measure an OpenAI-compatible server; may be repeated")
    add("--url-model", metavar="NAME", help="the model to ask those servers for (default: the first that each lists)")
    add("--output", type=Path, metavar="FILE", help="write every measurement here, as JSON")
    add_option_flags(parser)


def _configurations(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    given = {"max_num_seqs": args.concurrency, **with_default_models(given_options(args))}
    if args.lora is not None:
        given = {"enable_lora": True, **given}
    plain = {name: value for name, value in given.items() if name not in FLAT_SPECULATIVE_OPTIONS}
    plain["speculative_config"] = {"method": "none"}
    return (
        {"plain": plain}
        if EngineOptions(**given).speculation.method == "none"
        else {"plain": plain, "speculative": given}
    )


def run(args: argparse.Namespace) -> int:
    from ..bench.workload import DEFAULT_PROMPTS, read_cases

    cases = read_cases(args.prompts or DEFAULT_PROMPTS, args.per_task, args.tasks)
    configurations = _configurations(args)
    if args.transformers and args.lora is not None:
        raise ConfigError("--transformers runs the base model only, so it cannot be compared under --lora")
    if args.url and args.lora is not None and args.url_model is None:
        raise ConfigError("under --lora, --url needs --url-model: the adapter's name on that server")
    if args.output is not None:
        try:
            args.output.open("a").close()  # now, rather than after an hour of measuring
        except OSError as error:
            raise ConfigError(f"cannot write to {args.output}: {error.strerror}") from None

    from ..bench import report
    from ..bench.contenders import Contender, EngineContender, TransformersContender, UrlContender
    from ..bench.rounds import run_rounds

    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(closing(EngineContender(options, args.lora, args.concurrency)))
            for name, options in configurations.items()
        }
        contenders: dict[str, Contender] = {**engines}
        baselines = {"speculative": "plain"}
        if args.transformers:
            options, info, tokenizer = configurations["plain"], engines["plain"].info, engines["plain"].tokenizer
            peer = TransformersContender(options["model"], options.get("revision"), tokenizer, info.dtype, info.device)
            contenders["transformers"], baselines["plain"] = stack.enter_context(closing(peer)), "transformers"
        for url in args.url:
            contenders[url], baselines[url] = UrlContender(url, args.url_model), list(engines)[-1]
        results = asyncio.run(run_rounds(contenders, cases, args.rounds, args.max_tokens, args.concurrency))

    summary = report.summarize(results, cases, baselines)
    descriptions = {name: contender.description for name, contender in contenders.items()}
    print(f"{report.processor()}; {len(cases)} prompts, {args.concurrency} at once, {args.rounds} rounds")
    print("\n".join(f"{name}: {description}" for name, description in descriptions.items()), end="\n\n")
    print(report.to_table(summary))
    if args.output is not None:
        settings = {"engines": configurations, "contenders": descriptions, "lora": args.lora}
        settings |= {"max_tokens": args.max_tokens, "concurrency": args.concurrency}
        args.output.write_text(json.dumps(report.to_json(settings, cases, results, summary), indent=1) + "\n")
    return 0
