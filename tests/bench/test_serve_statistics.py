"""Checks the serve suite's arrivals and arithmetic, on timestamps that the tests supply."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from math import inf

import numpy as np
import pytest

from outrider.bench.openai_client import read_stream
from outrider.bench.serve.arrivals import draw_arrivals
from outrider.bench.serve.config import Traffic
from outrider.bench.serve.sending import RequestRecord
from outrider.bench.serve.summary import summarize_rate, summarize_server
from outrider.bench.workload import Case

CASES = [Case("task", str(number)) for number in range(5)]
TRAFFIC = Traffic(cases=CASES, num_prompts=10_000, burstiness=1, lora_modules=[], lora_zipf=1, seed=0)


def answered(arrival_s, chunk_times_s, num_tokens):
    times = {"arrival_s": arrival_s, "lag_s": 0, "end_s": chunk_times_s[-1], "chunk_times_s": chunk_times_s}
    return RequestRecord(model="m", case=0, num_tokens=num_tokens, num_prompt_tokens=10, **times)


def failed(end_s):
    return RequestRecord(model="m", case=0, arrival_s=0, lag_s=0, end_s=end_s, error="HTTP 429: full")


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (inf, 0)])
def test_the_gaps_have_the_given_rate_and_burstiness(burstiness, variation):
    gaps = np.diff([0, *(own.at_s for own in draw_arrivals(replace(TRAFFIC, burstiness=burstiness), 8, 0))])
    assert gaps.min() >= 0 and gaps.mean() == pytest.approx(1 / 8)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.05, abs=1e-6)


@pytest.mark.parametrize(("exponent", "weights"), [(1, [6, 3, 2]), (2, [36, 9, 4]), (0, [1, 1, 1])])
def test_the_adapters_follow_zipfs_law_and_the_prompts_are_used_evenly(exponent, weights):
    arrivals = draw_arrivals(replace(TRAFFIC, lora_modules=["a", "b", "c"], lora_zipf=exponent), 1, 0)
    counts = Counter(own.adapter for own in arrivals)
    assert [counts[name] / 10_000 for name in "abc"] == pytest.approx(np.divide(weights, sum(weights)), abs=0.015)
    assert Counter(own.case for own in arrivals) == dict.fromkeys(range(5), 2000)


def test_the_seed_and_the_round_decide_the_requests_and_the_rate_only_scales_their_times():
    traffic = replace(TRAFFIC, num_prompts=20, lora_modules=["a", "b"])
    arrivals = draw_arrivals(traffic, 1, 0)
    assert draw_arrivals(traffic, 4, 0) == [replace(own, at_s=own.at_s / 4) for own in arrivals]
    assert draw_arrivals(traffic, inf, 0) == [replace(own, at_s=0) for own in arrivals]
    assert draw_arrivals(replace(traffic, lora_modules=[]), 1, 0) == [replace(own, adapter=None) for own in arrivals]
    assert draw_arrivals(traffic, 1, 1) != arrivals != draw_arrivals(replace(traffic, seed=1), 1, 0)


def test_only_chunks_with_output_are_timed_and_the_tokens_are_the_servers_count():
    deltas = [{"role": "assistant", "content": ""}, {"reasoning": "hm"}, {"content": "three new tokens"}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    events.append({"choices": [], "usage": {"completion_tokens": 5, "prompt_tokens": 7}})

    async def lines():
        for event in events:
            yield b": keep-alive\r\n"
            yield b"data:" + json.dumps(event).encode() + b"\r\n"
        yield b"data: [DONE]\r\n"

    answer = asyncio.run(read_stream(lines(), iter([1.0, 2.0, 3.0, 4.0, 5.0]).__next__))
    assert (answer.chunk_times, answer.finished_at) == ([2.0, 3.0], 4.0)
    assert (answer.text, answer.num_tokens, answer.num_prompt_tokens) == ("three new tokens", 5, 7)


def test_a_chunk_of_several_tokens_lowers_the_time_per_token_but_not_the_gap():
    figures = summarize_rate([[answered(1.0, [1.5, 1.9, 2.3], 9)]], {})
    medians = [figures[f"{metric}_ms"]["median"] for metric in ("ttft", "itl", "tpot", "e2el")]
    assert medians == pytest.approx([500, 400, 100, 1300])
    assert (figures["tokens_per_chunk"], figures["attainment"]) == (3, None)


def test_percentiles_pool_the_rounds():
    records = [answered(0, [number / 1000], 1) for number in range(101)]
    figures = summarize_rate([records[:10], records[10:]], {"tpot": 1})
    assert figures["ttft_ms"] == pytest.approx({"mean": 50, "median": 50, "p99": 99})
    assert figures["duration_s"] == pytest.approx(0.009 + 0.1)
    assert (figures["tpot_ms"], figures["itl_ms"], figures["attainment"]) == (None, None, 1)


def test_a_failed_request_takes_time_and_misses_the_limits():
    slow_start, slow_tokens = answered(0, [3, 3.1], 2), answered(0, [1, 2], 2)
    figures = summarize_rate(
        [[answered(2, [3, 4], 21), slow_start, slow_tokens, failed(5)]], {"ttft": 1000, "tpot": 200}
    )
    assert (figures["completed"], figures["failed"], figures["errors"]) == (3, 1, {"HTTP 429: full": 1})
    assert (figures["request_throughput"], figures["output_throughput"]) == (3 / 5, 25 / 5)
    assert (figures["attainment"], figures["request_goodput"]) == (1 / 4, 1 / 5)


@pytest.mark.parametrize(
    ("num_failed", "highest"),
    [({1: 0, 2: 1, 4: 2}, 2), ({4: 0, 2: 2, 1: 0}, 1), ({1: 2, 2: 0}, None), ({1: 0, inf: 0}, 1)],
)
def test_the_highest_rate_is_the_last_before_the_first_miss(num_failed, highest):
    runs = {rate: [[failed(1)] * count + [answered(0, [1], 1)] * (100 - count)] for rate, count in num_failed.items()}
    assert summarize_server(runs, {"ttft": 1000}, 0.99)["highest_rate"] == highest
    assert summarize_server(runs, {}, 0.99)["highest_rate"] is None
