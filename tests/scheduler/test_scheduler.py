"""The real scheduler and policy, over the simulated workers of support/simulation.py."""

import random

import pytest

from outrider.scheduler.waiting import SLOT_PATIENCE
from support.simulation import ABORT, Simulation


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 240))])
def test_random_traffic_leaks_nothing_and_starves_no_one(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 4, 8])
    sim = Simulation(
        rng,
        k=rng.choice([1, 3, 9]),
        method=["draft_model", "mlp_speculator", "eagle3"][seed % 3],
        adaptive=seed % 2 == 1,
        overlap=seed % 5 < 2,
        block_size=block_size,
        num_blocks=rng.choice([48, 64, 200]) // block_size,
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=rng.choice([1, 5, 16, 64]),
        max_loras=rng.choice([1, 2]),
        enable_prefix_caching=rng.random() < 0.8,
    )
    sim.run_random_traffic()
    sim.drain()


@pytest.mark.parametrize("stream", ["A", None])
def test_an_endless_stream_cannot_starve_another_adapter(stream):
    sim = Simulation(random.Random(0), num_blocks=100, max_num_batched_tokens=64)
    sim.add([1, 2], 8, "A")
    waiting = sim.add([1, 2], 8, "B")
    for _ in range(SLOT_PATIENCE + 10):
        sim.add([1, 2], 8, stream)
        sim.step()
    assert sim.outputs[waiting, 0]
    sim.drain()


def test_a_half_prefilled_request_counts_against_the_adapter_limit():
    sim = Simulation(random.Random(0), num_blocks=100, max_loras=2, max_num_batched_tokens=12)
    sim.add([1] * 40, 8, "A")
    sim.step()
    late = {adapter: sim.add([2], 30, adapter) for adapter in ("B", "C", None)}
    while not sim.outputs[late[None], 0]:
        sim.step()
    assert sim.outputs[late["B"], 0] and not sim.outputs[late["C"], 0]
    sim.drain()
    assert sim.most_adapters == 2


def test_a_cancelled_requests_blocks_are_freed_only_when_its_step_completes():
    sim = Simulation(random.Random(0))
    request = sim.add([1] * 10, 8)
    sim.send_step()
    sim.record(sim.scheduler.end(request, ABORT))
    assert sim.scheduler.stats().kv_cache_usage == pytest.approx(3 / 12)
    sim.complete_step()
    assert sim.scheduler.stats().kv_cache_usage == 0 and sim.outputs[request, 0] == []


def test_with_two_plans_in_flight_it_is_still_the_last_in_the_order_that_is_preempted():
    sim = Simulation(random.Random(0), k=1, overlap=True, max_num_batched_tokens=64)
    sim.accuracy = 0
    sim.add([1] * 14, 30, priority=10)
    sim.add([2] * 14, 30)
    preempt, victims = sim.scheduler.preempt, []
    sim.scheduler.preempt = lambda sequence: victims.append(sequence.request.priority) or preempt(sequence)
    for _ in range(60):
        while len(sim.in_flight) < 2 and sim.send_step():
            pass
        if sim.in_flight:
            sim.complete_step()
    sim.drain()
    assert set(victims) == {10}


def test_the_idle_check_sees_a_leak():
    sim = Simulation(random.Random(0))
    sim.scheduler._draft_cache.pools.full.allocate()
    with pytest.raises(AssertionError, match=r"the draft pool still holds blocks \[0\]"):
        sim.scheduler.check_idle()
