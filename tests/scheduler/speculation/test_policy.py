"""The policy's choices, on simulated workers."""

import pytest

from support.machine import GPU, LENGTH, PROMPT, Machine


def fixed(k):
    return {"method": "draft_model", "model": "d", "adaptive": False, "num_speculative_tokens": k} if k else NONE


NONE = {"method": "none"}


@pytest.mark.parametrize(
    ("clock", "at_once"), [(None, 1), (None, 4), (None, 8), (GPU, 1), pytest.param(GPU, 32, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("honesty", [1.0, 0.6, 0.0])
def test_the_policy_keeps_up_with_the_best_fixed_length(clock, at_once, honesty):
    count = max(8, 2 * at_once)
    best = min(Machine(clock, **fixed(k)).serve(count, at_once, honesty) for k in (0, 1, 3, 6))
    assert Machine(clock, model="d").serve(count, at_once, honesty) < 1.03 * best


@pytest.mark.parametrize("drafter", ["draft_model", "eagle3"])
def test_under_load_the_draft_reads_no_prompt_and_it_returns_when_the_load_has_gone(drafter):
    machine = Machine(drafter=drafter, model="d")
    machine.serve(2)
    machine.serve(32, at_once=32)
    assert machine.num_drafted_rows < 4 * PROMPT
    before = machine.engine.stats().speculation.num_accepted_tokens
    machine.serve(1)
    assert machine.engine.stats().speculation.num_accepted_tokens - before > LENGTH / 3


@pytest.mark.parametrize("drafter", ["draft_model", "mlp_speculator", "eagle3"])
def test_a_useless_draft_is_only_probed_and_comes_back_when_it_is_right_again(drafter):
    machine = Machine(drafter=drafter, model="d")
    machine.serve(3, honesty=0)
    assert machine.serve(20, honesty=0) < 1.009 * Machine(**NONE).serve(20)
    assert 0 < len(machine.draft_calls) < 20 * LENGTH / 5
    machine.serve(10)
    assert machine.serve(4) < 0.65 * Machine(**NONE).serve(4)


def test_a_burst_speculates_as_much_after_lone_requests_as_after_other_bursts():
    def num_accepted_in_a_burst(at_once_before):
        machine = Machine({"row_s": 0.007, "draft_row_s": 0.0005}, model="d")
        machine.serve(8, at_once_before)
        before = machine.engine.stats().speculation.num_accepted_tokens
        machine.serve(8, at_once=8)
        return machine.engine.stats().speculation.num_accepted_tokens - before

    assert num_accepted_in_a_burst(1) > 0.95 * num_accepted_in_a_burst(8) > LENGTH


def test_a_draft_that_underrates_itself_still_drafts_far():
    modest, honest = (Machine(GPU, model="d").serve(8, modesty=modesty) for modesty in (0.2, 1.0))
    assert modest < 1.1 * honest


def test_each_adapter_has_its_own_acceptance_statistics():
    machine = Machine(model="d")
    for _ in range(4):
        machine.serve(1, adapter="near")
        machine.serve(1, adapter="far", honesty=0)
    machine.serve(1, adapter="far", honesty=0)
    assert len(machine.draft_calls) < LENGTH / 4
    machine.serve(1, adapter="near")
    assert len(machine.draft_calls) > LENGTH / 4
    by_adapter = machine.engine.stats().speculation_by_adapter
    assert by_adapter["far"].acceptance_rate == 0 and by_adapter["near"].acceptance_rate > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy", "policy-v{}"])
def test_a_new_version_of_an_adapter_goes_on_from_its_acceptance_statistics(name):
    machine = Machine(model="d")
    for version in range(4):
        machine.serve(1, adapter="near")
        machine.serve(1, adapter=f"digest {version}", adapter_name=name.format(version), honesty=0)
    assert len(machine.draft_calls) < 10


def test_a_good_prediction_spares_the_draft_and_a_wrong_one_is_left_alone():
    machine = Machine(model="d")
    machine.serve(2, predict=lambda answer: (*answer[2:40], 1, *answer[41:]))
    assert not machine.draft_calls
    assert machine.engine.stats().speculation.of_source("prediction").num_accepted_tokens > 1.5 * LENGTH

    wrong = Machine(model="d")
    assert wrong.serve(4, predict=lambda answer: answer[::-1]) < 1.12 * Machine(model="d").serve(4)
    assert wrong.engine.stats().speculation.of_source("draft_model").num_accepted_tokens > LENGTH


def test_the_draft_does_not_run_while_a_lookup_is_sure_of_the_text():
    machine = Machine(model="d", suffix_memory=True)
    machine.serve(1)
    num_first_calls = len(machine.draft_calls)
    machine.serve(1, repeat=1)
    assert len(machine.draft_calls) < num_first_calls / 4
    assert machine.engine.stats().speculation.of_source("suffix").num_accepted_tokens > 0.7 * LENGTH


@pytest.mark.parametrize("limit", [0, 2])
def test_a_request_can_lower_its_limit(limit):
    machine = Machine(model="d")
    machine.serve(2, predict=lambda answer: answer[:40], max_proposal=limit)
    assert len(machine.engine.stats().speculation.num_accepted_tokens_per_pos) == limit
    assert bool(machine.draft_calls) == bool(limit)


def test_an_overconfident_draft_is_told_to_discount_its_confidences():
    def exponent(honesty):
        machine = Machine(model="d")
        machine.serve(6, honesty=honesty)
        return [item for items in machine.draft_calls for item in items if item.early_exit][-1].early_exit.exponent

    assert exponent(1.0) < 1.2 and 1.4 < exponent(0.75) <= 2
