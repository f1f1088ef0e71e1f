"""Random traffic with own drafts that load, fail, are swapped and are evicted, on workers that check every read."""

import random
from dataclasses import replace

import pytest

from outrider.core.cache_layout import CacheLayout
from outrider.core.requests import DraftRef
from outrider.scheduler.scheduler import Scheduler
from outrider.scheduler.speculation.combined import CombinedProposer
from support.simulation import Simulation

DRAFTS = [None, *(DraftRef(digest, None) for digest in "XYZ")]


class OwnDrafts(Simulation):
    """Its draft actor frees a draft as soon as the scheduler evicts it. A cache entry names the draft that wrote it."""

    def __init__(self, rng, has_shared, **settings):
        super().__init__(rng, **settings)
        speculation = self.config.speculation.model_copy(update={"max_drafts": rng.choice([1, 2])})
        self.config = replace(self.config, speculation=speculation)
        self.has_shared = has_shared
        self.named = {}  # These are the own drafts of each plan in flight.
        at_start = self.config if has_shared else replace(self.config, draft_spec=None)
        self.proposer = CombinedProposer(at_start, self.costs, self)
        self.scheduler = Scheduler(at_start, self.proposer)

    def new_draft(self):
        self.draft_loads = []
        return super().new_draft()

    def replace_workers(self):
        """Replaces the target alone, so that the drafts stay as they are."""
        kept = {name: vars(self)[name] for name in ("draft", "draft_loads") if name in vars(self)}
        super().replace_workers()
        vars(self).update(kept)

    def add(self, *arguments, **settings):
        return super().add(*arguments, draft=self.rng.choice(DRAFTS), **settings)

    async def propose(self, batch):
        slots = self.scheduler.drafts.slots
        assert all(slots.is_resident(item.draft_id) if item.draft_id else self.has_shared for item in batch.items)
        return await super().propose(batch)

    def send_step(self):
        rng = self.rng
        slots = self.scheduler.drafts.slots
        if self.requests and rng.random() < 0.1:
            self.scheduler.set_draft(rng.choice(list(self.requests)), rng.choice(DRAFTS))
        self.draft_loads += self.scheduler.start_draft_loads()
        assert len(slots.digests) <= self.config.max_drafts
        assert all(self.named[plan] <= slots.digests for plan, *_ in self.in_flight if plan.has_draft)
        has_pool = self.scheduler._draft_cache is not None
        if self.draft_loads and rng.random() < 0.5 and (has_pool or not self.in_flight):
            error = "refused" if rng.random() < 0.03 else None
            slots.end_load(self.draft_loads.pop(0), error)
            if not has_pool and error is None:
                self.scheduler.set_draft_pool(self.config)
                self.proposer.set_draft_pool(self.config)
        was_sent = super().send_step()
        self.named = {
            plan: self.named.get(
                plan, {s.sequence.draft_id for s in plan.scheduled if s.sequence.is_draft_loaded} - {""}
            )
            for plan, *_ in self.in_flight
        }
        return was_sent


@pytest.mark.parametrize(
    ("method", "has_shared"),
    [
        pytest.param(method, has_shared, marks=() if (method, has_shared) == ("eagle3", True) else pytest.mark.slow)
        for method in ("draft_model", "hybrid", "mlp_speculator", "eagle3")
        for has_shared in (True, False)
    ],
)
def test_no_draft_reads_anothers_cache_or_runs_after_its_eviction(method, has_shared):
    settings = {"method": method, "num_blocks": 40}
    if method == "hybrid":
        settings |= {"method": "draft_model", "draft_layout": CacheLayout(1, 1, 6, 1)}
    totals = []
    for seed in range(6):
        simulation = OwnDrafts(
            random.Random(seed), has_shared, adaptive=seed % 4 == 3, overlap=seed % 2 == 1, **settings
        )
        simulation.run_random_traffic()
        simulation.drain()
        totals.append(simulation.scheduler.stats())
    assert any(stats.num_draft_evictions for stats in totals)
    assert any(stats.speculation.own_draft.num_draft_tokens for stats in totals)
