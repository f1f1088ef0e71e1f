"""Plans each step and commits its results: which sequences run, how many tokens, in which blocks and adapter slots."""

import time
from bisect import insort
from collections.abc import Callable
from functools import partial
from itertools import chain, count, islice
from math import inf

from ..core.config import SchedulerConfig
from ..core.messages import StateRows, StepTag, Verdict
from ..core.requests import DraftRef, Finish, Request, Update
from ..core.stats import EngineStats
from .block_pool import BlockPool
from .detokenizer import Detokenizer, Vocabulary
from .draft_assigner import DraftAssigner
from .draft_cache import DraftCache
from .draft_slots import DraftLoad
from .grammar_matcher import CompiledGrammar, GrammarMatcher
from .host_time import HostTime
from .plan import NO_PROPOSAL, Plan, Proposal, Proposals, ScheduledSequence
from .pools import Pools
from .prefix_keys import CacheScope
from .quarantine import Quarantine
from .sequence import Sequence
from .slots import AdapterLoad, AdapterSlots
from .speculation.proposer import Proposer
from .stats import SchedulerStats
from .stops import StopChecker
from .waiting import MAX_PASSED_OVER, ORDER, WaitingQueue


class Scheduler:
    """It holds all request state and does all allocation. It is synchronous, and has no tensors."""

    def __init__(self, config: SchedulerConfig, proposer: Proposer, vocabulary: Vocabulary | None = None) -> None:
        self._config = config
        self._proposer = proposer
        self._vocabulary = vocabulary
        self._target_pools = Pools("target", config.layout, config)
        self._draft_cache = DraftCache(config.draft_spec, config) if config.draft_spec else None
        self._is_draft_up = True  # False while the draft actor is lost
        self.drafts = DraftAssigner(config, proposer)
        self._quarantine = Quarantine()
        self._stats = SchedulerStats(config.enable_prefix_caching)
        self._slots = AdapterSlots(config.max_loras, self._stats.record_adapter_eviction)

        self._samples: dict[int, list[Sequence]] = {}  # These are the unfinished sequences, by request id.
        self._waiting = WaitingQueue(config.max_num_seqs, self._slots)
        self._running: list[Sequence] = []  # This is sorted by Sequence.order too.
        # Blocks and adapter slots that a step in flight still names are released when that step is committed.
        self._deferred_releases: dict[int, list[Callable[[], None]]] = {}
        self.epoch = 0
        self._num_plans = 0
        self._arrivals = count()
        self._sequence_ids = count(1)

    @property
    def _has_draft(self) -> bool:
        return self._is_draft_up and self._draft_cache is not None

    def add(self, request: Request, grammar: CompiledGrammar | None = None) -> None:
        arrival = next(self._arrivals)
        scope = CacheScope.of_target(request, arrival, self._config.enable_prefix_caching)
        samples = [self._new_sequence(request, arrival, index, scope, grammar) for index in range(request.n)]
        self._samples[request.request_id] = samples
        if request.adapter is not None:
            self._stats.record_adapter_lookup(self._slots.is_loaded(request.adapter.digest))
        self.set_draft(request.request_id, request.draft)
        self._waiting.add_request(samples)

    def _new_sequence(
        self, request: Request, arrival: int, index: int, scope: CacheScope, grammar: CompiledGrammar | None
    ) -> Sequence:
        token_ids = list(request.prompt_ids)
        detokenizer = None
        if request.text is not None:
            assert self._vocabulary is not None
            detokenizer = Detokenizer(self._vocabulary, token_ids, request.text)
        sequence = Sequence(
            next(self._sequence_ids),
            request,
            index,
            order=(request.priority, arrival, index),
            token_ids=token_ids,
            stop_checker=StopChecker(request.stopping, detokenizer),
            target=self._target_pools.new_table(token_ids, scope),
            draft=None,
            grammar=GrammarMatcher(grammar, request) if grammar else None,
        )
        if self._draft_cache is not None and self.drafts.fallback is not None:
            sequence.is_draft_loaded = self._draft_cache.switch(sequence, self.drafts.fallback)
        return sequence

    def set_draft(self, request_id: int, draft: DraftRef | None) -> None:
        """Changes a request's own draft, at any moment. Its sequences switch between two of their steps."""
        for sequence in self._samples.get(request_id, ()) if self._config.max_drafts else ():
            sequence.own_draft = draft
            self.drafts.is_active |= draft is not None

    def end(self, request_id: int, finish: Finish) -> list[Update]:
        """Ends a request from outside, at any moment. It may have finished already."""
        updates = []
        if samples := self._samples.pop(request_id, []):
            self._waiting.remove_request(samples)
        for sequence in samples:
            if sequence.target.blocks:
                self._stop_running(sequence)
            sequence.stop_checker.finish = finish
            updates.append(sequence.update(Verdict(), 0))
        return updates

    def awaits_admission(self, request_id: int) -> bool:
        """True if the request is still in the queue, and none of its samples has ever run."""
        samples = self._samples.get(request_id, [])
        return bool(samples) and samples[0].sample_index == 0 and samples[0].num_cached_tokens is None

    def start_loads(self) -> list[AdapterLoad]:
        """Gives slots to the waiting requests' adapters, before their turn, and returns the loads to start."""
        waiting = islice(self._waiting, MAX_PASSED_OVER if self._config.max_loras else 0)
        return self._slots.assign(sequence.request for sequence in waiting)

    def end_load(self, load: AdapterLoad, error: str | None = None) -> list[Update]:
        """Marks an adapter as loaded, or with an error, fails the requests that wait for it."""
        self._slots.end_load(load, has_failed=error is not None)
        if error is None:
            self._stats.record_adapter_load(load.name)
            return []
        failed = dict.fromkeys(s.request.request_id for s in self._waiting if s.request.adapter == load.adapter)
        return [update for request_id in failed for update in self.end(request_id, Finish("error", error=error))]

    def start_draft_loads(self) -> list[DraftLoad]:
        """Gives slots to the own drafts of the running sequences and the next in line, and returns the loads."""
        if not (self.drafts.is_active and self._is_draft_up and self._may_speculate()):
            return []
        next_in_line = self._waiting.next_in_line(len(self._running))
        # A sequence that waits for an adapter's slot may wait long, and must not keep a draft's slot from the others.
        upcoming = [s for s in next_in_line if not s.request.adapter or self._slots.has_slot(s.request.adapter.digest)]
        return self.drafts.start_loads(self._running, upcoming)

    def wants_microbatches(self) -> bool:
        """True if two plans should be in flight, so that one is drafted while the other is verified."""
        may_split = self._has_draft and not self._quarantine.running and self._may_speculate()
        return may_split and self._proposer.wants_microbatches(self._running)

    def _may_speculate(self) -> bool:
        return len(self._running) < (self._config.speculation.disable_by_batch_size or inf)

    def wants_run_ahead(self, host_time: HostTime) -> bool:
        """True if the next step should be planned without the verdicts of the one before it, and so without proposals.

        That saves the time for which the target would otherwise wait for the host between the two.
        """
        if not self._config.runs_ahead or self._quarantine.running:
            return False
        # A draft that reads the target's states cannot catch up later, and own drafts are assigned between steps.
        shared_draft = self._config.draft_spec
        if (shared_draft is not None and shared_draft.reads_states) or self._may_step_use_own_draft():
            return False
        num_full = 0
        for sequence in self._running:
            # A grammar's next mask needs the last token, and the next part of a prompt's scores needs the last part.
            if sequence.grammar is not None or sequence.wants_scoring:
                return False
            num_full += sequence.next_position >= sequence.target.num_allocated
        if num_full > self._target_pools.num_free_blocks:  # A sequence may have to be preempted.
            return False
        saved_s = self._proposer.savings(self._running) if self._may_speculate() else 0.0
        return saved_s <= host_time.seconds(len(self._running))

    def _may_step_use_own_draft(self) -> bool:
        """True if a sequence that runs, or that the next step may admit, has to do with an own draft."""
        if not self.drafts.is_active:
            return False
        num_seats = self._config.max_num_seqs - len(self._running)
        admissible = islice(self._waiting, num_seats and num_seats + MAX_PASSED_OVER)
        return any(map(self.drafts.is_concerned, chain(self._running, admissible)))

    def plan(self, is_microbatch: bool = False, is_ahead: bool = False) -> Plan | None:
        """Plans the next step, if anything can run.

        Sequences that are in flight in another plan are left out, unless this one `is_ahead`. Then at most one plan
        may be in flight, which must be ahead too, and `wants_run_ahead` must just have agreed.
        """
        plan = Plan(StepTag(self.epoch, self._num_plans), is_microbatch, self._has_draft and not is_ahead, is_ahead)
        for sequence in self._running if self.drafts.is_active else ():
            if sequence.in_flight is None:
                self.drafts.assign(sequence, self._draft_cache)
        if had_quarantine := bool(self._quarantine.running):
            self._plan_alone(plan, self._quarantine.running[0])
        else:
            self._plan_batch(plan)
        if not plan.scheduled:
            # A quarantined sequence may just have been admitted, or have preempted itself.
            has_changed = had_quarantine or self._quarantine.running
            return self.plan(is_ahead=is_ahead) if has_changed and not self._has_plan_in_flight() else None
        if self._target_pools.states is not None:  # This follows admission, so snapshots get only the slots left over.
            for scheduled in plan.scheduled:
                self._begin_state_step(scheduled)
        if self._draft_cache is not None and plan.has_draft:
            for scheduled in plan.scheduled:
                self._draft_cache.prepare(scheduled)
        if self.drafts.is_active:
            self.drafts.pin(plan)
        self._num_plans += 1
        return plan

    def _begin_state_step(self, scheduled: ScheduledSequence) -> None:
        sequence = scheduled.sequence
        state = sequence.target.state
        assert state is not None
        if sequence.earlier_in_flight is not None:
            state.follow_step()
        state.begin_step(scheduled.end, scheduled.end, awaits_token=scheduled.end > len(sequence.token_ids))

    def _has_plan_in_flight(self) -> bool:
        return bool(self._deferred_releases) or any(sequence.in_flight is not None for sequence in self._running)

    def _plan_alone(self, plan: Plan, sequence: Sequence) -> None:
        if not self._has_plan_in_flight() and self._make_room(sequence):
            self._schedule_chunk(plan, sequence, self._config.max_num_batched_tokens)

    def _plan_batch(self, plan: Plan) -> None:
        """Spends the token budget on decoding first, then on proposals, then on prompts."""
        budget = self._config.max_num_batched_tokens
        max_decodes = budget
        if plan.is_microbatch:
            max_decodes = min(budget, -(-sum(sequence.is_decoding for sequence in self._running) // 2))
        prefilling = self._plan_decodes(plan, max_decodes)
        budget -= len(plan.scheduled)
        plan.batch_size = max(1, -(-len(self._running) // (2 if plan.is_microbatch else 1)))

        may_admit = self._waiting and len(self._running) < self._config.max_num_seqs
        if plan.scheduled and not plan.is_ahead and self._may_speculate():
            budget -= self._plan_proposals(plan, budget // 2 if prefilling or may_admit else budget)
        for sequence in prefilling:
            # A prompt that lacks window blocks waits for the other sequences, unless none of them can run either.
            if budget and (plan.scheduled or self._make_room(sequence)) and sequence.target.blocks:
                budget -= self._schedule_chunk(plan, sequence, budget)
        self._admit(plan, budget)

    def _schedule_chunk(self, plan: Plan, sequence: Sequence, budget: int) -> int:
        """Plans as many of a sequence's tokens as the budget and the free blocks allow, and returns how many."""
        table = sequence.target
        start = sequence.next_position
        if num_tokens := min(table.step_end(start) - start, budget, table.capacity - start):
            table.grow(start + num_tokens)
            plan.only_decodes &= sequence.is_decoding
            self._schedule(plan, sequence, start, start + num_tokens)
        return num_tokens

    def _schedule(self, plan: Plan, sequence: Sequence, start: int, end: int) -> None:
        sequence.earlier_in_flight = sequence.in_flight
        sequence.in_flight = plan.tag.step_id
        sequence.planned_end = end
        plan.scheduled.append(ScheduledSequence(sequence, plan.tag.step_id, start, end))

    def _plan_decodes(self, plan: Plan, budget: int) -> list[Sequence]:
        """Plans a token for up to `budget` decoding sequences, and returns the sequences that have a prompt to read."""
        prefilling = []
        for sequence in list(self._running):
            if sequence.in_flight is not None and not plan.is_ahead:
                continue
            if sequence.awaits_token:
                if sequence.num_tokens_left == 1:  # The awaited token is its last.
                    continue
            elif sequence.in_flight is not None or not sequence.is_decoding:
                prefilling.append(sequence)
                continue
            start = sequence.next_position
            if len(plan.scheduled) < budget and self._make_room(sequence):
                self._schedule(plan, sequence, start, start + 1)
        return [sequence for sequence in prefilling if sequence.target.blocks]  # The others have been preempted.

    def _make_room(self, sequence: Sequence) -> bool:
        """Allocates KV space for the sequence's next token, preempting from the end of the order if needed.

        If the last in the order is in flight, this sequence sits the step out, so that no earlier one is preempted.
        """
        table = sequence.target
        length = sequence.next_position + 1
        if length <= table.num_allocated:
            return True
        while table.blocks and table.capacity < length and self._running[-1].in_flight is None:
            self.preempt(self._running[-1])
        if has_room := bool(table.blocks) and table.capacity >= length:
            table.grow(length)
        return has_room

    def _plan_proposals(self, plan: Plan, budget: int) -> int:
        """Grants the proposer's reservations within the budget, and returns how much of it they take.

        Proposals use only free blocks, so they never cause a preemption.
        """
        reservations = self._proposer.reserve(plan)
        left = budget
        for index, (scheduled, wanted) in enumerate(reservations.items()):
            table = scheduled.sequence.target
            fair_share = -(-left // (len(reservations) - index))
            scheduled.max_proposal = min(wanted.num_tokens, fair_share, table.capacity - scheduled.end)
            scheduled.max_draft_tokens = wanted.num_draft_tokens  # `plan` cuts this down to the draft's free blocks.
            table.grow(scheduled.end + scheduled.max_proposal)
            left -= scheduled.max_proposal
        return budget - left

    def _admit(self, plan: Plan, budget: int) -> None:
        """Starts waiting sequences, for as long as the budget and the free blocks last."""
        if not (budget and (next_in_line := self._waiting.next_in_line(len(self._running)))):
            return
        batch_size = max(1, len(self._running) + sum(sequence.passed_over_at is None for sequence in next_in_line))
        for sequence in self._waiting.admissible(self._running, self._num_plans):
            if not self._open_tables(sequence, batch_size):
                return
            self._waiting.remove(sequence)
            insort(self._running, sequence, key=ORDER)
            if (adapter := sequence.request.adapter) is not None:
                sequence.adapter_slot = self._slots.acquire(adapter.digest)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.target.num_computed
                sequence.admitted_at = time.monotonic()
                self._stats.record_admission(sequence)
            if not self._quarantine.admit(sequence):
                budget -= self._schedule_chunk(plan, sequence, budget)
            if not budget:
                return

    def _open_tables(self, sequence: Sequence, batch_size: int) -> bool:
        if self.drafts.is_active:
            self.drafts.assign(sequence, self._draft_cache)
        if self._draft_cache and self._has_draft and self._proposer.wants_draft_prefill(sequence, batch_size):
            return self._draft_cache.open(sequence)
        return sequence.target.open(sequence.max_cached)

    def preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks. It keeps its tokens and its place, and is recomputed when there is room."""
        self._stop_running(sequence)
        self._waiting.put(sequence)
        self._stats.record_preemption()

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._quarantine.remove(sequence)
        sequence.states = []
        tables = [table for table in (sequence.target, sequence.draft) if table is not None]
        releases: list[Callable[[], None]] = [holding.release for table in tables for holding in table.detach()]
        if (adapter := sequence.request.adapter) is not None:
            releases.append(partial(self._slots.release, adapter.digest))
        if sequence.in_flight is None:
            for release in releases:
                release()
        else:
            self._deferred_releases.setdefault(sequence.in_flight, []).extend(releases)
            sequence.in_flight = None
            sequence.earlier_in_flight = None

    def commit(
        self, plan: Plan, proposals: Proposals, verdicts: dict[ScheduledSequence, Verdict], states: object = None
    ) -> list[Update]:
        """Applies a step's verdicts. This is the only place where a sequence grows.

        A sequence without a verdict is planned again. If it has a recurrent state, which the step may or may not have
        changed, or if a later step has gone on from this one, it is recomputed. `states` refers to the hidden states
        that the target shared in this step.
        """
        updates = []
        for scheduled in plan.scheduled:
            if not scheduled.is_live:
                continue
            sequence = scheduled.sequence
            if is_followed := sequence.earlier_in_flight is not None:
                sequence.earlier_in_flight = None
            else:
                sequence.in_flight = None
            if (verdict := verdicts.get(scheduled)) is not None:
                updates += self._commit_sequence(scheduled, proposals.get(scheduled, NO_PROPOSAL), verdict, states)
            elif is_followed or any(table and table.state for table in (sequence.target, sequence.draft)):
                self.preempt(sequence)
        for release in self._deferred_releases.pop(plan.tag.step_id, ()):
            release()
        self.drafts.unpin(plan)
        num_proposed = sum(len(own.token_ids) + len(own.siblings) for s, own in proposals.items() if s in verdicts)
        self._stats.record_step(num_proposed + sum(s.end - s.start for s in verdicts))
        if not plan.only_decodes:
            self._stats.record_prefill(verdicts)
        return updates

    def _commit_sequence(
        self, scheduled: ScheduledSequence, proposal: Proposal, verdict: Verdict, states: object
    ) -> list[Update]:
        sequence = scheduled.sequence
        request_id = sequence.request.request_id
        num_emitted = sequence.extend(verdict)
        num_accepted = max(0, len(verdict.token_ids) - 1)
        if num_emitted or verdict.error is None:  # Otherwise it would free the block for the next step's token.
            sequence.target.advance(scheduled.end + num_accepted)
        if self._draft_cache is not None:
            rows = StateRows(states, verdict.shared_rows) if verdict.shared_rows else None
            self._draft_cache.commit(scheduled, proposal.draft_read, rows)
        self._quarantine.record_progress(sequence, scheduled.end + num_accepted)
        draft_source = self._draft_cache.spec.method if self._draft_cache else ""
        self._stats.record_verdict(sequence, proposal, verdict.token_ids[:-1], num_emitted, draft_source)

        # A draft that caches states reads the prompt a step after the target. The other samples share its blocks too.
        finish = sequence.stop_checker.finish
        is_draft_behind = sequence.draft and sequence.states and sequence.num_output == 1 and not finish
        if num_emitted and not is_draft_behind:
            self._waiting.fork(sequence)
        updates = [sequence.update(verdict, num_emitted)] if num_emitted or verdict.prompt_logprobs else []
        if finish:
            if digest := sequence.speculation.own_draft_digest:
                self.drafts.slots.record_success(digest, sequence.admitted_at)
            self._stop_running(sequence)
            self._samples[request_id].remove(sequence)
            if not self._samples[request_id]:
                del self._samples[request_id]
        elif error := (sequence.grammar and sequence.grammar.error) or verdict.error:
            updates += self.end(request_id, Finish("error", error=error))
        return updates

    def record_crash(self, plan: Plan, proposals: Proposals, reason: str, ahead: Plan | None = None) -> list[Update]:
        """Counts a lost target against the step that it was running, and fails a request that ran alone in it.

        `ahead` is a step that was sent ahead. The target may have begun it before it replied to the first.
        """
        updates = []
        live = plan.live() + (ahead.live() if ahead else [])
        positions = {s.sequence: s.end + len(proposals.get(s, NO_PROPOSAL).token_ids) for s in live}
        for sequence, position in positions.items():
            if self._quarantine.record_crash(sequence, position):
                times = self._quarantine.crash_count(sequence)
                error = f"the target was lost {times} times while it ran this request: {reason}"
                updates += self.end(sequence.request.request_id, Finish("error", error=error))
        return updates

    def set_draft_pool(self, config: SchedulerConfig) -> None:
        """Takes in the pool that the first own draft has set up, in an engine without a shared draft."""
        assert self._draft_cache is None and config.draft_spec is not None
        self._draft_cache = DraftCache(config.draft_spec, config)

    def reset_draft(self, has_draft: bool) -> None:
        """Forgets all that a lost or replaced draft actor held. No plan may be in flight."""
        self._is_draft_up = has_draft
        self.drafts.slots.forget_weights()
        if self._draft_cache is None:
            return
        for sequence in self._running:
            self._draft_cache.drop(sequence)
        for pool in self._draft_cache.pools or ():
            pool.forget_prefixes()
        if self._config.draft_spec is None:  # The new actor starts without a pool.
            self.drafts.forget_pool(chain.from_iterable(self._samples.values()))
            self._draft_cache = None

    def new_epoch(self) -> None:
        """Forgets all that a lost target held. Running sequences go back to the queue, and plans in flight are void."""
        self.epoch += 1
        for sequence in list(self._running):
            self._stop_running(sequence)
            self._waiting.put(sequence)
        while self._deferred_releases:
            for release in self._deferred_releases.popitem()[1]:
                release()
        for pool in self._pools():
            pool.forget_prefixes()
        self._slots.forget_weights()

    def reset_prefix_cache(self, preempts: bool) -> bool:
        """Empties every pool's prefix cache. If sequences are running, it `preempts` them or returns False."""
        if self._running and not preempts:
            return False
        for sequence in list(self._running):
            self.preempt(sequence)
        for pool in self._pools():
            pool.forget_prefixes()
        return True

    def _pools(self) -> list[BlockPool]:
        draft_pools = self._draft_cache.pools if self._draft_cache else None
        return [*self._target_pools, *(draft_pools or ())]

    def check_idle(self) -> None:
        """Raises AssertionError if a request, a block or an adapter slot is still held."""
        assert not (self._samples or self._running or self._deferred_releases)
        self._waiting.check_idle()
        for pool in self._pools():
            pool.check_idle()
        self._slots.check_idle()
        self.drafts.check_idle()

    def stats(self) -> EngineStats:
        stats = self._stats.snapshot(len(self._running), len(self._waiting), self._target_pools.usage)
        stats.num_kv_blocks = self._config.num_blocks
        stats.block_size = self._config.block_size
        return self.drafts.slots.with_counters(stats)
