"""Checks the engine's account of what speculation costs, on simulated workers whose true costs are known."""

import pytest

from support.machine import LENGTH, Machine


def all_steps(machine):
    stats = machine.engine.stats()
    return stats.decode_times + stats.prefill_times


@pytest.mark.parametrize("at_once", [1, 8])
def test_drafting_and_rejected_rows_explain_what_a_useless_draft_loses(at_once):
    plain = Machine(method="none")
    plain_s = plain.serve(8, at_once)
    machine = Machine(model="d", method="draft_model", adaptive=False, num_speculative_tokens=3)
    machine.serve(4, 1, max_proposal=0)  # A fixed policy does not calibrate, so the cost model learns from these.
    before = all_steps(machine)
    seconds = machine.serve(8, at_once, honesty=0)
    times = all_steps(machine) - before

    assert (times.total_s, times.num_tokens) == (pytest.approx(seconds), 8 * LENGTH)
    assert times.num_rejected_tokens == machine.engine.stats().speculation.num_draft_tokens > 0
    assert times.draft_s < times.drafting_s < times.draft_s + times.messages_s
    assert times.drafting_s + times.rejected_s == pytest.approx(seconds - plain_s, rel=0.15)
    assert (all_steps(plain).drafting_s, all_steps(plain).rejected_s) == (0, 0)


def test_a_prompt_that_is_read_in_chunks_counts_only_its_output_tokens():
    machine = Machine(method="none")
    machine.serve(16, 16)  # These prompts do not fit one step.
    assert machine.engine.stats().prefill_times.num_steps > 1 and all_steps(machine).num_tokens == 16 * LENGTH


def test_accepted_rows_are_not_counted_as_rejected():
    machine = Machine(model="d", method="draft_model", adaptive=False, num_speculative_tokens=3)
    machine.serve(2)
    counts = machine.engine.stats().speculation
    assert 0 < all_steps(machine).num_rejected_tokens == counts.num_draft_tokens - counts.num_accepted_tokens
