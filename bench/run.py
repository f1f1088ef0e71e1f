"""Runs one benchmark suite, prints its tables, and writes its JSON file and its plot."""

from typing import Any

from . import report
from .config import BenchConfig, NamedEngines
from .families import measure_families
from .family_shapes import BASELINE, SHAPES
from .gap import measure_gaps
from .perplexity import measure_perplexity
from .scaling import measure_scaling
from .speed import measure_speed
from .start import measure_start
from .update import measure_updates, update_table


def run_benchmark(config: BenchConfig, engines: NamedEngines) -> None:
    content: dict[str, Any]
    if config.suite == "speed":
        content = measure_speed(config, engines)
        heading = [f"{len(config.cases)} prompts, {config.concurrency} at once, {config.rounds} rounds"]
        heading += [f"{name}: {description}" for name, description in content["settings"]["contenders"].items()]
        tables = "\n".join([*heading, "", report.speed_tables(content["summary"], config.profile)])
    elif config.suite == "scaling":
        content = {"summary": measure_scaling(engines)}
        tables = "\n\n".join(f"{name}\n\n{report.scaling_tables(own)}" for name, own in content["summary"].items())
    elif config.suite == "families":
        shapes = {name: SHAPES[name] for name in (BASELINE, *config.families)}
        content = {"configs": shapes, "summary": measure_families(config.families, config.rounds)}
        tables = report.families_table(content["summary"])
    elif config.suite == "gap":
        content = {"summary": measure_gaps()}
        tables = report.gap_table(content["summary"])
    elif config.suite == "update":
        content = {"summary": measure_updates(engines, config.rounds)}
        tables = update_table(content["summary"])
    elif config.suite == "perplexity":
        assert config.text is not None
        content = {"summary": measure_perplexity(engines, config.text)}
        tables = report.perplexity_table(content["summary"])
    else:
        content = {"summary": measure_start(engines, config.cases, config.rounds, config.max_tokens)}
        tables = report.start_table(content["summary"])

    print(report.processor(), tables, sep="\n")
    if config.output is not None:
        report.write_json(config.output, config.suite, {"engines": engines, **content})
    if config.plot is not None:
        from .plot import write_plot  # matplotlib is slow to import, and only a plot needs it.

        kinds = ["decode", "prefill"] if config.concurrency == 1 else ["total"]
        kinds = ["decode"] if config.decode_only else kinds
        title = f"{len(config.cases)} prompts, {config.concurrency} at once; {report.processor()}"
        under_test = [*engines, *(name for name, _ in config.draft_limits)]
        write_plot(config.plot, content["summary"]["speeds"], under_test, kinds, title)
