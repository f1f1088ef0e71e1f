"""The flags of `outrider bench --suite serve`, under the names of `vllm bench serve` where it has them."""

import argparse
import math
from collections.abc import Callable

from ..bench.config import CHAT_ENDPOINT, DEFAULT_TIMEOUT_S, ENDPOINTS, ClientOptions
from ..bench.serve.config import GOODPUT_METRICS, ServeConfig, Traffic
from ..bench.workload import Case, Limits
from ..core.errors import ConfigError
from ..core.options import EngineOptions
from .flags import given_options, json_object, positive_int

SERVE_FLAGS = (
    "request_rate", "burstiness", "num_prompts", "max_concurrency", "lora_zipf", "goodput", "attainment", "endpoint",
    "extra_body", "request_timeout",
)  # fmt: skip


def _number(description: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    """Returns an argument type for the numbers that pass a test."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan  # This fails every comparison.
        if not is_valid(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {description}")
        return value

    return parse


_positive_or_inf = _number("a positive number or inf", lambda value: value > 0)
_positive = _number("a positive number", lambda value: 0 < value < math.inf)
_exponent = _number("a number of at least 0", lambda value: 0 <= value < math.inf)
_share = _number("a share above 0 and at most 1", lambda value: 0 < value <= 1)


def _latency_limit(text: str) -> tuple[str, float]:
    metric, colon, ms = text.partition(":")
    if metric not in GOODPUT_METRICS or not colon:
        raise argparse.ArgumentTypeError(f"{text!r} is not METRIC:MS, with one of {', '.join(GOODPUT_METRICS)}")
    return metric, _positive(ms)


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serve suite", "--model names the served model, and --seed seeds the arrivals.")
    add = group.add_argument
    add("--request-rate", type=_positive_or_inf, nargs="+", action="extend", metavar="RATE",
        help="requests per second, a run for each; selects this suite (default: inf, all at once)")  # fmt: skip
    add("--burstiness", type=_positive_or_inf, default=1.0, metavar="SHAPE",
        help="of the gaps' gamma distribution: 1 is Poisson (default), less is burstier, inf is even")  # fmt: skip
    add("--num-prompts", type=positive_int, default=100, metavar="N", help="requests in each run (default: 100)")
    add("--max-concurrency", type=positive_int, metavar="N", help="requests in flight; the others' wait is latency")
    add("--lora-zipf", type=_exponent, metavar="S",
        help="the Nth of --lora-modules gets requests in proportion to 1/N^S (default: 1; 0 is uniform)")  # fmt: skip
    add("--goodput", type=_latency_limit, nargs="+", action="extend", default=[], metavar="METRIC:MS",
        help=f"the latency limits of a good request, on {', '.join(GOODPUT_METRICS)}")  # fmt: skip
    add("--attainment", type=_share, metavar="SHARE",
        help="a rate meets the limits if this share of its requests is good (default: 0.99)")  # fmt: skip
    add("--endpoint", choices=ENDPOINTS, default=CHAT_ENDPOINT, help=f"the route to call (default: {CHAT_ENDPOINT})")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="fields for every request; null removes one")
    add("--request-timeout", type=_positive, default=DEFAULT_TIMEOUT_S, metavar="SECONDS",
        help=f"a request that takes longer has failed (default: {DEFAULT_TIMEOUT_S:g})")  # fmt: skip


def serve_config(args: argparse.Namespace, cases: list[Case], api_key: str | None) -> ServeConfig:
    options = given_options(args)
    if unused := [name for name in options if name not in ("model", "seed")]:
        raise ConfigError(f"--suite serve starts no engine, so it does not use --{unused[0].replace('_', '-')}")
    model = options.get("model", args.url_model)
    if args.url_model not in (None, model):
        raise ConfigError("--model and --url-model name different models")
    if args.lora_zipf is not None and not args.lora_modules:
        raise ConfigError("--lora-zipf needs --lora-modules")
    if args.attainment is not None and not args.goodput:
        raise ConfigError("--attainment needs --goodput")
    if len(dict(args.goodput)) < len(args.goodput):
        raise ConfigError("--goodput gives one metric two limits")
    traffic = Traffic(
        cases=cases,
        num_prompts=args.num_prompts,
        burstiness=args.burstiness,
        lora_modules=args.lora_modules,
        lora_zipf=1.0 if args.lora_zipf is None else args.lora_zipf,
        seed=EngineOptions(model="unused", seed=options.get("seed")).seed or 0,  # The options class checks the seed.
    )
    return ServeConfig(
        urls=args.url,
        model=model,
        client=ClientOptions(api_key, args.endpoint, args.extra_body, args.request_timeout),
        traffic=traffic,
        limits=Limits(args.max_tokens, args.ignore_eos),
        rates=sorted(set(args.request_rate or [math.inf])),
        rounds=args.rounds or 1,
        max_concurrency=args.max_concurrency,
        goodput=dict(args.goodput),
        attainment=args.attainment or 0.99,
        output=args.output,
        plot=args.plot,
    )
