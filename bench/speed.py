"""The speed suite. It starts every contender, gives them the same prompts, and compares their tokens per second."""

import asyncio
from contextlib import ExitStack
from dataclasses import asdict
from itertools import combinations
from typing import Any

from ..api.llm import LLM
from ..core.errors import ConfigError
from .config import BenchConfig, ClientOptions, NamedEngines, has_suffix_memory
from .contenders import Contender, TransformersContender, UrlContender
from .engine_contender import EngineContender
from .openai_client import OpenAIClient
from .rounds import run_rounds
from .summary import summarize
from .workload import EarlierRequest, Limits, read_memory


def measure_speed(config: BenchConfig, engines: NamedEngines) -> dict[str, Any]:
    """Returns the suite's part of the JSON file: the settings, every timed answer, and their summary."""
    limits = Limits(config.max_tokens, config.ignore_eos)
    memory = _read_memory(config)
    with ExitStack() as stack:
        llms = {name: stack.enter_context(LLM(**options)) for name, options in engines.items()}
        under_test = _engines_under_test(config, llms)
        for name, options in engines.items():
            if has_suffix_memory(options):
                memory = under_test[name].fill_in_answers(memory, limits)
                under_test[name].start_rounds_from(memory)
        baselines = _baselines(config, engines, llms)
        contenders: dict[str, Contender] = {**under_test, **baselines}
        results = asyncio.run(
            run_rounds(contenders, config.cases, config.rounds, limits, config.concurrency, config.decode_only)
        )

    if under_test:  # Each engine is compared with the first engine and with every baseline.
        first, *rest = under_test
        pairs = [(name, first) for name in rest] + [(name, baseline) for baseline in baselines for name in under_test]
    else:
        pairs = [(later, earlier) for earlier, later in combinations(baselines, 2)]
    descriptions = {name: contender.description for name, contender in contenders.items()}
    settings = {"contenders": descriptions, "lora": config.lora, "concurrency": config.concurrency, **asdict(limits)}
    settings |= {"lora_modules": config.lora_modules, "decode_only": config.decode_only}
    return {
        "settings": settings,
        "cases": [asdict(case) for case in config.cases],
        "rounds": {name: [asdict(result) for result in rounds] for name, rounds in results.items()},
        "summary": summarize(results, config.cases, pairs, config.concurrency, config.decode_only),
    }


def _read_memory(config: BenchConfig) -> list[EarlierRequest]:
    memory = read_memory(config.memory) if config.memory else []
    if repeated := {earlier.case.prompt for earlier in memory} & {case.prompt for case in config.cases}:
        raise ConfigError(f"--memory holds {len(repeated)} of the prompts to be measured")
    return memory


def _engines_under_test(config: BenchConfig, llms: dict[str, LLM]) -> dict[str, EngineContender]:
    """Returns a contender for each engine, and one for each --limit, which shares the engine that it names."""
    lora, cases, concurrency = config.lora, config.cases, config.concurrency
    contenders = {name: EngineContender(llm, lora, cases, concurrency) for name, llm in llms.items()}
    for name, (engine, limit) in config.draft_limits:
        if config.includes(name):
            contenders[name] = EngineContender(llms[engine], lora, cases, concurrency, limit)
    return contenders


def _baselines(config: BenchConfig, engines: NamedEngines, llms: dict[str, LLM]) -> dict[str, Contender]:
    """Returns what the engines are compared with: other servers, the plain engine with fewer adapters, transformers."""
    cases, concurrency = config.cases, config.concurrency
    models = [config.url_model] if config.url_model else config.lora_modules
    client_options = ClientOptions(config.api_key)
    baselines: dict[str, Contender] = {
        name: UrlContender(OpenAIClient(url, client_options), models, cases)
        for name, url in config.urls
        if config.includes(name)
    }
    if config.with_base and config.includes("base"):
        baselines["base"] = EngineContender(llms["plain"], [], cases, concurrency)
    if config.with_few and config.includes("few"):
        baselines["few"] = EngineContender(llms["plain"], config.lora[: config.with_few], cases, concurrency)
    if config.transformers and config.includes("transformers"):
        options = engines["plain"]
        llm = llms["plain"]
        baselines["transformers"] = TransformersContender(
            options["model"], options.get("revision"), llm.get_tokenizer(), llm.info.dtype, llm.info.device
        )
    return baselines
