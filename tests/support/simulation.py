"""The real scheduler and policy over models made of integers, whose caches hold the text they saw."""

import zlib
from collections import defaultdict
from functools import partial

from outrider.core.cache_layout import CacheKind
from outrider.core.config import SchedulerConfig
from outrider.core.draft_spec import DraftSpec
from outrider.core.messages import DraftOutput, DraftReply, Sampling, Verdict
from outrider.core.options import SpeculativeConfig
from outrider.core.requests import AdapterRef, Finish, Request, Stopping
from outrider.scheduler.plan import NO_PROPOSAL
from outrider.scheduler.scheduler import Scheduler
from outrider.scheduler.speculation.combined import CombinedProposer
from outrider.scheduler.speculation.cost_model import CostModel

from .traits import TRAITS

ABORT = Finish("abort")
CONV_INPUTS = 2  # A recurrent layer also reads this many inputs from before its state.


# Two adapters are activated LoRAs, and the second of them also replaces weights.
ACTIVATED = {"on": AdapterRef("on", None, 0, (1, 2)), "whole": AdapterRef("whole", None, 0, (0, 0, 1), True)}


def lora_start(request):
    """Returns the position of the last invocation, 0 if none is needed, or one that is never reached."""
    if not (invocation := request.adapter and request.adapter.invocation_ids):
        return 0
    start = bytes(request.prompt_ids).rfind(bytes(invocation))
    return start if start >= 0 else 10**6


def adapter_at(request, position):
    """Returns all that the request's adapter has done to the text up to a position."""
    if not (adapter := request.adapter) or not adapter.invocation_ids:
        return adapter and adapter.digest
    if position >= (start := lora_start(request)):
        return adapter.digest, start
    return adapter.digest if adapter.changes_prefix else None


def next_token(text, adapter):
    return zlib.crc32(repr((text, adapter)).encode()) % 3


def reference(request):
    text = request.prompt_ids
    for _ in range(request.stopping.max_tokens):
        text += (next_token(text, adapter_at(request, len(text) - 1)),)
    return list(text[len(request.prompt_ids) :])


