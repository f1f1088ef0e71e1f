"""Steps that are planned while the one before them runs: the real step loop, over a target made of integers."""

import asyncio
import random
import zlib
from collections import defaultdict, deque
from dataclasses import replace

import pytest

from outrider.core.cache_layout import CacheKind, CacheLayout, PoolSizes, window_blocks
from outrider.core.config import SchedulerConfig
from outrider.core.draft_pool import DraftPool
from outrider.core.draft_spec import DraftSpec
from outrider.core.errors import EngineError
from outrider.core.messages import DraftOutput, DraftReply, Sampling, StepTag, Verdict, VerifyReply
from outrider.core.options import SpeculativeConfig
from outrider.core.requests import AdapterRef, DraftRef, Request, Stopping
from outrider.scheduler.engine_core import EngineCore
from outrider.scheduler.executor import TimedExecutor
from outrider.scheduler.host_time import HostTime
from support.simulation import Cache
from support.traits import TRAITS

FAILING_SEED = 13  # The target can choose no fifth token for a request with this seed.


def hashed(text, adapter):
    return zlib.crc32(repr((text, adapter)).encode()) % 12


class QueuedTarget:
    """It runs its calls in order, when the test says so. Its cache fails on any entry that is stale or overwritten."""

    def __init__(self, config, choose):
        self.calls = deque()
        self._cache = Cache(config, config.layout, config.max_proposal)
        self._choose = choose
        self._slots = {}
        self._chosen = {}

    async def load_adapter(self, slot, adapter):
        assert all(item.adapter_slot != slot for batch, _ in self.calls for item in batch.items)
        self._slots[slot] = adapter.digest

    async def verify(self, batch):
        self.calls.append((batch, reply := asyncio.get_running_loop().create_future()))
        return await reply

    def run_next(self, is_stale=False):
        batch, reply = self.calls.popleft()
        self._cache.check_independent(item.chunk for item in batch.items)
        verdicts = tuple(map(self._verdict, batch.items))
        sampled = [(item, verdict) for item, verdict in zip(batch.items, verdicts, strict=True) if item.metadata]
        self._chosen = {item.chunk.sequence_id: verdict.token_ids or (0,) for item, verdict in sampled}
        reply.set_result(VerifyReply(StepTag(-1, -1) if is_stale else batch.tag, verdicts, busy_s=0.01))
        return batch

    def _verdict(self, item):
        chunk = item.chunk.replace(token_ids=self._chosen[item.chunk.sequence_id]) if item.follows else item.chunk
        assert len(chunk.token_ids) == len(item.chunk.token_ids)
        adapter = self._slots.get(item.adapter_slot)
        text = self._cache.run(chunk, adapter)
        if item.metadata is None:
            return Verdict()
        emitted = []
        for length in range(len(text) - item.num_proposed, len(text) + 1):
            if (item.metadata.sampling.seed, item.metadata.output_position + len(emitted)) == (FAILING_SEED, 4):
                return Verdict(tuple(emitted), error="no token")
            emitted.append(self._choose(text[:length], adapter))
            if tuple(emitted[-1:]) != text[length : length + 1]:
                break
        return Verdict(tuple(emitted))

    def fail(self):
        while self.calls:
            self.calls.popleft()[1].set_exception(EngineError("lost"))


class CheckedDraft:
    """A draft model that guesses one token, as the base model would. Its cache checks what it reads."""

    def __init__(self, config, choose):
        self._cache = Cache(config, config.draft_layout, config.max_proposal)
        self._choose = choose

    async def propose(self, batch):
        texts = [self._cache.run(item.chunk, None) for item in batch.items]
        guesses = (DraftOutput((self._choose(text, None),), (0.9,)) for text in texts)
        pairs = zip(batch.items, guesses, strict=True)
        return DraftReply(batch.tag, tuple(guess if item.max_tokens else DraftOutput() for item, guess in pairs), 1e-4)


