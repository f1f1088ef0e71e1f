"""The policy's choices among drafts, on simulated workers."""

import asyncio
import random
from dataclasses import replace
from itertools import cycle

import pytest

from outrider.core.cache_layout import CacheLayout, PoolSizes
from outrider.core.draft_pool import DraftPool
from outrider.core.draft_spec import DraftSpec
from outrider.core.messages import DraftOutput
from outrider.core.requests import DraftRef
from support.machine import GPU, PROMPT, VOCAB, Machine

# These are like two cores of each processor, with a 1.7B target and a 135M draft.
ICE_LAKE = {"weights_s": 0.11, "row_s": 0.016, "draft_pass_s": 0.006, "draft_row_s": 0.001}
ZEN_4 = {"weights_s": 0.085, "row_s": 0.008, "draft_pass_s": 0.0045, "draft_row_s": 0.0005}
SLOW_CLOCKS = [pytest.param(clock, marks=pytest.mark.slow) for clock in (ICE_LAKE, GPU)]
LOAD_S = 1.0


class FineTunes(Machine):
    """Requests go to the fine-tunes in turn. The shared draft is right 66% of the time, and an own one 88%."""

    def __init__(self, clock, own_confidences=(0.6, 0.95, 0.99, 0.99), **speculation):
        self._own_confidences = own_confidences
        self._stall_s = 0.0
        super().__init__(clock, **{"model": "d", **speculation})
        submit = self.engine.submit
        self.engine.submit = lambda requests: submit(map(self._with_draft, requests))

    def _with_draft(self, request):
        name = next(self._names)
        return replace(request, draft=name and DraftRef(name, None))

    async def load_draft(self, draft, kept):
        self._stall_s += LOAD_S  # A load takes the cores from the target.
        await asyncio.sleep(LOAD_S)
        return DraftPool(DraftSpec("draft_model", 512, 8), CacheLayout(), PoolSizes.uniform(2048), 0)

    async def verify(self, batch):
        await asyncio.sleep(1e-6)  # A load that was planned with this step begins now.
        stall_s = self._stall_s
        self._stall_s = 0.0
        await asyncio.sleep(stall_s)
        return await super().verify(batch)

    def _draft(self, item, count):
        if not item.draft_id:
            return super()._draft(item, count)
        seed = item.metadata.sampling.seed
        answer = self.scripts[seed].answer
        guesses = []
        for position in range(len(answer))[item.metadata.output_position :][:count]:
            rng = random.Random(1000 * seed + position)
            confidence = rng.choice(self._own_confidences)
            guesses.append((answer[position] if rng.random() < confidence else VOCAB, confidence))
        return DraftOutput(*zip(*guesses, strict=True))

    def serve_in_turn(self, names, count, at_once=1):
        self._names = cycle(names)
        return self.serve(count, at_once)

    def decode_s(self, names, count, at_once=1):
        """Returns the seconds of the steps that read no prompt, with any loads that fall into them."""
        before = self.engine.stats().decode_times.total_s
        self.serve_in_turn(names, count, at_once)
        return self.engine.stats().decode_times.total_s - before


@pytest.mark.parametrize("clock", [ZEN_4, *SLOW_CLOCKS])
def test_two_fine_tunes_at_once_decode_faster_with_their_own_drafts(clock):
    machine = FineTunes(clock)
    shared = FineTunes(clock, max_drafts=0)
    for warming in (machine, shared):
        warming.serve_in_turn("ab", 2, 2)
    assert 1.15 * machine.decode_s("ab", 6, 2) < shared.decode_s("ab", 6, 2)
    assert any({item.draft_id for item in items if item.max_tokens} == {"a", "b"} for items in machine.draft_calls)
    assert machine.engine.stats().num_draft_loads == 2


