"""The settings of one benchmark, the engines that they call for, and the checks that run before any engine starts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ..core.errors import ConfigError
from ..core.options import FLAT_SPECULATIVE_OPTIONS, EngineOptions
from ..core.settings import unknown_name
from .workload import Case

PLOT_TYPES = (".png", ".svg", ".pdf")
CHAT_ENDPOINT = "/v1/chat/completions"
ENDPOINTS = (CHAT_ENDPOINT, "/v1/completions")
DEFAULT_TIMEOUT_S = 3600.0  # This is long because an overloaded server may queue a request for minutes.

NamedEngines = dict[str, dict[str, Any]]
"""Each engine's name in the benchmark, mapped to its keyword arguments for `LLM`."""


@dataclass(frozen=True, slots=True)
class ClientOptions:
    """The settings that all requests to servers share. Each has the name and meaning of its flag."""

    api_key: str | None = field(default=None, repr=False)
    endpoint: str = CHAT_ENDPOINT
    extra_body: dict[str, Any] = field(default_factory=dict)
    request_timeout: float = DEFAULT_TIMEOUT_S


@dataclass(frozen=True, slots=True, kw_only=True)
class BenchConfig:
    """The parsed flags of `outrider bench`. A field without a comment has the name and meaning of its flag."""

    suite: Literal["speed", "scaling", "start", "families", "perplexity", "gap", "update"]
    # These options configure the engine under test, and the other engines derive from it.
    engine_options: dict[str, Any]
    variants: list[tuple[str, dict[str, Any]]]  # Each --engine gives a name, and the options that differ.
    # Each --limit gives a name, and an engine with its num_speculative_tokens.
    draft_limits: list[tuple[str, tuple[str, int]]]
    urls: list[tuple[str, str]]  # Each --url gives a name, and a server's address.
    url_model: str | None
    lora_modules: list[str]
    api_key: str | None = field(repr=False)
    cases: list[Case]  # The flags --prompts, --tasks and --per-task select these prompts.
    max_tokens: int
    ignore_eos: bool
    rounds: int
    concurrency: int
    decode_only: bool
    lora: list[str]
    with_base: bool
    with_few: int | None
    memory: Path | None
    transformers: bool
    only: list[str] | None
    families: list[str]
    text: Path | None
    profile: bool
    output: Path | None
    plot: Path | None

    def includes(self, name: str) -> bool:
        """Returns False for a contender that --only leaves out."""
        return self.only is None or name in self.only


def has_suffix_memory(options: dict[str, Any]) -> bool:
    """Returns True if an engine with these options proposes tokens from its earlier answers."""
    return EngineOptions(**options).speculation.remembers


def select_engines(config: BenchConfig) -> NamedEngines:
    """Returns the engines to start: "plain" is the given engine without speculation, and "speculative" is with it."""
    if config.suite in ("families", "gap"):
        return {}
    given = dict(config.engine_options)
    if config.suite == "speed":
        given = {"max_num_seqs": config.concurrency, **given}
    if config.lora:
        given = {"enable_lora": True, "max_loras": config.with_few or len(config.lora), **given}

    def with_changes(changes: dict[str, Any]) -> dict[str, Any]:
        replaced = FLAT_SPECULATIVE_OPTIONS if "speculative_config" in changes else ()
        kept = {name: value for name, value in given.items() if name not in replaced}
        if isinstance(nested := kept.get("speculative_config"), dict):  # A short option replaces its key too.
            keys = {key for flat, key in FLAT_SPECULATIVE_OPTIONS.items() if flat in changes}
            kept["speculative_config"] = {key: value for key, value in nested.items() if key not in keys}
        return kept | changes

    no_own_drafts = {"max_drafts": 0} if config.lora else {}  # Otherwise the engine would advise turning them on.
    engines = [("plain", with_changes({"speculative_config": {"method": "none", **no_own_drafts}}))]
    if EngineOptions(**given).speculation.method != "none" and config.suite not in ("perplexity", "update"):
        engines.append(("speculative", given))
    engines += [(name, with_changes(changes)) for name, changes in config.variants]
    for _, options in engines:
        # The requests of such an engine share one cache salt, so a later round would find its prompts cached.
        if has_suffix_memory(options) and config.suite == "speed":
            options["enable_prefix_caching"] = False
    _check_names(config, [name for name, _ in engines])
    return {name: options for name, options in engines if config.includes(name)}