class Harness:
    """An engine whose clock moves by `tick_s` at each reading, so that `tick_s` sets the host's share of a step."""

    def __init__(self, runs_ahead=True, method="none", choose=hashed, tick_s=1e-4, adaptive=True, **changes):
        settings = {"num_blocks": 400, "block_size": 4, "max_model_len": 200, "max_num_seqs": 8, "max_loras": 1}
        settings |= {"max_num_batched_tokens": 64, "enable_prefix_caching": True, **changes}
        drafting = {"model": "draft", "num_speculative_tokens": 1} if method == "draft_model" else {}
        own_drafts = {"max_drafts": 1} if method is None else {}
        speculation = SpeculativeConfig(method=method, adaptive=adaptive, **drafting, **own_drafts)
        settings["draft_spec"] = DraftSpec(method, 200, 1, **TRAITS[method]) if drafting else None
        self.config = SchedulerConfig(speculation=speculation, runs_ahead=runs_ahead, **settings)
        self._choose = choose
        self._now = 0.0
        self.tick_s = tick_s
        self.target = QueuedTarget(self.config, choose)
        executor = TimedExecutor(self.target, CheckedDraft(self.config, choose), self._clock)
        executor.costs.draft.start_from([((1, 1, 1), 1e-4)])
        executor.costs.target.start_from([((1, 0, 0), 0.01), ((64, 0, 0), 0.0101)])
        self.engine = EngineCore(self.config, executor, None)
        self.steps = []

    def _clock(self):
        self._now += self.tick_s
        return self._now

    async def settle(self):
        for _ in range(8):
            await asyncio.sleep(0)

    def run_next(self, is_stale=False):
        self._check_held()
        self.steps.append(self.target.run_next(is_stale))

    def _check_held(self):
        """Checks that no block or slot that a queued step uses has been given back."""
        pools = self.engine.scheduler._target_pools
        size = self.config.block_size
        for chunk in (item.chunk for batch, _ in self.target.calls for item in batch.items):
            stop = -(-(chunk.start + len(chunk.token_ids)) // size)
            first = max(0, chunk.start + 1 - self.config.layout.window) // size
            assert all(map(pools.full.is_held, chunk.block_table[:stop]))
            assert all(pools.window.is_held(block) for block in chunk.window_table[first:stop])
            for copy in chunk.copies:
                assert (pools.window if copy.kind is CacheKind.WINDOW else pools.full).is_held(copy.source)
            if state := chunk.state:
                assert all(map(pools.states.is_held, {state.read_slot, state.write_slot, state.snapshot_slot} - {-1}))

    async def replace_target(self):
        self.engine.recovery.lose("target", "lost")
        self.target.fail()
        await self.settle()
        self.target.fail()
        self.target = QueuedTarget(self.config, self._choose)
        self.engine.recovery.replace_target(self.target)

    async def drain(self):
        """Runs to the end, checks for leaks, and returns each sample's tokens and its finish."""
        idle = asyncio.create_task(self.engine.wait_until_idle())
        for _ in range(5000):  # This is far more steps than any of these tests needs.
            await self.settle()
            if idle.done():
                break
            if self.target.calls:
                self.run_next()
        idle.result()
        self.engine.scheduler.check_idle()
        outputs = defaultdict(list)
        finishes = {}
        for update in await self.engine.next_updates():
            key = (update.request_id, update.sample_index)
            assert key not in finishes
            outputs[key] += update.token_ids
            if update.finish:
                finishes[key] = update.finish
        return {key: (outputs[key], finish) for key, finish in finishes.items()}

    def serve(self, *requests):
        async def main():
            self.engine.submit(requests)
            return await self.drain()

        return asyncio.run(main())

    @property
    def items(self):
        return [item for batch in self.steps for item in batch.items]


def random_requests(rng):
    stems = [rng.choices(range(12), k=30) for _ in range(2)]
    for number in range(16):
        prompt = tuple(rng.choice(stems)[: rng.randint(1, 30)])
        stopping = Stopping(rng.randint(1, 48 - len(prompt)), end_token_ids=frozenset(rng.choice([(), (3,)])))
        adapter = rng.choice([None, None, AdapterRef("A", None), AdapterRef("B", None)])
        sampling = Sampling(seed=rng.choice([0, 0, 0, FAILING_SEED]))
        n = 1 if sampling.seed else rng.choice([1, 1, 3])
        yield Request(number, prompt, sampling, stopping, n=n, adapter=adapter, priority=rng.choice([0, 0, -1]))


def random_settings(rng, seed):
    block_size = rng.choice([1, 4, 8])
    window = rng.choice([1, 3, 13]) * (seed % 2)
    return {
        "method": ["none", "ngram", "draft_model"][seed % 3],
        "tick_s": rng.choice([1e-4, 1e-3]),
        "layout": CacheLayout(full_bytes=1, window_bytes=seed % 2, window=window, state_bytes=seed // 2 % 2),
        "block_size": block_size,
        "max_model_len": 48,
        "num_blocks": rng.choice([48, 80, 400]) // block_size,
        "num_window_blocks": window_blocks(max(window, 1), 1, block_size) + rng.choice([8, 30, 200]) // block_size,
        "num_states": rng.choice([2, 6, 30]),
        "max_num_seqs": rng.choice([1, 3, 8]),
        "max_num_batched_tokens": rng.choice([2, 5, 16, 64]),
        "enable_prefix_caching": rng.random() < 0.8,
    }


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 36))])
def test_random_traffic_gets_the_serial_orders_answers_and_leaks_nothing(seed):
    rng = random.Random(seed)
    requests = list(random_requests(rng))
    settings = random_settings(rng, seed)
    expected = Harness(runs_ahead=False, **settings).serve(*requests)
    harness = Harness(**settings)
    scheduler = harness.engine.scheduler

    async def disturb():
        arriving = deque(requests)
        num_losses = 0
        while arriving:
            roll = rng.random()
            if rng.random() < 0.05:  # The steps go back and forth between running ahead and speculating.
                harness.tick_s = rng.choice([1e-5, 3e-3])
            if roll < 0.08:
                harness.engine.submit([arriving.popleft()])
            elif roll < 0.1:
                harness.engine.abort([rng.randrange(len(requests))])
            elif roll < 0.12 and scheduler._running:
                scheduler.preempt(rng.choice(scheduler._running))
            elif roll < 0.13 and num_losses < 2:
                num_losses += 1
                await harness.replace_target()
            elif harness.target.calls:
                harness.run_next(is_stale=roll < 0.15)
            for _ in range(rng.choice([1, 2, 8])):
                await asyncio.sleep(0)
        return await harness.drain()

    answers = asyncio.run(disturb())
    assert answers.keys() == expected.keys()
    for key, (tokens, finish) in answers.items():
        if finish.reason == "abort":
            assert tokens == expected[key][0][: len(tokens)]
        else:
            assert (tokens, finish) == expected[key]
    assert harness.engine.stats().num_generation_tokens == sum(len(tokens) for tokens, _ in answers.values())
    assert settings["method"] != "none" or any(item.follows for item in harness.items)