@pytest.mark.parametrize("clock", [ZEN_4, *SLOW_CLOCKS])
def test_eight_fine_tunes_at_once_are_no_slower_than_with_the_shared_draft(clock):
    """Drafting barely pays at this load, so one run's choices can fall either way. Three pasts even that out."""
    own_s = shared_s = 0.0
    for num_earlier in (4, 8, 12):
        machine = FineTunes(clock)
        shared = FineTunes(clock)
        for warming in (machine, shared):  # Both then have the same past, from which the policy has learnt.
            warming.serve_in_turn("abcd", num_earlier)
        assert machine.engine.stats().num_draft_loads == 4
        own_s += machine.serve_in_turn("abcdefgh", 16, 8)
        shared_s += shared.serve_in_turn([None], 16, 8)
        assert machine.engine.stats().num_draft_evictions == 0
    assert own_s < 1.02 * shared_s


def test_the_first_request_of_a_burst_is_not_taken_for_a_lone_one():
    def first_draft_of_a_lone_request():
        machine.serve_in_turn("a", 1)
        return next((item.draft_id for items in machine.draft_calls for item in items), None)

    machine = FineTunes(ZEN_4)
    machine.serve_in_turn("a", 2)
    assert first_draft_of_a_lone_request() == "a"
    machine.serve_in_turn("abcdefgh", 8, 8)
    assert first_draft_of_a_lone_request() != "a"
    assert first_draft_of_a_lone_request() == "a"


def test_no_draft_is_loaded_while_none_would_run():
    machine = FineTunes(ICE_LAKE)
    machine.serve_in_turn("abcd", 32, 32)
    assert machine.engine.stats().num_draft_loads == 0


@pytest.mark.slow
def test_more_fine_tunes_than_slots_in_turn_do_not_thrash_and_a_lasting_change_evicts():
    machine = FineTunes(ICE_LAKE, max_drafts=2)
    seconds = machine.serve_in_turn("abc", 18)
    assert machine.engine.stats().num_draft_evictions * LOAD_S < 0.02 * seconds + 2 * LOAD_S
    assert seconds < FineTunes(ICE_LAKE, max_drafts=0).serve_in_turn("abc", 18)
    machine.serve_in_turn("xy", 24)
    assert set(machine.engine.stats().resident_drafts) == {"x", "y"}


def test_only_the_own_draft_reads_the_prompt_of_the_request_that_has_it_loaded():
    machine = FineTunes(ICE_LAKE)
    machine.serve_in_turn("a", 1)
    first_items = [items[0] for items in machine.draft_calls if len(items[0].chunk.token_ids) >= PROMPT]
    assert [item.draft_id for item in first_items] == ["a"]


@pytest.mark.slow
def test_an_own_draft_that_is_worse_than_the_shared_one_is_mostly_passed_over():
    poor = FineTunes(ICE_LAKE, own_confidences=(0.05,))
    assert poor.serve_in_turn("a", 12) < 1.15 * FineTunes(ICE_LAKE, max_drafts=0).serve_in_turn("a", 12)


def test_without_a_shared_draft_the_first_own_one_is_timed_and_then_pays():
    machine = FineTunes(ICE_LAKE, model=None, max_drafts=1)
    assert machine.serve_in_turn("a", 4) < 1.05 * FineTunes(ICE_LAKE).serve_in_turn("a", 4)


@pytest.mark.slow
def test_many_requests_of_one_fine_tune_share_the_passes_of_its_speculator():
    machine = FineTunes(GPU, drafter="eagle3")
    machine.serve_in_turn("a", 1)
    machine.serve_in_turn("a", 32, 32)
    assert max(sum(item.draft_id == "a" for item in items if item.max_tokens) for items in machine.draft_calls) > 16


@pytest.mark.parametrize("clock", [ZEN_4, *SLOW_CLOCKS])
def test_a_limit_of_sixteen_tokens_is_used_and_is_no_slower_than_eight(clock):
    seconds = {}
    for limit in (8, 16):
        machine = FineTunes(clock, (0.7, 0.99, 0.99, 0.99, 0.99), num_speculative_tokens=limit)
        machine.serve_in_turn("a", 1)
        seconds[limit] = machine.serve_in_turn("a", 6)
    assert len(machine.engine.stats().speculation.num_accepted_tokens_per_pos) > 8
    assert seconds[16] < 1.01 * seconds[8]
