"""The settings of the serve suite, and the checks that run before any request is sent."""

from dataclasses import dataclass
from pathlib import Path

from ...core.errors import ConfigError
from ..config import ClientOptions, check_files, check_urls
from ..workload import Case, Limits

GOODPUT_METRICS = ("ttft", "tpot", "e2el")
# The measurement depends on these fields of a request, so --extra-body may not change them.
_FIXED_FIELDS = ("model", "messages", "prompt", "stream", "n")


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """What decides the requests and their arrivals. A field without a comment has the name and meaning of its flag."""

    cases: list[Case]  # The flags --prompts, --tasks and --per-task select these prompts.
    num_prompts: int
    burstiness: float
    lora_modules: list[str]
    lora_zipf: float
    seed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ServeConfig:
    """The parsed flags of `outrider bench --suite serve`."""

    urls: list[tuple[str, str]]  # Each --url gives a name, and a server's address.
    model: str | None  # Without one, each server is asked for the first model that it lists.
    client: ClientOptions
    traffic: Traffic
    limits: Limits
    rates: list[float]  # These are requests per second, in rising order.
    rounds: int
    max_concurrency: int | None
    goodput: dict[str, float]  # Each metric has its limit in milliseconds.
    attainment: float
    output: Path | None
    plot: Path | None


def check_serve_config(config: ServeConfig) -> None:
    """Raises ConfigError for settings that cannot work."""
    if not config.urls:
        raise ConfigError("--suite serve needs --url, the address of a running server")
    check_urls(config.urls)
    for flag, names in (("--url", [name for name, _ in config.urls]), ("--lora-modules", config.traffic.lora_modules)):
        if len(set(names)) < len(names):
            raise ConfigError(f"{flag} names {max(names, key=names.count)!r} twice")
    if fixed := [key for key in _FIXED_FIELDS if key in config.client.extra_body]:
        raise ConfigError(f"--extra-body cannot set {fixed[0]!r}")
    check_files(config.output, config.plot)
