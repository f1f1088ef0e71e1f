"""Whether the draft works during verification, on simulated workers."""

import pytest

from support.machine import GPU, Machine

ONE_CORE = {"weights_s": 0.22, "row_s": 0.037, "call_s": 0.0002, "draft_pass_s": 0.009, "draft_row_s": 0.003}
CHEAP_CARD = {**GPU, "row_s": 0.00012, "call_s": 0.0001, "draft_pass_s": 0.001, "draft_row_s": 0.00003}

LONG_CONTEXTS = {**CHEAP_CARD, "row_s": 0.00003, "cached_token_s": 0.000006, "draft_row_s": 0.00008}


def seconds(clock, at_once, contention=0.02):
    machines = {mode: Machine(clock, contention=contention, model="d", overlap=mode) for mode in (True, False, "auto")}
    return {mode: machine.serve(max(8, 2 * at_once), at_once) for mode, machine in machines.items()}


@pytest.mark.parametrize(
    ("clock", "at_once", "contention", "winner"),
    [
        (ONE_CORE, 1, 0.02, True),
        (ONE_CORE, 4, 0.02, False),  # Microbatches read the weights twice.
        (CHEAP_CARD, 1, 0.02, True),
        (CHEAP_CARD, 1, 0.9, False),  # The two workers slow each other down.
        (CHEAP_CARD, 4, 0.02, False),
        pytest.param(LONG_CONTEXTS, 32, 0.02, True, marks=pytest.mark.slow),
    ],
)
def test_the_policy_matches_the_better_choice(clock, at_once, contention, winner):
    taken = seconds(clock, at_once, contention)
    assert taken[winner] < 0.98 * taken[not winner] and taken["auto"] < 1.03 * taken[winner]


@pytest.mark.parametrize(("options", "settings"), [({}, {"max_proposal": 0}), ({"disable_by_batch_size": 2}, {})])
def test_a_batch_that_may_not_draft_is_not_split(options, settings):
    machine = Machine(LONG_CONTEXTS, contention=0.02, model="d", **options)
    assert machine.serve(32, 32, **settings) < 1.03 * Machine(LONG_CONTEXTS, method="none").serve(32, 32)


def test_a_draft_that_shares_the_targets_device_never_overlaps():
    machine = Machine(CHEAP_CARD, model="d")
    machine.serve(2)
    assert machine.engine.stats().decode_times.overlapped_s == 0


@pytest.mark.parametrize("at_once", [1, 6])
def test_the_parts_of_the_steps_add_up_to_their_time(at_once):
    machine = Machine(CHEAP_CARD, contention=0, model="d", overlap=True)
    taken = machine.serve(at_once, at_once)
    times = machine.engine.stats().decode_times
    assert 0.7 * taken < times.total_s < taken and 0.3 * times.draft_s < times.overlapped_s < 1.2 * times.draft_s