def request(number, prompt, max_tokens, **stopping):
    return Request(number, tuple(prompt), Sampling(), Stopping(max_tokens, **stopping))


def test_every_decoding_step_is_sent_ahead_and_none_after_max_tokens():
    harness = Harness()
    harness.serve(request(0, range(70), 10))
    assert [item.follows for item in harness.items] == [False] * 2 + [True] * 9
    assert [item.metadata.output_position for item in harness.items[1:]] == list(range(10))


def test_the_token_after_a_stop_is_neither_shown_nor_counted_nor_cached():
    harness = Harness(choose=lambda text, _: len(text))
    answers = harness.serve(request(0, range(3), 20, end_token_ids=frozenset([7])))
    assert answers[0, 0][0] == [3, 4, 5, 6, 7] and len(harness.steps) == 6
    harness.serve(request(1, range(12), 1))  # The extra step has filled the second block.
    stats = harness.engine.stats()
    assert (stats.num_generation_tokens, stats.prefix_cache_hits) == (6, 4)


def test_a_recurrent_models_answer_is_cached_as_far_as_in_the_serial_order():
    def hits(runs_ahead):
        harness = Harness(runs_ahead, layout=CacheLayout(full_bytes=1, state_bytes=1))
        tokens, _ = harness.serve(request(0, range(10), 30))[0, 0]
        harness.serve(request(1, [*range(10), *tokens], 1))
        return harness.engine.stats().prefix_cache_hits

    assert hits(runs_ahead=True) == hits(runs_ahead=False) == 36


