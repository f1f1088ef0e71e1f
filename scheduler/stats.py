"""The scheduler's counters."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ..core.stats import OTHER_ADAPTERS, EngineStats, SpeculationStats
from .plan import Proposal, ScheduledSequence
from .sequence import Sequence

_MAX_COUNTED_ADAPTERS = 2048  # Any further adapters are counted together.
_MAX_OUTCOMES = 512


class _Outcome(NamedTuple):
    """All that the counters take from one verified proposal. A batch has few different ones."""

    sources: tuple[str, ...]
    num_accepted: int
    num_emitted: int
    own_draft_digest: str | None
    draft_source: str


@lru_cache(_MAX_OUTCOMES)
def _counts(outcome: _Outcome) -> SpeculationStats:
    counts = SpeculationStats.of_proposal(outcome.sources, outcome.num_accepted, outcome.num_emitted)
    if outcome.own_draft_digest and (own := counts.by_source.get(outcome.draft_source)):
        return replace(counts, own_draft=own, own_draft_digest=outcome.own_draft_digest)
    return counts


def _times(counts: SpeculationStats, number: int) -> SpeculationStats:
    if number == 1:
        return counts
    half = _times(counts, number // 2)
    return half + half + counts if number % 2 else half + half


def _key(name: str, counted: Collection[str]) -> str:
    """Returns the name under which an adapter is counted, given the names that are counted so far."""
    return name if name in counted or len(counted) < _MAX_COUNTED_ADAPTERS else OTHER_ADAPTERS


class SchedulerStats:
    """The running totals behind EngineStats."""

    def __init__(self, has_prefix_cache: bool) -> None:
        self._has_prefix_cache = has_prefix_cache
        self._stats = EngineStats()
        # These are yet to be added to the totals, which takes longer than counting them. The name is the adapter's.
        self._outcomes: Counter[tuple[str, _Outcome]] = Counter()

    def record_admission(self, sequence: Sequence) -> None:
        """Counts the prompt of a sequence that runs for the first time."""
        if sequence.sample_index == 0:
            self._stats.num_prompt_tokens += len(sequence.token_ids)
            if self._has_prefix_cache:
                self._stats.prefix_cache_queries += len(sequence.token_ids)
                self._stats.prefix_cache_hits += sequence.target.num_computed

    def record_prefill(self, step: Iterable[ScheduledSequence]) -> None:
        for scheduled in step:
            end = min(scheduled.end, len(scheduled.sequence.request.prompt_ids))
            self._stats.num_computed_prompt_tokens += max(0, end - scheduled.start)

    def record_adapter_lookup(self, is_resident: bool) -> None:
        self._stats.lora_cache_queries += 1
        self._stats.lora_cache_hits += is_resident

    def record_adapter_load(self, name: str) -> None:
        loads = self._stats.lora_loads_by_adapter
        loads[_key(name, loads)] += 1

    def record_adapter_eviction(self, name: str) -> None:
        evictions = self._stats.lora_evictions_by_adapter
        evictions[_key(name, evictions)] += 1

    def record_preemption(self) -> None:
        self._stats.num_preemptions += 1

    def record_step(self, num_tokens: int) -> None:
        self._stats.steps_by_size[num_tokens] += 1

    def record_verdict(
        self, sequence: Sequence, proposal: Proposal, accepted: tuple[int, ...], num_emitted: int, draft_source: str
    ) -> None:
        """`draft_source` is the name under which the proposal credits a draft's tokens."""
        self._stats.num_generation_tokens += num_emitted
        if not proposal.token_ids:
            return
        sources = proposal.sources_along(accepted) if proposal.siblings else proposal.sources
        outcome = _Outcome(sources, len(accepted), num_emitted, sequence.draft_id, draft_source)
        sequence.speculation += _counts(outcome)
        self._outcomes[sequence.request.adapter_name, outcome] += 1
        if len(self._outcomes) > _MAX_OUTCOMES:
            self._add_outcomes()

    def _add_outcomes(self) -> None:
        by_adapter = self._stats.speculation_by_adapter
        for (name, outcome), number in self._outcomes.items():
            counts = _times(_counts(outcome), number)
            self._stats.speculation += counts
            key = _key(name, by_adapter)
            by_adapter[key] = by_adapter.get(key, SpeculationStats()) + counts
        self._outcomes.clear()

    def snapshot(self, num_running: int, num_waiting: int, kv_cache_usage: float) -> EngineStats:
        self._add_outcomes()
        return replace(
            self._stats,
            steps_by_size=self._stats.steps_by_size.copy(),
            speculation_by_adapter=self._stats.speculation_by_adapter.copy(),
            lora_loads_by_adapter=self._stats.lora_loads_by_adapter.copy(),
            lora_evictions_by_adapter=self._stats.lora_evictions_by_adapter.copy(),
            num_running=num_running,
            num_waiting=num_waiting,
            kv_cache_usage=kv_cache_usage,
        )
