"""The real scheduler and policy over models made of integers, whose KV blocks hold the text they saw."""

import asyncio
import random
import zlib
from collections import defaultdict

import pytest

from outrider.core.config import SchedulerConfig
from outrider.core.draft_spec import DraftSpec
from outrider.core.messages import DraftOutput, DraftReply, Sampling, Verdict
from outrider.core.options import SpeculativeConfig
from outrider.core.requests import AdapterRef, Finish, Request, Stopping
from outrider.scheduler.scheduler import SLOT_PATIENCE, Scheduler
from outrider.scheduler.speculation.costs import Costs
from outrider.scheduler.speculation.policy import Policy
from support.traits import TRAITS

ABORT = Finish("abort")


def next_token(text, adapter):
    return zlib.crc32(repr((text, adapter)).encode()) % 3


def reference(request):
    text = request.prompt_ids
    for _ in range(request.stopping.max_tokens):
        text += (next_token(text, request.adapter and request.adapter.digest),)
    return list(text[len(request.prompt_ids) :])


class Cache:
    """A slot holds all the text up to it and the adapter, so a stale, shared or overwritten block shows at once."""

    def __init__(self, block_size):
        self._size, self._slots = block_size, {}

    def run(self, token_ids, start, table, adapter):
        def slot(position):
            return table[position // self._size], position % self._size

        text = self._slots[slot(start - 1)][0] if start else ()
        assert len(text) == start
        assert adapter == "guess" or all(self._slots[slot(p)] == (text[: p + 1], adapter) for p in range(start))
        for position, token in enumerate(token_ids, start):
            text += (token,)
            self._slots[slot(position)] = (text, adapter)
        return text


class World:
    def __init__(self, rng, k=3, method="draft_model", adaptive=False, overlap=False, **changes):
        settings = {"num_blocks": 12, "block_size": 4, "max_model_len": 48, "max_num_seqs": 6, "max_loras": 1}
        settings |= {"max_num_batched_tokens": 16, "enable_prefix_caching": True, **changes}
        speculation = SpeculativeConfig(
            model="draft", num_speculative_tokens=k, adaptive=adaptive, suffix_memory=adaptive, overlap=overlap
        )
        self.config = SchedulerConfig(
            speculation=speculation, draft_spec=DraftSpec(method, 36, k, **TRAITS[method]), **settings
        )
        self.rng, self.method, self.costs = rng, method, Costs()
        self.proposer = Policy(self.config, self.costs, self)
        self.scheduler = Scheduler(self.config, self.proposer)
        self.requests, self.outputs, self.finishes, self.flights = {}, defaultdict(list), {}, []
        self.accuracy, self.most_adapters = rng.random(), 0
        self.loads, self.load_chance = [], rng.uniform(0.3, 1)
        self.replace_workers()

    def replace_workers(self):
        self.target, self.draft, self.slots = Cache(self.config.block_size), Cache(self.config.block_size), {}

    def add(self, prompt, max_tokens, adapter=None, **settings):
        adapter = adapter and AdapterRef(adapter, None)
        request = Request(
            len(self.requests), tuple(prompt), Sampling(), Stopping(max_tokens), adapter=adapter, **settings
        )
        self.requests[request.request_id] = request
        self.scheduler.add(request)
        return request.request_id

    def read(self, item):
        """The text that the draft has before it, and a function that makes it read one of its own guesses."""
        chunk, table = item.chunk, item.chunk.block_table
        if self.method == "draft_model":
            text = self.draft.run(chunk.token_ids, chunk.start, table, None)
            return text, lambda text, token: self.draft.run([token], len(text), table, None)
        # A state is the text up to its position and the adapter.
        states = [part.states[row] for part in item.states for row in part.rows]
        assert [len(text) for text, _ in states] == [chunk.start + 1 + i for i in range(len(chunk.token_ids))]
        (seen, adapter), newest = states[-1], chunk.token_ids[-1]
        if self.method == "mlp_speculator":
            return (*seen, newest), lambda text, token: (*text, token)
        assert self.draft.run(chunk.token_ids, chunk.start, table, (seen[0], adapter)) == (*seen[1:], newest)
        return (*seen, newest), lambda text, token: (seen[0], *self.draft.run([token], len(text) - 1, table, "guess"))

    async def propose(self, batch):
        if self.method == "draft_model":
            assert sum(len(item.chunk.token_ids) for item in batch.items) <= self.config.max_num_batched_tokens
        drafts = []
        for item in batch.items:
            (text, read_guess), proposal = self.read(item), ()
            for index in range(self.rng.randint(1, item.max_tokens) if item.max_tokens else 0):
                if index:
                    text = read_guess(text, proposal[-1])
                proposal += (next_token(text, None) if self.rng.random() < self.accuracy else self.rng.randrange(3),)
            assert len(text) <= self.config.draft_spec.max_model_len
            drafts.append(DraftOutput(proposal, (self.accuracy,) * len(proposal)))
        return DraftReply(batch.tag, tuple(drafts))

    def take_off(self):
        """Plans a step and sends it. The target runs it only when it lands."""
        for load in self.scheduler.start_loads():
            self.slots[load.slot] = "half written"
            self.loads.append((load, self.slots))
        while self.loads and (self.rng.random() < self.load_chance or not self.scheduler.stats().num_running):
            load, slots = self.loads.pop(0)
            slots[load.slot] = load.adapter.digest
            self.scheduler.end_load(load)
        if (plan := self.scheduler.plan(self.scheduler.wants_halves())) is None:
            return bool(self.loads) and self.take_off()
        self.loop.run_until_complete(self.proposer.propose(plan))
        items = {entry: entry.verify_item() for entry in plan.entries}
        if beside := self.proposer.beside(plan):
            self.loop.run_until_complete(beside)
        assert sum(len(item.chunk.token_ids) for item in items.values()) <= self.config.max_num_batched_tokens
        assert len(items) <= self.config.max_num_seqs
        adapters = {entry.sequence.request.adapter for entry in items} - {None}
        self.most_adapters = max(self.most_adapters, len(adapters))
        self.flights.append((plan, items, self.target, self.slots))
        return True

    def land(self):
        plan, items, cache, slots = self.flights.pop(0)
        verdicts, plan.states = {}, []
        for entry, item in items.items():
            adapter, wanted = slots.get(item.adapter_slot), entry.sequence.request.adapter
            assert adapter == (wanted and wanted.digest)
            text = cache.run(item.chunk.token_ids, item.chunk.start, item.chunk.block_table, adapter)
            emitted = []
            for length in range(len(text) - item.num_proposed, len(text) + 1) if item.metadata else ():
                emitted.append(next_token(text[:length], adapter))
                if tuple(emitted[-1:]) != text[length : length + 1]:
                    break
            stop = entry.end + max(0, len(emitted) - 1)
            shared = range(entry.start if self.method == "eagle3" else stop - 1, stop) if item.shares_states else ()
            rows = range(len(plan.states), len(plan.states) + len(shared))
            plan.states += [(text[: position + 1], adapter) for position in shared]
            verdicts[entry] = Verdict(tuple(emitted), shared_rows=rows or None)
        self.record(self.scheduler.commit(plan, verdicts))

    def record(self, updates):
        for update in updates:
            key = (update.request_id, update.sample_index)
            assert key not in self.finishes
            self.outputs[key] += update.token_ids
            if update.finish:
                self.finishes[key] = update.finish.reason

    def step(self):
        if flew := self.take_off():
            self.land()
        return flew

    def drain(self):
        while self.flights:
            self.land()
        # Every step that reaches a sequence's end emits a token, so this is far more than a fair schedule needs.
        for _ in range(5000):
            if not self.step():
                break
        self.scheduler.check_idle()
        assert self.most_adapters <= self.config.max_loras
        for request in self.requests.values():
            for sample in range(request.n):
                output, reason = self.outputs[request.request_id, sample], self.finishes[request.request_id, sample]
                assert output == reference(request)[: len(output) if reason == "abort" else None]


@pytest.fixture(autouse=True, scope="module")
def _one_loop():
    World.loop = asyncio.new_event_loop()
    yield
    World.loop.close()


@pytest.mark.parametrize("seed", range(120))
def test_random_traffic_leaks_nothing_and_starves_no_one(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 4, 8])
    world = World(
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
    world.costs.draft.start_from([((1, 1, 1), rng.choice([0.001, 0.03, 0.1]))])  # from always worth it to hardly ever
    stems = [[rng.randrange(3) for _ in range(30)] for _ in range(2)]
    for _ in range(250):
        roll = rng.random()
        if roll < 0.12:
            prompt = rng.choice(stems)[: rng.randint(1, 30)]
            settings = {
                "n": rng.choice([1, 1, 3]),
                "priority": rng.choice([0, 0, 0, -1]),
                "cache_salt": rng.choice([None, "s"]),
                "prediction_ids": tuple(rng.choices(range(3), k=rng.choice([0, 0, 20]))),
                "max_proposal": rng.choice([None, None, None, 0, 2]),
            }
            world.add(prompt, rng.randint(1, 48 - len(prompt)), rng.choice([None, None, "A", "B", "C"]), **settings)
        elif roll < 0.16 and world.requests:
            world.record(world.scheduler.end(rng.choice(list(world.requests)), ABORT))
        elif roll < 0.18 and world.scheduler._running:
            world.scheduler.preempt(rng.choice(world.scheduler._running))
        elif roll < 0.185:
            world.scheduler.new_epoch()
            world.replace_workers()
        elif len(world.flights) == 2 or (world.flights and rng.random() < 0.6):
            world.land()
        else:
            world.take_off()
    world.drain()


@pytest.mark.parametrize("stream", ["A", None])
def test_an_endless_stream_cannot_starve_another_adapter(stream):
    world = World(random.Random(0), num_blocks=100, max_num_batched_tokens=64)
    world.add([1, 2], 8, "A")
    waiting = world.add([1, 2], 8, "B")
    for _ in range(SLOT_PATIENCE + 10):
        world.add([1, 2], 8, stream)
        world.step()
    assert world.outputs[waiting, 0]
    world.drain()


def test_a_half_prefilled_request_counts_against_the_adapter_limit():
    world = World(random.Random(0), num_blocks=100, max_loras=2, max_num_batched_tokens=12)
    world.add([1] * 40, 8, "A")
    world.step()
    late = {adapter: world.add([2], 30, adapter) for adapter in ("B", "C", None)}
    while not world.outputs[late[None], 0]:
        world.step()
    assert world.outputs[late["B"], 0] and not world.outputs[late["C"], 0]
    world.drain()
    assert world.most_adapters == 2


def test_a_cancelled_requests_blocks_are_freed_only_when_its_plan_lands():
    world = World(random.Random(0))
    request = world.add([1] * 10, 8)
    world.take_off()
    world.record(world.scheduler.end(request, ABORT))
    assert world.scheduler.stats().kv_cache_usage == pytest.approx(3 / 12)
    world.land()
    assert world.scheduler.stats().kv_cache_usage == 0 and world.outputs[request, 0] == []


def test_with_two_plans_in_flight_it_is_still_the_last_in_the_order_that_is_preempted():
    world = World(random.Random(0), k=1, overlap=True, max_num_batched_tokens=64)
    world.accuracy = 0
    world.add([1] * 14, 30, priority=10)
    world.add([2] * 14, 30)
    preempt, victims = world.scheduler.preempt, []
    world.scheduler.preempt = lambda sequence: victims.append(sequence.request.priority) or preempt(sequence)
    for _ in range(60):
        while len(world.flights) < 2 and world.take_off():
            pass
        if world.flights:
            world.land()
    world.drain()
    assert set(victims) == {10}


def test_the_idle_check_sees_a_leak():
    world = World(random.Random(0))
    world.scheduler._draft_pool.allocate()
    with pytest.raises(AssertionError, match=r"the draft pool still holds blocks \[0\]"):
        world.scheduler.check_idle()