def test_steps_run_ahead_until_the_lookups_would_save_more():
    def copies_after_a_while(text, _):
        return len(text) if len(text) < 50 else len(text) % 50

    harness = Harness(method="ngram", choose=copies_after_a_while)
    harness.serve(request(0, range(10), 120))
    assert all(item.follows for item in harness.items[1:40])
    assert harness.engine.stats().speculation.num_accepted_tokens > 50


def test_a_draft_that_would_first_have_to_read_too_much_does_not_hold_the_steps_back():
    harness = Harness(method="draft_model", tick_s=1e-5)
    harness.engine._executor.costs.draft.start_from([((1, 1, 1), 0.0052), ((1, 1, 100), 0.5)])
    harness.serve(request(0, range(150), 30))
    assert all(item.follows for item in harness.items[-20:])


@pytest.mark.parametrize(("tick_s", "is_ahead"), [(1e-5, False), (1e-2, True)])
def test_a_draft_model_gives_way_only_to_a_host_that_takes_longer_than_it_saves(tick_s, is_ahead):
    harness = Harness(method="draft_model", tick_s=tick_s)
    harness.serve(request(0, range(10), 60))
    assert {(item.follows, item.num_proposed) for item in harness.items[-20:-2]} == {(is_ahead, int(not is_ahead))}


@pytest.mark.parametrize(("method", "tick_s"), [(None, 1e-5), ("draft_model", 1e-2)])
def test_an_own_draft_holds_the_steps_back_only_while_its_request_runs(method, tick_s):
    harness = Harness(method=method, choose=lambda text, _: len(text), tick_s=tick_s)
    scheduler = harness.engine.scheduler
    if harness.config.draft_spec is None:  # The first own draft leaves its pool in such an engine.
        pool = DraftPool(DraftSpec("draft_model", 200, 1), CacheLayout(), PoolSizes.uniform(400), 0)
        scheduler.set_draft_pool(harness.config.for_draft_pool(pool))
        harness.engine._proposer.set_draft_pool(harness.config.for_draft_pool(pool))
    scheduler.start_draft_loads = list
    harness.serve(replace(request(0, range(10), 10), draft=DraftRef("own", None)), request(1, range(5), 60))
    assert not any(item.follows for batch in harness.steps if len(batch.items) == 2 for item in batch.items)
    assert all(item.follows for item in harness.items[-25:])


def test_a_request_that_crashes_the_target_in_a_step_sent_ahead_is_suspected_too():
    harness = Harness(max_num_batched_tokens=8)

    async def main():
        harness.engine.submit([request(0, range(8), 5), request(1, range(20, 24), 5)])
        await harness.settle()
        assert [len(batch.items) for batch, _ in harness.target.calls] == [1, 2]
        sequences = list(harness.engine.scheduler._running)
        await harness.replace_target()
        assert list(map(harness.engine.scheduler._quarantine.crash_count, sequences)) == [1, 1]
        await harness.drain()

    asyncio.run(main())


def test_the_hosts_time_follows_the_serial_steps_and_the_batch_but_not_a_stall():
    host_time = HostTime()
    for seconds, is_ahead in [*[(0.03, False)] * 300, (5.0, False), *[(0.03, False)] * 10, *[(0.005, True)] * 20]:
        host_time.add(seconds, 256, is_ahead)
    assert host_time.seconds(256) == pytest.approx(0.03, rel=0.1) and host_time.seconds(1) < 0.002


def test_a_fixed_policy_keeps_all_its_proposals():
    def steps(runs_ahead):
        harness = Harness(runs_ahead, "ngram", adaptive=False)
        harness.serve(request(0, range(10), 60))
        return harness.steps

    assert steps(runs_ahead=True) == steps(runs_ahead=False)
