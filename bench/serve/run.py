"""Runs the serve suite, prints its tables, and writes its JSON file and its plot."""

import asyncio
import resource
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from tqdm.auto import tqdm

from ...core.errors import OutriderError
from ..openai_client import OpenAIClient
from ..report import write_json
from .arrivals import draw_arrivals
from .config import ServeConfig
from .report import serve_tables
from .sending import send_run, warm_up
from .summary import Runs, rate_label, summarize_server

_Results = dict[str, dict[float, Runs]]  # The keys are a server's name, and then a rate.


async def _measure(config: ServeConfig, results: _Results) -> None:
    """Gives the servers the same arrivals, one server at a time. Their order reverses at every turn.

    A turn enters `results` once every server has had it, so that they stay comparable after an interruption.
    """
    clients = {name: OpenAIClient(url, config.client) for name, url in config.urls}
    models = {name: await warm_up(client, config) for name, client in clients.items()}
    total = config.rounds * len(config.rates) * len(clients) * config.traffic.num_prompts
    with tqdm(total=total, unit="request") as bar:
        for number, (index, rate) in product(range(config.rounds), enumerate(config.rates)):
            arrivals = draw_arrivals(config.traffic, rate, number)
            turn = {}
            for name in reversed(clients) if (number + index) % 2 else clients:
                bar.set_description(f"Round {number + 1}, rate {rate_label(rate)}, {name}")
                turn[name] = await send_run(clients[name], models[name], arrivals, config, bar.update)
            for name, records in turn.items():
                results[name].setdefault(rate, []).append(records)


def _settings(config: ServeConfig) -> dict[str, Any]:
    """Returns the settings for the JSON file, which must not hold the API key."""
    traffic = {name: value for name, value in asdict(config.traffic).items() if name != "cases"}
    client = {name: value for name, value in asdict(config.client).items() if name != "api_key"}
    return {
        "urls": dict(config.urls),
        **client,
        **traffic,
        "burstiness": rate_label(config.traffic.burstiness),
        **asdict(config.limits),
        "max_concurrency": config.max_concurrency,
        "goodput": config.goodput,
        "attainment": config.attainment,
    }


def _report(config: ServeConfig, results: _Results) -> None:
    summary = {name: summarize_server(own, config.goodput, config.attainment) for name, own in results.items()}

    traffic = config.traffic
    counts = sorted({len(runs) * traffic.num_prompts for own in results.values() for runs in own.values()})
    title = f"{' or '.join(map(str, counts))} requests at each rate, burstiness {traffic.burstiness:g}"
    if len(traffic.lora_modules) > 1:
        title += f", over {len(traffic.lora_modules)} adapters with Zipf exponent {traffic.lora_zipf:g}"
    if config.output is not None:
        records = {
            name: {rate_label(rate): [list(map(asdict, run)) for run in runs] for rate, runs in own.items()}
            for name, own in results.items()
        }
        content = {"settings": _settings(config), "cases": list(map(asdict, traffic.cases)), "rounds": records}
        write_json(config.output, "serve", {"engines": {}, **content, "summary": summary})
    print(f"{title}. Latencies are median / p99.", serve_tables(summary, config), sep="\n\n")
    if config.plot is not None:
        from .plot import write_plot  # matplotlib is slow to import, and only a plot needs it.

        write_plot(config.plot, summary, config, title)


def run_serve_benchmark(config: ServeConfig) -> None:
    """Raises OutriderError if a server answered no request at all, but only after the results are written."""
    # Each request in flight holds a socket, and the usual limit of 1,024 would fail the rest.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results: _Results = {name: {} for name, _ in config.urls}
    try:
        asyncio.run(_measure(config, results))
    except KeyboardInterrupt:
        if finished := [rate for rate in config.rates if all(rate in own for own in results.values())]:
            print("The benchmark was interrupted. These are the runs that had finished.")
            _report(replace(config, rates=finished), results)
        raise
    _report(config, results)
    for name, own in results.items():
        if all(record.error is not None for runs in own.values() for run in runs for record in run):
            raise OutriderError(f"every request to {name} failed")
