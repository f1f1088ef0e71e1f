"""Checks the benchmark's arithmetic on timings whose results are known."""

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
