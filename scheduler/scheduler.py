"""Plans steps and commits their results: who runs, how many tokens, in which blocks and adapter slots."""

import time
from bisect import insort
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count, islice
from math import inf
from operator import attrgetter

from ..core.config import SchedulerConfig
from ..core.messages import StateRows, StepTag, Verdict
from ..core.requests import Finish, Request, Update
from ..core.stats import EngineStats
from .detokenizer import Detokenizer, Vocabulary
from .grammar_matcher import Compiled, GrammarMatcher
from .kv import BlockPool, BlockTable
from .sequence import Plan, ScheduledSequence, Sequence
from .slots import AdapterSlots, Load
from .speculation.proposer import Proposer
from .stats import SchedulerStats
from .stops import StopChecker

# Steps for which later requests on loaded adapters may overtake one that finds every slot taken.
SLOT_PATIENCE = 16
_MAX_PASSED_OVER = 256  # keeps a step's cost independent of the queue's length
# A sequence that was in this many lost steps runs alone, until it is past them or one more has been its fault.
SUSPECT_STRIKES = 2
_ORDER = attrgetter("order")


class Scheduler:
    def __init__(self, config: SchedulerConfig, proposer: Proposer, vocabulary: Vocabulary | None = None) -> None:
        self._config, self._proposer, self._vocabulary = config, proposer, vocabulary
        pool = partial(
            BlockPool,
            num_blocks=config.num_blocks,
            block_size=config.block_size,
            prefix_caching=config.enable_prefix_caching,
        )
        self._target_pool = pool("target")
        self._draft_pool = pool("draft") if config.draft_spec and config.draft_spec.has_cache else None
        self.slots = AdapterSlots(config.max_loras)

        self._samples: dict[int, list[Sequence]] = {}  # the unfinished ones, by request id
        self._waiting: list[Sequence] = []  # sorted by order, like the next
        self._running: list[Sequence] = []
        self._unforked: dict[Sequence, list[Sequence]] = {}  # samples that wait to share the first one's prompt blocks
        self._deferred: dict[ScheduledSequence, list[Callable[[], None]]] = {}  # releases that wait for a plan to land
        self._suspects: list[Sequence] = []  # those of them that are running
        self.epoch = self._num_plans = self._num_arrivals = 0
        self._sequence_ids = count(1)
        self._tally = SchedulerStats(config.enable_prefix_caching)

    def add(self, request: Request, grammar: Compiled | None = None) -> None:
        self._num_arrivals += 1
        samples = [self._sample(request, index, grammar) for index in range(request.n)]
        first, *others = self._samples[request.request_id] = samples
        if others and self._config.enable_prefix_caching:
            self._unforked[first], others = others, []
        self._enqueue([first, *others])

    def _sample(self, request: Request, index: int, grammar: Compiled | None) -> Sequence:
        token_ids = list(request.prompt_ids)
        detokenizer = None
        if request.text is not None:
            assert self._vocabulary is not None
            detokenizer = Detokenizer(self._vocabulary, token_ids, request.text)
        return Sequence(
            next(self._sequence_ids),
            request,
            index,
            order=(request.priority, self._num_arrivals, index),
            token_ids=token_ids,
            ending=StopChecker(request.stopping, detokenizer),
            target=BlockTable(self._target_pool, token_ids, request.owner),
            draft=self._proposer.draft_table(self._draft_pool, request, token_ids) if self._draft_pool else None,
            guide=GrammarMatcher(grammar, request) if grammar else None,
        )

    def _enqueue(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            insort(self._waiting, sequence, key=_ORDER)

    def end(self, request_id: int, finish: Finish) -> list[Update]:
        """Ends a request from outside, at any moment. It may have finished already."""
        updates = []
        samples = self._samples.pop(request_id, [])
        unforked = set(self._unforked.pop(samples[0], ())) if samples else set()
        for sequence in samples:
            if sequence.target.blocks:
                self._stop_running(sequence)
            elif sequence not in unforked:
                self._waiting.remove(sequence)
            sequence.ending.finish = finish
            updates.append(sequence.update(Verdict(), 0))
        return updates

    def awaits_admission(self, request_id: int) -> bool:
        """A request whose first sample has ended has begun."""
        samples = self._samples.get(request_id, [])
        return bool(samples) and samples[0].sample_index == 0 and samples[0].num_cached_tokens is None

    def start_loads(self) -> list[Load]:
        """Also for requests whose turn has not come, so that they need not wait when it does."""
        waiting = islice(self._waiting, _MAX_PASSED_OVER if self._config.max_loras else 0)
        return self.slots.stock(adapter for sequence in waiting if (adapter := sequence.request.adapter))

    def end_load(self, load: Load, error: str | None = None) -> list[Update]:
        self.slots.end_load(load, has_failed=error is not None)
        failed = (
            {s.request.request_id: None for s in self._waiting if s.request.adapter == load.adapter} if error else {}
        )
        return [update for request_id in failed for update in self.end(request_id, Finish("error", error=error))]

    def wants_halves(self) -> bool:
        return not self._suspects and self._may_speculate() and self._proposer.wants_halves(self._running)

    def _may_speculate(self) -> bool:
        return len(self._running) < (self._config.speculation.disable_by_batch_size or inf)

    def plan(self, is_half: bool = False) -> Plan | None:
        """Decoding comes first, then proposals, then prompts. Sequences in another plan in flight are left out."""
        plan = Plan(StepTag(self.epoch, self._num_plans), is_half)
        if had_suspect := bool(self._suspects):
            self._plan_suspect(plan, self._suspects[0])
        else:
            self._plan_all(plan)
        if not plan.entries:  # a suspect may have been admitted, or have preempted itself
            return self.plan() if (had_suspect or self._suspects) and not self._is_flying() else None
        self._num_plans += 1
        return plan

    def _is_flying(self) -> bool:
        return bool(self._deferred) or any(sequence.flight for sequence in self._running)

    def _plan_suspect(self, plan: Plan, sequence: Sequence) -> None:
        if not self._is_flying() and self._make_room(sequence):
            self._enter(plan, sequence, self._config.max_num_batched_tokens)
            self._proposer.prepare(plan)

    def _plan_all(self, plan: Plan) -> None:
        budget, is_half = self._config.max_num_batched_tokens, plan.is_half
        share = -(-sum(sequence.is_decoding for sequence in self._running) // 2) if is_half else budget
        budget -= self._plan_decodes(plan, min(share, budget))
        plan.load = max(1, -(-len(self._running) // (1 + is_half)))
        prefilling = [s for s in self._running if s.flight is None and not s.is_decoding]
        may_admit = self._waiting and len(self._running) < self._config.max_num_seqs
        budget -= self._plan_proposals(plan, budget // 2 if prefilling or may_admit else budget)
        for sequence in prefilling:
            if budget:
                budget -= self._enter(plan, sequence, budget)
        self._admit(plan, budget)

    def _enter(self, plan: Plan, sequence: Sequence, budget: int) -> int:
        num_tokens = min(sequence.num_uncomputed, budget)
        sequence.flight = ScheduledSequence(
            sequence, sequence.target.num_computed, sequence.target.num_computed + num_tokens
        )
        plan.entries.append(sequence.flight)
        return num_tokens

    def _plan_decodes(self, plan: Plan, budget: int) -> int:
        for sequence in list(self._running):
            if sequence.flight is not None or not sequence.is_decoding or len(plan.entries) == budget:
                continue
            if self._make_room(sequence):
                self._enter(plan, sequence, 1)
        return len(plan.entries)

    def _make_room(self, sequence: Sequence) -> bool:
        """For its newest token. If the last in the order is in another plan, this one waits for that to land."""
        table, length = sequence.target, len(sequence.token_ids)
        while table.blocks and table.capacity < length and self._running[-1].flight is None:
            self.preempt(self._running[-1])
        if has_room := bool(table.blocks) and table.capacity >= length:
            table.grow(length)
        return has_room

    def _plan_proposals(self, plan: Plan, budget: int) -> int:
        """Proposals use only blocks that are free, so they never cause a preemption."""
        self._proposer.prepare(plan)
        if not self._may_speculate():
            return 0
        left = budget
        for index, entry in enumerate(plan.entries):
            sequence = entry.sequence
            fair_share = -(-left // (len(plan.entries) - index))
            room = sequence.target.capacity - entry.end
            if limit := min(self._config.max_proposal, sequence.max_proposal, fair_share, room):
                entry.max_proposal = self._proposer.reserve(plan, entry, limit)
                sequence.target.grow(entry.end + entry.max_proposal)
                left -= entry.max_proposal
        return budget - left

    def _admit(self, plan: Plan, budget: int) -> None:
        index, draining = 0, False
        next_in_line = self._waiting[: self._config.max_num_seqs - len(self._running)]
        load = max(1, len(self._running) + sum(sequence.passed_over_at is None for sequence in next_in_line))
        while budget and index < min(len(self._waiting), _MAX_PASSED_OVER):
            if len(self._running) >= self._config.max_num_seqs:
                return
            sequence = self._waiting[index]
            adapter = sequence.request.adapter
            if adapter is not None and (draining or not self.slots.is_loaded(adapter.digest)):
                if not self.slots.has_slot(adapter.digest):
                    if sequence.passed_over_at is None:
                        sequence.passed_over_at = self._num_plans
                    # From here on no adapter gains a user, so a slot must come free for this sequence.
                    draining = draining or self._num_plans - sequence.passed_over_at >= SLOT_PATIENCE
                index += 1
                continue
            if not self._proposer.open(sequence, load):
                return
            del self._waiting[index]
            insort(self._running, sequence, key=_ORDER)
            if adapter is not None:
                sequence.adapter_slot = self.slots.acquire(adapter.digest)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens, sequence.admitted_at = sequence.target.num_computed, time.monotonic()
                self._tally.admission(sequence)
            if sequence.strikes >= SUSPECT_STRIKES:
                self._suspects.append(sequence)
            else:
                budget -= self._enter(plan, sequence, budget)

    def preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens and its place in the order, and is recomputed when there is room."""
        self._stop_running(sequence)
        self._enqueue([sequence])
        self._tally.preemption()

    def _acquit(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._acquit(sequence)
        sequence.states = []
        tables = [table for table in (sequence.target, sequence.draft) if table is not None]
        releases: list[Callable[[], None]] = [partial(table.pool.release, table.detach()) for table in tables]
        if (adapter := sequence.request.adapter) is not None:
            releases.append(partial(self.slots.release, adapter.digest))
        if sequence.flight is None:
            for release in releases:
                release()
        else:
            self._deferred[sequence.flight], sequence.flight = releases, None

    def commit(self, plan: Plan, verdicts: dict[ScheduledSequence, Verdict]) -> list[Update]:
        """The only place where a sequence grows. A live entry without a verdict is simply planned again."""
        updates = []
        for entry in plan.entries:
            if entry.is_live:
                entry.sequence.flight = None
                if entry in verdicts:
                    updates += self._commit_entry(entry, verdicts[entry], plan.states)
            for release in self._deferred.pop(entry, ()):
                release()
        self._tally.step(sum(entry.end - entry.start + len(entry.proposal) for entry in verdicts))
        return updates

    def _commit_entry(self, entry: ScheduledSequence, verdict: Verdict, states: object) -> list[Update]:
        sequence, request_id = entry.sequence, entry.sequence.request.request_id
        num_emitted = sequence.extend(verdict)
        num_accepted = max(0, len(verdict.token_ids) - 1)
        sequence.target.advance(entry.end + num_accepted)
        if sequence.strikes and entry.end + num_accepted >= sequence.struck_at:
            sequence.strikes = 0
            self._acquit(sequence)
        self._proposer.observe(entry, StateRows(states, verdict.shared_rows) if verdict.shared_rows else None)

        self._tally.verdict(entry, num_accepted, num_emitted)

        # EAGLE-3 reads the prompt a step after the target, and the other samples need the blocks of both.
        is_early = sequence.draft and sequence.states and sequence.num_output == 1 and not sequence.ending.finish
        if num_emitted and not is_early:
            self._enqueue(self._unforked.pop(sequence, ()))
        updates = [sequence.update(verdict, num_emitted)] if num_emitted or verdict.prompt_logprobs else []
        if sequence.ending.finish:
            self._stop_running(sequence)
            self._samples[request_id].remove(sequence)
            if not self._samples[request_id]:
                del self._samples[request_id]
        elif error := (sequence.guide and sequence.guide.error) or verdict.error:
            updates += self.end(request_id, Finish("error", error=error))
        return updates

    def blame(self, plan: Plan, reason: str) -> list[Update]:
        """For the step in which the target was lost. Only a suspect, which ran alone, can be found guilty."""
        updates = []
        for entry in plan.live_entries():
            sequence = entry.sequence
            sequence.strikes, sequence.struck_at = sequence.strikes + 1, entry.end + len(entry.proposal)
            if sequence in self._suspects:
                error = f"the target was lost {sequence.strikes} times while it ran this request: {reason}"
                updates += self.end(sequence.request.request_id, Finish("error", error=error))
        return updates

    def set_drafting(self, has_draft: bool) -> None:
        """With no plan in flight. A new draft holds nothing of what the old one read."""
        self._proposer.set_drafting(has_draft)
        for sequence in self._running:
            sequence.states = []
            if sequence.draft is not None:
                sequence.draft.pool.release(sequence.draft.detach())
        if self._draft_pool is not None:
            self._draft_pool.forget_prefixes()

    def new_epoch(self) -> None:
        """For a target that is lost: nothing on it survives, and no plan in flight counts."""
        self.epoch += 1
        for sequence in list(self._running):
            self._stop_running(sequence)
            self._enqueue([sequence])
        while self._deferred:
            for release in self._deferred.popitem()[1]:
                release()
        for pool in self._pools():
            pool.forget_prefixes()
        self.slots.forget_weights()

    def _pools(self) -> list[BlockPool]:
        return [pool for pool in (self._target_pool, self._draft_pool) if pool is not None]

    def check_idle(self) -> None:
        assert not (self._samples or self._waiting or self._running or self._unforked or self._deferred)
        for pool in self._pools():
            pool.check_idle()
        self.slots.check_idle()

    def stats(self) -> EngineStats:
        usage = 1 - self._target_pool.num_free / self._target_pool.num_blocks
        return self._tally.read(len(self._running), len(self._waiting), usage)