def result_of(coroutine):
    """Runs a coroutine that never waits, as none does over the simulated workers."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine waited")


class Cache:
    """An entry holds all the text up to it and the adapter, so a stale, shared or overwritten one shows at once."""

    def __init__(self, config, layout, max_proposal):
        self._size = config.block_size
        self._layout = layout
        self._log_length = max_proposal + 1 + CONV_INPUTS
        self._full = {}
        self._window = {}
        self._states = {}
        self._logs = {}

    def run(self, chunk, adapter):
        """Checks all that the chunk reads, writes its entries, and returns the text up to its end.

        `adapter` may be a function of the position.
        """
        is_guess = adapter == "guess"
        adapter = adapter if callable(adapter) else lambda _, constant=adapter: constant
        for copy in chunk.copies:
            entries = self._window if copy.kind is CacheKind.WINDOW else self._full
            for offset in range(self._size):
                entries[copy.destination, offset] = entries.get((copy.source, offset))
        start = chunk.start
        text = self._full[self._entry(chunk.block_table, start - 1)][0] if start else ()
        assert len(text) == start
        text += chunk.token_ids
        self._attend(self._full, chunk.block_table, len(text) if is_guess else 0, start, text, adapter)
        if window := self._layout.window:
            self._attend(self._window, chunk.window_table, max(0, start + 1 - window), start, text, adapter)
        if self._layout.state_bytes:
            self._recur(chunk.state, start, text, adapter)
        return text

    def _entry(self, table, position):
        return table[position // self._size], position % self._size

    def _attend(self, entries, table, first, start, text, adapter):
        for position in range(start, len(text)):
            entries[self._entry(table, position)] = (text[: position + 1], adapter(position))
        for position in range(first, len(text)):
            assert entries[self._entry(table, position)] == (text[: position + 1], adapter(position))

    def _recur(self, slots, start, text, adapter):
        """Does what `StateColumn` asks of a kernel."""
        assert slots.read_position <= start and slots.read_position <= slots.write_position <= len(text)
        if read := slots.read_position:
            assert self._states[slots.read_slot] == (text[:read], adapter(read - 1))
        for position in range(max(0, slots.read_position - CONV_INPUTS), start):
            assert self._logs[slots.read_slot, position % self._log_length] == (text[: position + 1], adapter(position))
        self._store(slots.write_slot, slots.write_position, text, adapter)
        if slots.snapshot_slot >= 0:
            assert slots.read_position < slots.snapshot_position <= slots.write_position
            assert slots.snapshot_slot not in (slots.read_slot, slots.write_slot)
            self._store(slots.snapshot_slot, slots.snapshot_position, text[: slots.snapshot_position], adapter)

    def _store(self, slot, state_position, text, adapter):
        assert len(text) - state_position + CONV_INPUTS <= self._log_length
        self._states[slot] = (text[:state_position], adapter(state_position - 1))
        for position in range(max(0, state_position - CONV_INPUTS), len(text)):
            self._logs[slot, position % self._log_length] = (text[: position + 1], adapter(position))

    def check_independent(self, chunks):
        """Checks that no chunk writes a block or slot that another uses, since a kernel runs them all at once."""
        users = defaultdict(set)
        written = set()
        for chunk in chunks:
            stop = -(-(chunk.start + len(chunk.token_ids)) // self._size)
            reads = {("full", block) for block in chunk.block_table[:stop]}
            writes = {("full", block) for block in chunk.block_table[chunk.start // self._size : stop]}
            first = max(0, chunk.start + 1 - self._layout.window) // self._size
            reads |= {("window", block) for block in chunk.window_table[first:stop]}
            writes |= {("window", block) for block in chunk.window_table[chunk.start // self._size : stop]}
            if slots := chunk.state:
                reads.add(("state", slots.read_slot))
                writes |= {("state", slot) for slot in (slots.write_slot, slots.snapshot_slot) if slot >= 0}
            written |= writes
            for place in reads | writes:
                users[place].add(chunk.sequence_id)
        assert all(len(users[place]) == 1 for place in written)


class Simulation:
    """The scheduler and the proposer, with workers whose steps a test sends and completes one by one."""

    def __init__(self, rng, k=3, method="draft_model", adaptive=False, overlap=False, **changes):
        settings = {"num_blocks": 12, "block_size": 4, "max_model_len": 48, "max_num_seqs": 6, "max_loras": 1}
        settings |= {"max_num_batched_tokens": 16, "enable_prefix_caching": True, **changes}
        speculation = SpeculativeConfig(
            model="draft", num_speculative_tokens=k, adaptive=adaptive, suffix_memory=adaptive, overlap=overlap
        )
        self.config = SchedulerConfig(
            speculation=speculation, draft_spec=DraftSpec(method, 36, k, **TRAITS[method]), **settings
        )
        self.rng = rng
        self.method = method
        self.costs = CostModel()
        self.proposer = CombinedProposer(self.config, self.costs, self)
        self.scheduler = Scheduler(self.config, self.proposer)
        self.requests = {}
        self.outputs = defaultdict(list)
        self.finishes = {}
        self.in_flight = []
        self.accuracy = rng.random()
        self.most_adapters = 0
        self.loads = []
        self.load_chance = rng.uniform(0.3, 1)
        self.replace_workers()

    def replace_workers(self):
        self.target = Cache(self.config, self.config.layout, self.config.max_proposal)
        self.draft = self.new_draft()
        self.slots = {}

    def new_draft(self):
        return Cache(self.config, self.config.draft_layout, 2 * self.config.max_proposal)

    def add(self, prompt, max_tokens, adapter=None, **settings):
        adapter = adapter and ACTIVATED.get(adapter, AdapterRef(adapter, None))
        request = Request(
            len(self.requests), tuple(prompt), Sampling(), Stopping(max_tokens), adapter=adapter, **settings
        )
        self.requests[request.request_id] = request
        self.scheduler.add(request)
        return request.request_id

    def read(self, item):
        """Returns the text that the draft has read, and a function that makes it read one of its own guesses."""
        chunk = item.chunk

        def read_guess(token, adapter):
            nonlocal chunk
            chunk = chunk.followed_by(token)
            return self.draft.run(chunk, adapter)

        if self.method == "draft_model":
            return self.draft.run(chunk, item.draft_id), lambda text, token: read_guess(token, item.draft_id)
        # A state is the text up to its position, and the adapter as a function of the position.
        states = [part.states[row] for part in item.states for row in part.rows]
        assert [len(text) for text, _ in states] == [chunk.start + 1 + i for i in range(len(chunk.token_ids))]
        (seen, adapter), newest = states[-1], chunk.token_ids[-1]
        if self.method == "mlp_speculator":
            return (*seen, newest), lambda text, token: (*text, token)
        assert self.draft.run(chunk, lambda at: (seen[0], adapter(at), item.draft_id)) == (*seen[1:], newest)
        return (*seen, newest), lambda text, token: (seen[0], *read_guess(token, "guess"))

    async def propose(self, batch):
        if self.method == "draft_model":
            assert sum(len(item.chunk.token_ids) for item in batch.items) <= self.config.max_num_batched_tokens
        self.draft.check_independent(item.chunk for item in batch.items)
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

    def send_step(self):
        """Plans a step and sends it. The target runs it only in `complete_step`."""
        for load in self.scheduler.start_loads():
            self.slots[load.slot] = "half written"
            self.loads.append((load, self.slots))
        while self.loads and (self.rng.random() < self.load_chance or not self.scheduler.stats().num_running):
            load, slots = self.loads.pop(0)
            slots[load.slot] = load.adapter.digest
            self.scheduler.end_load(load)
        if (plan := self.scheduler.plan(self.scheduler.wants_microbatches())) is None:
            return bool(self.loads) and self.send_step()
        proposals = result_of(self.proposer.propose(plan))
        items = {s: s.verify_item(proposals.get(s, NO_PROPOSAL).token_ids) for s in plan.scheduled}
        assert all(item.num_proposed <= scheduled.max_proposal for scheduled, item in items.items())
        if drafting := self.proposer.overlap(plan, proposals):
            proposals = result_of(drafting)
        assert sum(len(item.chunk.token_ids) for item in items.values()) <= self.config.max_num_batched_tokens
        assert len(items) <= self.config.max_num_seqs
        adapters = {scheduled.sequence.request.adapter for scheduled in items} - {None}
        self.most_adapters = max(self.most_adapters, len(adapters))
        self.in_flight.append((plan, proposals, items, self.target, self.slots))
        return True

    def complete_step(self, has_reply=True):
        """Runs the oldest step in flight. Without a reply, the scheduler cannot know that it has run."""
        plan, proposals, items, cache, slots = self.in_flight.pop(0)
        cache.check_independent(item.chunk for item in items.values())
        verdicts = {}
        states = []
        for scheduled, item in items.items():
            request = scheduled.sequence.request
            assert slots.get(item.adapter_slot) == (request.adapter and request.adapter.digest)
            positions = range(item.chunk.start, item.chunk.start + len(item.chunk.token_ids))
            assert item.num_unadapted == sum(position < lora_start(request) for position in positions)
            adapter = partial(adapter_at, request)
            text = cache.run(item.chunk, adapter)
            emitted = []
            for length in range(len(text) - item.num_proposed, len(text) + 1) if item.metadata else ():
                emitted.append(next_token(text[:length], adapter(length - 1)))
                if tuple(emitted[-1:]) != text[length : length + 1]:
                    break
            stop = scheduled.end + max(0, len(emitted) - 1)
            shared = range(scheduled.start if self.method == "eagle3" else stop - 1, stop) if item.shares_states else ()
            rows = range(len(states), len(states) + len(shared))
            states += [(text[: position + 1], adapter) for position in shared]
            verdicts[scheduled] = Verdict(tuple(emitted), shared_rows=rows or None)
        committed = plan.live() if has_reply else []
        self.record(self.scheduler.commit(plan, proposals, verdicts if has_reply else {}, states))
        self.proposer.observe(plan, committed)

    def record(self, updates):
        for update in updates:
            key = (update.request_id, update.sample_index)
            assert key not in self.finishes
            self.outputs[key] += update.token_ids
            if update.finish:
                self.finishes[key] = update.finish.reason

    def step(self):
        if was_sent := self.send_step():
            self.complete_step()
        return was_sent

    def run_random_traffic(self):
        """Adds, aborts and preempts requests, and loses workers, with up to two steps in flight."""
        rng = self.rng
        # The draft's cost ranges from always worth paying to hardly ever.
        self.costs.draft.start_from([((1, 1, 1), rng.choice([0.001, 0.03, 0.1]))])
        stems = [[rng.randrange(3) for _ in range(30)] for _ in range(2)]
        for _ in range(250):
            roll = rng.random()
            if roll < 0.09:
                prompt = rng.choice(stems)[: rng.randint(1, 30)]
                settings = {
                    "n": rng.choice([1, 1, 3, 5]),
                    "priority": rng.choice([0, 0, 0, -1]),
                    "cache_salt": rng.choice([None, "s"]),
                    "prediction_ids": tuple(rng.choices(range(3), k=rng.choice([0, 0, 20]))),
                    "max_proposal": rng.choice([None, None, None, 0, 2]),
                }
                adapter = rng.choice([None, None, "A", "B", "on", "on", "whole"])
                for _ in range(rng.choice([1, 1, 1, 2])):
                    self.add(prompt, rng.randint(1, 48 - len(prompt)), adapter, **settings)
            elif roll < 0.13 and self.requests:
                self.record(self.scheduler.end(rng.choice(list(self.requests)), ABORT))
            elif roll < 0.16 and self.scheduler._running:
                self.scheduler.preempt(rng.choice(self.scheduler._running))
            elif roll < 0.165:
                self.scheduler.new_epoch()
                self.replace_workers()
            elif roll < 0.18 and not self.in_flight:
                self.scheduler.reset_draft(has_draft=rng.random() < 0.8)
                self.draft = self.new_draft()
            elif roll < 0.185 and self.in_flight and self.config.layout.state_bytes:
                self.complete_step(has_reply=False)
            elif len(self.in_flight) == 2 or (self.in_flight and rng.random() < 0.6):
                self.complete_step()
            else:
                self.send_step()

    def drain(self):
        while self.in_flight:
            self.complete_step()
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
