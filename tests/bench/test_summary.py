"""Checks the benchmark's arithmetic on timings whose results are known."""

from dataclasses import replace

import pytest

from outrider.bench.contenders import TimedAnswer
from outrider.bench.report import speed_tables
from outrider.bench.rounds import Round
from outrider.bench.summary import summarize
from outrider.bench.workload import Case
from outrider.core.stats import StepTimes


def test_rates_leave_out_the_first_token_and_ratios_are_taken_round_by_round():
    def rounds(text, decode_times):
        times = StepTimes(10, 10, 25, draft_s=0.2, target_s=0.7, scheduler_s=0.02, messages_s=0.08)
        short = TimedAnswer(text, 1, 1.0, 0, 10)
        return [Round([TimedAnswer("same", 11, 1.0, s, 30), short], s + 2, times) for s in decode_times]

    results = {"plain": rounds("x", [2.0, 4.0, 10.0]), "fast": rounds("y", [1.0, 4.0, 2.0])}
    summary = summarize(results, [Case("long", ""), Case("short", "")], [("fast", "plain")], concurrency=1)
    plain = summary["speeds"]["plain"]
    ratios = summary["ratios"]["fast / plain"]
    assert plain["decode_tokens_per_s"] == {"median": 2.5, "min": 1.0, "max": 5.0}
    assert (plain["total_tokens_per_s"]["median"], plain["prefill_tokens_per_s"]["median"]) == (2.0, 20.0)
    assert plain["by_task"]["long"]["total_tokens_per_s"]["median"] == 11 / 5
    assert ratios["decode"] == pytest.approx({"median": 2.0, "min": 1.0, "max": 5.0})
    assert ratios["by_task"]["short"]["decode"] is None
    assert (ratios["same_text"], ratios["by_task"]["short"]["same_text"]) == (0.5, 0)
    parts = {"draft": 20, "target": 70, "scheduler": 2, "messages": 8, "step": 100, "requests": 1, "tokens": 2.5}
    assert summary["step_ms"]["fast"] == pytest.approx({**parts, "overlapped": 0, "drafting": 0, "rejected": 0})
    tables = speed_tables(summary, with_profile=True)
    assert "2.00 (1.00 to 5.00)" in tables and "10.0%" in tables


def test_the_shares_of_drafting_and_rejected_rows_are_given_with_and_without_the_steps_that_read_prompts():
    decoding = StepTimes(10, 10, 10, draft_s=0.1, target_s=0.8, messages_s=0.1, drafting_s=0.15, rejected_s=0.05)
    prefill = replace(decoding, num_steps=2, target_s=2.8, rejected_s=0, num_rejected_tokens=3)
    results = {"useless": [Round([TimedAnswer("", 11, 1.0, 1.0, 30)], 4.0, decoding, prefill)] * 2}
    summary = summarize(results, [Case("task", "")], [], concurrency=1)
    shares = summary["speculation_shares"]["useless"]
    assert [shares["decoding"][part] for part in ("drafting", "rejected", "both")] == pytest.approx([0.15, 0.05, 0.2])
    assert [shares["all"][part] for part in ("steps", "rejected_tokens", "both")] == pytest.approx([24, 6, 0.0875])
    assert "8.75%" in speed_tables(summary, with_profile=True)
