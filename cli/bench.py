"""Measure engine configurations and OpenAI-compatible servers against each other, in interleaved rounds."""

import argparse
import asyncio
import re
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bench.workload import DEFAULT_PROMPTS, Case, Limits, read_cases, read_memory
from ..core.errors import ConfigError
from ..core.options import FLAT_SPECULATIVE_OPTIONS, EngineOptions
from ..core.settings import unknown_name
from .flags import add_option_flags, given_options, json_object, positive_int, with_default_models

if TYPE_CHECKING:
    from ..bench.contenders import Contender

_Configurations = dict[str, dict[str, Any]]
_Contenders = dict[str, "Contender"]
_Findings = tuple[str, dict[str, Any]]  # the tables to print, and the content of the JSON file

_SPEED_FLAGS = (
    "concurrency", "lora", "with_base", "with_few", "ignore_eos", "transformers", "url", "url_model", "plot", "memory",
    "limit",
)  # fmt: skip
_UNUSED_FLAGS = {
    "speed": (),
    "scaling": (*_SPEED_FLAGS, "prompts", "tasks", "per_task", "max_tokens", "rounds"),
    "start": (*_SPEED_FLAGS, "profile"),
}
_PLOT_TYPES = (".png", ".svg", ".pdf")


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
        help="speed (default); scaling: step time by batch, context and queue; start: time and memory")  # fmt: skip
    add("--prompts", type=Path, metavar="FILE", help='JSON Lines with "prompt" and "task" (default: a built-in set)')
    add("--tasks", nargs="+", metavar="TASK", help="use only these tasks")
    add("--per-task", type=positive_int, default=1, metavar="N", help="prompts from each task (default: 1)")
    add("--max-tokens", type=positive_int, default=128, metavar="N", help="the longest answer (default: 128)")
    add("--ignore-eos", action="store_true", help="make every answer that long")
    add("--rounds", type=positive_int, default=3, metavar="N", help="how often each prompt is run (default: 3)")
    add("--concurrency", type=positive_int, default=1, metavar="N", help="requests at once (default: 1)")
    add("--lora", nargs="+", default=[], metavar="PATH", help="PEFT adapters, which the prompts take in turn")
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
    add("--plot", type=Path, metavar="FILE", help=f"draw the speeds here ({', '.join(_PLOT_TYPES)})")
    add_option_flags(parser)
    parser.set_defaults(default_of=parser.get_default)


def _configurations(args: argparse.Namespace) -> _Configurations:
    """The engines to measure, by name. "plain" is the given one without speculation."""
    given = with_default_models(given_options(args))
    if args.suite == "speed":
        given = {"max_num_seqs": args.concurrency, **given}
    if args.transformers and given.get("load_format") == "dummy":
        raise ConfigError("--transformers runs the model's own weights, so it cannot be compared with dummy ones")
    if args.lora:
        given = {"enable_lora": True, "max_loras": args.with_few or len(args.lora), **given}

    def changed(changes: dict[str, Any]) -> dict[str, Any]:
        replaced = FLAT_SPECULATIVE_OPTIONS if "speculative_config" in changes else ()
        return {name: value for name, value in given.items() if name not in replaced} | changes

    engines = [("plain", changed({"speculative_config": {"method": "none"}}))]
    if EngineOptions(**given).speculation.method != "none":
        engines.append(("speculative", given))
    engines += [(name, changed(changes)) for name, changes in args.engine]
    for _, options in engines:
        if _remembers(options) and args.suite == "speed":  # its requests share a salt
            options["enable_prefix_caching"] = False

    names = [name for name, _ in engines + args.url + args.limit]
    names += ["base"] * args.with_base + ["few"] * bool(args.with_few) + ["transformers"] * args.transformers
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"two contenders are named {repeated[0]!r}")
    if unknown := [name for name in args.only or () if name not in names]:
        raise ConfigError(unknown_name("contender", unknown[0], names))
    return {name: options for name, options in engines if _wanted(args, name)}


def _remembers(options: dict[str, Any]) -> bool:
    return EngineOptions(**options).speculation.remembers


def _wanted(args: argparse.Namespace, name: str) -> bool:
    return args.only is None or name in args.only


def _check(args: argparse.Namespace, configurations: _Configurations, cases: list[Case]) -> None:
    """Now, rather than after an hour of measuring."""
    if unused := [name for name in _UNUSED_FLAGS[args.suite] if getattr(args, name) != args.default_of(name)]:
        raise ConfigError(f"--suite {args.suite} does not use --{unused[0].replace('_', '-')}")
    for flag, needed in (("--concurrency", args.concurrency), ("--lora", args.with_few or len(args.lora))):
        if needed > len(cases):
            raise ConfigError(
                f"{flag} needs {needed} prompts, but there are {len(cases)}; see --per-task and --prompts"
            )
    for name, (engine, _) in args.limit:
        if engine not in configurations or _remembers(configurations[engine]):
            raise ConfigError(f"--limit {name} needs a measured engine without a suffix memory, not {engine!r}")
    if args.memory is not None and not any(map(_remembers, configurations.values())):
        raise ConfigError("--memory needs an engine with a suffix memory")
    if args.memory is not None and len(args.lora) > 1:
        raise ConfigError("--memory holds one adapter's answers, but --lora names several")
    if args.url_model and not args.url:
        raise ConfigError("--url-model needs --url")
    if args.transformers and args.lora:
        raise ConfigError("--transformers runs the base model only, so it cannot be compared under --lora")
    if args.url and args.lora and (args.url_model is None or len(args.lora) > 1):
        raise ConfigError("with --url, --lora takes one adapter, and --url-model gives its name on that server")
    if args.with_base and not args.lora:
        raise ConfigError("--with-base needs --lora")
    if args.with_few and args.with_few >= len(args.lora):
        raise ConfigError(f"--with-few {args.with_few} needs more adapters than that in --lora")
    if (args.with_base or args.with_few or args.transformers) and "plain" not in configurations:
        raise ConfigError(
            "--with-base, --with-few and --transformers are measured beside plain, which --only leaves out"
        )
    if args.plot is not None and args.plot.suffix.lower() not in _PLOT_TYPES:
        raise ConfigError(f"--plot {args.plot} must end in one of {', '.join(_PLOT_TYPES)}")
    for path in filter(None, (args.output, args.plot)):
        _check_writable(path)


