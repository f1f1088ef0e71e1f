import pytest

from outrider.bench.contenders import Answer
from outrider.bench.report import summarize, to_table
from outrider.bench.rounds import Round
from outrider.bench.workload import Case


def test_rates_leave_out_the_first_token_and_ratios_are_taken_round_by_round():
    def rounds(text, decode_times):
        return [Round([Answer("same", 11, 1.0, s), Answer(text, 1, 1.0, 0.0)], wall_s=s + 2) for s in decode_times]

    results = {"plain": rounds("x", [2.0, 4.0, 10.0]), "fast": rounds("y", [1.0, 4.0, 2.0])}
    summary = summarize(results, [Case("long", ""), Case("short", "")], {"fast": "plain"})
    assert summary["plain"]["decode_tokens_per_s"] == {"median": 2.5, "min": 1.0, "max": 5.0}
    assert summary["plain"]["total_tokens_per_s"]["median"] == 2.0
    against = summary["fast"]["against"]
    assert against["decode"] == pytest.approx({"median": 2.0, "min": 1.0, "max": 5.0})
    assert against["decode_by_task"]["short"] is None and against["same_text"] == 0.5
    assert "2.00x (1.00 to 5.00)" in to_table(summary)
