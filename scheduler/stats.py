"""The scheduler's counters."""

from dataclasses import replace

from ..core.stats import EngineStats, SpeculationStats
from .plan import Proposal
from .sequence import Sequence

_MAX_COUNTED_ADAPTERS = 2048  # Any further adapters are counted together.


class SchedulerStats:
    """The running totals behind EngineStats."""

    def __init__(self, has_prefix_cache: bool) -> None:
        self._has_prefix_cache = has_prefix_cache
        self._stats = EngineStats()

    def record_admission(self, sequence: Sequence) -> None:
        """Counts the prompt of a sequence that runs for the first time."""
        if sequence.sample_index == 0:
            self._stats.num_prompt_tokens += len(sequence.token_ids)
            if self._has_prefix_cache:
                self._stats.prefix_cache_queries += len(sequence.token_ids)
                self._stats.prefix_cache_hits += sequence.target.num_computed

    def record_preemption(self) -> None:
        self._stats.num_preemptions += 1

    def record_step(self, num_tokens: int) -> None:
        self._stats.steps_by_size[num_tokens] += 1

    def record_verdict(
        self, sequence: Sequence, proposal: Proposal, num_accepted: int, num_emitted: int, draft_source: str
    ) -> None:
        """`draft_source` is the name under which the proposal credits a draft's tokens."""
        self._stats.num_generation_tokens += num_emitted
        if not proposal.token_ids:
            return
        step = SpeculationStats.of_proposal(proposal.sources, num_accepted, num_emitted)
        if sequence.draft_id and draft_source in step.by_source:
            step = replace(step, own_draft=step.by_source[draft_source], own_draft_digest=sequence.draft_id)
        sequence.speculation += step
        self._stats.speculation += step
        by_adapter = self._stats.speculation_by_adapter
        name = sequence.request.adapter_name
        if name not in by_adapter and len(by_adapter) >= _MAX_COUNTED_ADAPTERS:
            name = "(other)"
        by_adapter[name] = by_adapter.get(name, SpeculationStats()) + step

    def snapshot(self, num_running: int, num_waiting: int, kv_cache_usage: float) -> EngineStats:
        return replace(
            self._stats,
            steps_by_size=self._stats.steps_by_size.copy(),
            speculation_by_adapter=self._stats.speculation_by_adapter.copy(),
            num_running=num_running,
            num_waiting=num_waiting,
            kv_cache_usage=kv_cache_usage,
        )
