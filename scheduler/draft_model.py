"""Guesses with a draft model, and keeps that model's KV cursor for each sequence."""

from dataclasses import replace

from ..core.config import SchedulerConfig
from ..core.messages import DraftBatch, DraftItem, Draw
from .proposer import Proposer
from .sequence import Entry, Plan, Sequence
from .workers import Draft

# Under this chance that a proposal stands whole, one more draft step is expected to cost more than it saves.
_MIN_CONFIDENCE = 0.4


class DraftModelProposer(Proposer):
    def __init__(self, config: SchedulerConfig, draft: Draft) -> None:
        self._config, self._draft = config, draft

    def reserve(self, entry: Entry, limit: int) -> int:
        return min(limit, self._config.draft_max_model_len - entry.end) if self._open(entry.sequence) else 0

    def _open(self, sequence: Sequence) -> bool:
        """Whether the draft follows this sequence, in which case it now has blocks for all its tokens."""
        table, length = sequence.draft, len(sequence.token_ids)
        assert table is not None
        if length >= self._config.draft_max_model_len or sequence.max_proposal < 1:
            table.pool.release(table.detach())
            return False
        if not table.blocks:
            return table.open()
        if table.capacity < length:
            return False
        table.grow(length)
        return True

    async def propose(self, plan: Plan) -> None:
        budget, adaptive = self._config.max_num_batched_tokens, self._config.speculation.adaptive
        items: dict[Entry, DraftItem] = {}
        for entry in plan.live_entries():
            sequence, table = entry.sequence, entry.sequence.draft
            assert table is not None
            count = entry.max_proposal
            # A prompt is read as the target reads it. Tokens decoded without the draft wait until it is wanted again.
            if (sequence.is_decoding and not count) or not self._open(sequence):
                continue
            end = min(entry.end, table.num_computed + budget)
            if end <= table.num_computed:
                continue
            budget -= end - table.num_computed
            # The draft reads every proposed token but the last.
            count = min(count, table.capacity - end + 1) if end == entry.end else 0
            table.grow(end + count - 1)
            draw, stopping = self._draw(sequence) if count else None, sequence.request.stopping
            endings = stopping.end_token_ids | stopping.stop_token_ids if adaptive else frozenset()
            items[entry] = DraftItem(sequence.chunk(table, end), draw, count, endings)
        if not items:
            return

        min_confidence = _MIN_CONFIDENCE if adaptive else 0.0
        reply = await self._draft.propose(DraftBatch(plan.tag, tuple(items.values()), min_confidence))
        if reply.tag != plan.tag:
            return
        for (entry, item), proposal in zip(items.items(), reply.proposals, strict=True):
            entry.proposal = proposal
            entry.draft_end = item.chunk.start + len(item.chunk.token_ids)

    def _draw(self, sequence: Sequence) -> Draw:
        draw = sequence.next_draw()
        if self._config.speculation.draft_sample_method == "greedy":
            return replace(draw, sampling=replace(draw.sampling, temperature=0.0))
        return draw

    def observe(self, entry: Entry, num_accepted: int) -> None:
        if entry.draft_end is not None:
            assert entry.sequence.draft is not None
            entry.sequence.draft.advance(entry.draft_end + min(num_accepted, max(0, len(entry.proposal) - 1)))