def _check_writable(path: Path) -> None:
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}") from None


def _contenders(
    args: argparse.Namespace, configurations: _Configurations, cases: list[Case], limits: Limits, stack: ExitStack
) -> tuple[_Contenders, _Contenders]:
    """Starts the engines, on the stack. Returns those under test, and the others that each is measured against."""
    from ..api.llm import LLM
    from ..bench.contenders import TransformersContender, UrlContender
    from ..bench.engine_contender import EngineContender

    memory = read_memory(args.memory) if args.memory else []
    if repeated := {earlier.case.prompt for earlier in memory} & {case.prompt for case in cases}:
        raise ConfigError(f"--memory holds {len(repeated)} of the prompts to be measured")
    llms = {name: stack.enter_context(LLM(**options)) for name, options in configurations.items()}
    ours = {name: EngineContender(llm, args.lora, cases, args.concurrency) for name, llm in llms.items()}
    for name, (engine, limit) in args.limit:
        if _wanted(args, name):
            ours[name] = EngineContender(llms[engine], args.lora, cases, args.concurrency, limit)
    for name in (name for name, options in configurations.items() if _remembers(options)):
        memory = ours[name].complete(memory, limits)
        ours[name].start_rounds_from(memory)

    others: _Contenders = {name: UrlContender(url, args.url_model) for name, url in args.url if _wanted(args, name)}
    if args.with_base and _wanted(args, "base"):
        others["base"] = EngineContender(llms["plain"], [], cases, args.concurrency)
    if args.with_few and _wanted(args, "few"):
        others["few"] = EngineContender(llms["plain"], args.lora[: args.with_few], cases, args.concurrency)
    if args.transformers and _wanted(args, "transformers"):
        plain, info = configurations["plain"], llms["plain"].info
        others["transformers"] = TransformersContender(
            plain["model"], plain.get("revision"), llms["plain"].get_tokenizer(), info.dtype, info.device
        )
    return {**ours}, others


def _speed(args: argparse.Namespace, configurations: _Configurations, cases: list[Case]) -> _Findings:
    from ..bench.report import speed_tables
    from ..bench.rounds import run_rounds
    from ..bench.summary import summarize

    limits = Limits(args.max_tokens, args.ignore_eos)
    with ExitStack() as stack:
        ours, others = _contenders(args, configurations, cases, limits, stack)
        contenders = ours | others
        results = asyncio.run(run_rounds(contenders, cases, args.rounds, limits, args.concurrency))

    first, *rest = ours or others
    pairs = [(name, first) for name in rest] + [(name, other) for other in others for name in ours]
    summary = summarize(results, cases, pairs, args.concurrency)
    descriptions = {name: contender.description for name, contender in contenders.items()}
    heading = [f"{len(cases)} prompts, {args.concurrency} at once, {args.rounds} rounds"]
    heading += [f"{name}: {description}" for name, description in descriptions.items()]
    return "\n".join([*heading, "", speed_tables(summary, args.profile)]), {
        "settings": {"contenders": descriptions, "lora": args.lora, "concurrency": args.concurrency, **asdict(limits)},
        "cases": [asdict(case) for case in cases],
        "rounds": {name: [asdict(result) for result in rounds] for name, rounds in results.items()},
        "summary": summary,
    }


def _scaling(_: argparse.Namespace, configurations: _Configurations, __: list[Case]) -> _Findings:
    from ..api.llm import LLM
    from ..bench.report import scaling_tables
    from ..bench.scaling import measure_scaling

    summary = {}
    for name, options in configurations.items():
        with LLM(**options) as llm:
            summary[name] = measure_scaling(llm)
    return "\n\n".join(f"{name}\n\n{scaling_tables(own)}" for name, own in summary.items()), {"summary": summary}


def _start(args: argparse.Namespace, configurations: _Configurations, cases: list[Case]) -> _Findings:
    from ..bench.report import start_table
    from ..bench.start import measure_start

    summary = measure_start(configurations, cases, args.rounds, args.max_tokens)
    return start_table(summary), {"summary": summary}


def run(args: argparse.Namespace) -> int:
    cases = read_cases(args.prompts or DEFAULT_PROMPTS, args.per_task, args.tasks)
    configurations = _configurations(args)
    _check(args, configurations, cases)
    tables, content = {"speed": _speed, "scaling": _scaling, "start": _start}[args.suite](args, configurations, cases)

    from ..bench import report

    print(report.processor(), tables, sep="\n")
    if args.output is not None:
        report.write_json(args.output, args.suite, {"engines": configurations, **content})
    if args.plot is not None:
        from ..bench.plot import write_plot

        kinds = ["decode", "prefill"] if args.concurrency == 1 else ["total"]
        title = f"{len(cases)} prompts, {args.concurrency} at once; {report.processor()}"
        ours = [*configurations, *(name for name, _ in args.limit)]
        write_plot(args.plot, content["summary"]["speeds"], ours, kinds, title)
    return 0
