"""How much of a prompt is computed again for its samples, its copies and its activated LoRAs, on simulated workers."""

import random

import pytest

from outrider.core.cache_layout import CacheLayout
from support.simulation import ABORT, Simulation

LAYOUTS = {
    "full": CacheLayout(full_bytes=1),
    "window": CacheLayout(1, 1, window=6),
    "state": CacheLayout(full_bytes=1, state_bytes=1),
    "both": CacheLayout(1, 1, window=3, state_bytes=1),
}
TEXT = random.Random(0).choices((0, 2), k=30)  # It holds no invocation, since both of those have the token 1.
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def roomy(layout="full", method="draft_model", **changes):
    """Returns a simulation with blocks of 4 tokens, whose pools are large unless `changes` say otherwise."""
    settings = {"num_blocks": 400, "max_num_seqs": 8, "max_num_batched_tokens": 64, **changes}
    draft_layout = LAYOUTS[layout if method == "draft_model" else "full"]
    return Simulation(random.Random(0), method=method, layout=LAYOUTS[layout], draft_layout=draft_layout, **settings)


def computed(sim):
    """Runs to the end, and returns how many prompt tokens the target has computed on the way."""
    before = sim.scheduler.stats().num_computed_prompt_tokens
    sim.drain()
    return sim.scheduler.stats().num_computed_prompt_tokens - before


@each_layout
@pytest.mark.parametrize("method", ["draft_model", "mlp_speculator", "eagle3"])
@pytest.mark.parametrize(
    "settings", [{}, {"enable_prefix_caching": False}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 5}], ids=str
)
def test_each_further_sample_computes_only_the_prompts_last_token(layout, method, settings):
    for length in (1, 3, 4, 5, 18):
        sim = roomy(layout, method, **settings)
        sim.add(TEXT[:length], 6, n=8)
        assert computed(sim) == length + 7, length


@each_layout
def test_the_draft_reads_the_prompt_once_too(layout):
    sim = roomy(layout)
    read = sim.read
    starts = []
    sim.read = lambda item: starts.append(item.chunk.start) or read(item)
    sim.add(TEXT[:19], 6, n=8)
    sim.drain()
    assert starts.count(18) == 7 and sum(start < 18 for start in starts) <= 2


def test_without_prefix_caching_requests_share_nothing():
    sim = roomy(enable_prefix_caching=False)
    for _ in range(2):
        sim.add(TEXT[:18], 6, n=2)
    assert computed(sim) == 2 * 19


def test_the_samples_share_the_prompt_again_after_a_lost_target():
    sim = roomy()
    sim.add(TEXT[:18], 20, n=8)
    for _ in range(3):
        sim.step()
    sim.scheduler.new_epoch()
    sim.replace_workers()
    assert 18 <= computed(sim) <= 18 + 7


def test_a_pool_without_room_for_the_copy_shares_the_whole_blocks():
    sim = roomy(num_blocks=5, max_model_len=20)
    sim.add(TEXT[:19], 1, n=3)
    assert computed(sim) == 19 + 2 * 3


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_copies_of_a_prompt_that_arrive_together_share_its_whole_blocks(method):
    sim = roomy(method=method, max_num_batched_tokens=200)
    for prompt in (TEXT[:18], [1] * 18):
        for _ in range(4):
            sim.add(prompt, 6)
    assert computed(sim) == 2 * (18 + 3 * 2)


def test_a_copy_keeps_its_place_in_the_batch_and_goes_on_if_the_original_is_cancelled():
    sim = roomy(max_num_seqs=2)
    original, copy, later = (sim.add(prompt, 6) for prompt in (TEXT[:18], TEXT[:18], [1] * 18))
    sim.send_step()
    assert sim.scheduler.awaits_admission(copy) and sim.scheduler.awaits_admission(later)
    sim.record(sim.scheduler.end(original, ABORT))
    sim.drain()
    assert sim.finishes[copy, 0] == "length"


@pytest.mark.parametrize("layout", ["full", "window"])
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
@pytest.mark.parametrize(("first", "second"), [(None, "on"), ("on", None)])
def test_an_activated_lora_and_the_base_model_share_the_blocks_before_the_invocation(layout, method, first, second):
    sim = roomy(layout, method)
    prompt = [*TEXT[:14], 1, 2, *TEXT[:14]]
    sim.add(prompt, 6, first)
    sim.drain()
    sim.add(prompt, 6, second)
    assert computed(sim) == len(prompt) - 12


def test_an_activated_lora_leaves_a_recurrent_state_for_the_base_model():
    sim = roomy("state")
    prompt = [*TEXT[:14], 1, 2, *TEXT[:14]]
    sim.add(prompt, 6, "on")
    sim.drain()
    sim.add(prompt, 6)
    assert computed(sim) == len(prompt) - 12
