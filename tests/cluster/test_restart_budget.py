"""`max_restarts` limits the restarts in a row that do no good."""

import pytest

from outrider.cluster.restart_budget import RestartBudget
from outrider.core.draft_spec import DraftSpec
from outrider.core.requests import Finish, Update
from outrider.core.stats import SourceStats, SpeculationStats

TOKEN = Update(0, 0, (5,))
DONE = Update(0, 0, (5,), finish=Finish("stop"))
FAILED = Update(0, 0, finish=Finish("error"))


@pytest.mark.parametrize(
    ("before", "last", "is_reset"),
    [
        ([], DONE, True),
        ([], Update(0, 0, finish=Finish("abort")), False),
        ([DONE], Update(0, 0, finish=Finish("error", param="structured_outputs")), False),
        ([DONE], FAILED, True),
        ([], FAILED, False),
        ([DONE, FAILED], FAILED, False),
        ([DONE, FAILED, TOKEN], FAILED, True),
    ],
)
def test_the_targets_count_is_reset_only_while_it_serves_tokens(before, last, is_reset):
    budget = RestartBudget(2, None)
    for update in before:
        budget.observe(update)
    assert [budget.take("target") for _ in range(3)] == [1, 2, None]
    budget.observe(last)
    assert budget.take("target") == (1 if is_reset else None)


@pytest.mark.parametrize(
    ("source", "is_back", "is_reset"),
    [("any_drafter", True, True), ("ngram", True, False), ("any_drafter", False, False)],
)
def test_the_drafts_count_is_reset_by_a_request_that_it_drafted_for_once_it_is_back(source, is_back, is_reset):
    budget = RestartBudget(1, DraftSpec(method="any_drafter", max_model_len=64, max_tokens=2))
    budget.on_loss("draft")
    budget.take("draft")
    if is_back:
        budget.on_recovery("draft")
    speculation = SpeculationStats(by_source={source: SourceStats(2, 1)})
    budget.observe(Update(0, 0, (5,), finish=Finish("stop"), speculation=speculation))
    assert budget.take("draft") == (1 if is_reset else None)


@pytest.mark.parametrize(("seconds_up", "is_reset"), [(60, False), (3600, True)])
def test_a_long_time_without_a_fault_resets_the_count(seconds_up, is_reset):
    now = 0.0
    budget = RestartBudget(1, None, clock=lambda: now)
    budget.take("target")
    now += 7200  # The time that a restart takes is not time without a fault.
    budget.on_recovery("target")
    now += seconds_up
    budget.on_loss("target")
    assert budget.take("target") == (1 if is_reset else None)


def test_a_loss_that_an_own_draft_may_have_caused_uses_none_of_the_budget():
    budget = RestartBudget(1, None)
    assert [budget.take("draft", is_own_drafts_fault=True) for _ in range(3)] == [1, 1, 1]
    assert [budget.take("draft") for _ in range(2)] == [1, None]
    assert RestartBudget(0, None).take("draft", is_own_drafts_fault=True) is None