def _check_names(config: BenchConfig, engine_names: list[str]) -> None:
    names = engine_names + [name for name, _ in config.urls + config.draft_limits]
    names += ["base"] * config.with_base + ["few"] * bool(config.with_few) + ["transformers"] * config.transformers
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"two contenders are named {repeated[0]!r}")
    if unknown := [name for name in config.only or () if name not in names]:
        raise ConfigError(unknown_name("contender", unknown[0], names))


def check_config(config: BenchConfig, engines: NamedEngines) -> None:
    """Raises ConfigError for settings that conflict, so that a mistake does not show only after an hour's measuring."""
    if config.suite == "perplexity" and config.text is None:
        raise ConfigError("--suite perplexity needs --text")
    num_cases = len(config.cases)
    needs = {"--concurrency": config.concurrency, "--lora": config.with_few or len(config.lora)}
    for flag, needed in (needs | {"--lora-modules": len(config.lora_modules)}).items():
        if needed > num_cases:
            raise ConfigError(f"{flag} needs {needed} prompts, but there are {num_cases}; see --per-task and --prompts")
    for name, (engine, _) in config.draft_limits:
        if engine not in engines or has_suffix_memory(engines[engine]):
            raise ConfigError(f"--limit {name} needs a measured engine without a suffix memory, not {engine!r}")
    if config.memory is not None and not any(map(has_suffix_memory, engines.values())):
        raise ConfigError("--memory needs an engine with a suffix memory")
    if config.memory is not None and len(config.lora) > 1:
        raise ConfigError("--memory holds one adapter's answers, but --lora names several")
    if config.decode_only:
        uncached = [name for name, options in engines.items() if not EngineOptions(**options).enable_prefix_caching]
        if uncached := uncached + ["transformers"] * config.transformers:
            raise ConfigError(f"--decode-only needs a prefix cache, which {uncached[0]!r} runs without")
    _check_servers(config, engines)
    _check_baselines(config, engines)
    check_files(config.output, config.plot)


def check_files(output: Path | None, plot: Path | None) -> None:
    if plot is not None and plot.suffix.lower() not in PLOT_TYPES:
        raise ConfigError(f"--plot {plot} must end in one of {', '.join(PLOT_TYPES)}")
    if output is not None and plot is not None and output.resolve() == plot.resolve():
        raise ConfigError("--output and --plot name the same file")
    for path in filter(None, (output, plot)):
        _check_writable(path)


def check_urls(urls: list[tuple[str, str]]) -> None:
    for _, url in urls:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ConfigError(f"--url {url!r} is not an address such as http://127.0.0.1:8000")


def _check_servers(config: BenchConfig, engines: NamedEngines) -> None:
    """Checks that the servers will be asked for the same adapters as the engines run."""
    check_urls(config.urls)
    for flag, value in (("--url-model", config.url_model), ("--lora-modules", config.lora_modules)):
        if value and not config.urls:
            raise ConfigError(f"{flag} needs --url")
    if config.url_model and config.lora_modules:
        raise ConfigError("--url-model and --lora-modules both say which model to ask for; give one of them")
    num_names = len(config.lora_modules) or int(bool(config.url_model))
    if config.urls and config.lora and num_names != len(config.lora):
        raise ConfigError("with --url, --lora-modules must give the server's name for each adapter of --lora")
    if config.lora_modules and engines and not config.lora:
        raise ConfigError("--lora-modules needs the same adapters in --lora, unless --only leaves the engines out")


def _check_baselines(config: BenchConfig, engines: NamedEngines) -> None:
    if config.transformers and config.engine_options.get("load_format") == "dummy":
        raise ConfigError("--transformers runs the model's own weights, so it cannot be compared with dummy ones")
    if config.transformers and config.engine_options.get("hf_overrides"):
        raise ConfigError("--transformers runs the model's own config, so it cannot be compared under hf_overrides")
    if config.transformers and config.lora:
        raise ConfigError("--transformers runs the base model only, so it cannot be compared under --lora")
    if config.with_base and not config.lora:
        raise ConfigError("--with-base needs --lora")
    if config.with_few and config.with_few >= len(config.lora):
        raise ConfigError(f"--with-few {config.with_few} needs more adapters than that in --lora")
    if (config.with_base or config.with_few or config.transformers) and "plain" not in engines:
        raise ConfigError("--with-base, --with-few and --transformers are compared with plain, which --only leaves out")


def _check_writable(path: Path) -> None:
    try:
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write to {path}: {error.strerror}") from None
