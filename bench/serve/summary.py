"""Reduces the serve suite's records to throughput, latency percentiles and the highest rate within the limits."""

import math
from collections import Counter
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from .config import GOODPUT_METRICS
from .sending import RequestRecord

Runs = list[list[RequestRecord]]
"""One server's records at one rate, with a list for each round."""


def rate_label(rate: float) -> str:
    """Returns a rate as text, which JSON needs for keys and for infinity."""
    return f"{rate:.12g}"


def _percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    median, p99 = np.percentile(seconds, [50, 99]).tolist()
    return {"mean": 1000 * sum(seconds) / len(seconds), "median": 1000 * median, "p99": 1000 * p99}


def _latencies_s(record: RequestRecord) -> dict[str, float]:
    """Returns an answered request's latencies. One with a single token has no time per output token."""
    first_s = record.chunk_times_s[0]
    latencies = {"ttft": first_s - record.arrival_s, "e2el": record.end_s - record.arrival_s}
    if record.num_tokens > 1:
        latencies["tpot"] = (record.end_s - first_s) / (record.num_tokens - 1)
    return latencies


def summarize_rate(runs: Runs, goodput: dict[str, float]) -> dict[str, Any]:
    """Pools the rounds at one rate. A failed request adds to the time and misses every limit, but has no latencies."""
    records = [record for run in runs for record in run]
    answered = [record for record in records if record.error is None]
    duration_s = sum(max(record.end_s for record in run) for run in runs)
    latencies = [_latencies_s(record) for record in answered]
    samples = {metric: [own[metric] for own in latencies if metric in own] for metric in GOODPUT_METRICS}
    # A gap is not divided among the tokens of its chunk, since the reader waits for all of it.
    samples["itl"] = [after - before for record in answered for before, after in pairwise(record.chunk_times_s)]
    num_tokens = sum(record.num_tokens for record in answered)
    num_prompt_tokens = sum(record.num_prompt_tokens for record in answered)
    num_chunks = sum(len(record.chunk_times_s) for record in answered)
    num_good = sum(all(own.get(metric, 0) <= ms / 1000 for metric, ms in goodput.items()) for own in latencies)
    return {
        "completed": len(answered),
        "failed": len(records) - len(answered),
        "errors": dict(Counter(record.error for record in records if record.error is not None).most_common()),
        "duration_s": duration_s,
        "request_throughput": len(answered) / duration_s,
        "output_throughput": num_tokens / duration_s,
        "total_token_throughput": (num_tokens + num_prompt_tokens) / duration_s,
        "request_goodput": num_good / duration_s if goodput else None,
        "attainment": num_good / len(records) if goodput else None,
        **{f"{metric}_ms": _percentiles_ms(seconds) for metric, seconds in samples.items()},
        "tokens_per_chunk": num_tokens / num_chunks if num_chunks else None,
        "client_lag_ms": _percentiles_ms([record.lag_s for record in records]),
        "requests_by_model": dict(Counter(record.model for record in records).most_common()),
    }


def summarize_server(runs_by_rate: dict[float, Runs], goodput: dict[str, float], attainment: float) -> dict[str, Any]:
    """Returns one server's figures at each rate, and the highest rate at which it meets the limits.

    A rate counts only if all lower ones do, so that one lucky run cannot set it. An infinite rate is a single burst,
    which says nothing about what a server sustains.
    """
    by_rate = {rate: summarize_rate(runs_by_rate[rate], goodput) for rate in sorted(runs_by_rate)}
    judged = [rate for rate in by_rate if goodput and math.isfinite(rate)]
    met = takewhile(lambda rate: by_rate[rate]["attainment"] >= attainment, judged)
    return {"highest_rate": max(met, default=None), "rates": {rate_label(rate): own for rate, own in by_rate.items()}}
