"""Turns the policy's orders into calls to the draft, and notes what the draft has read."""

from dataclasses import dataclass, replace

from ...core.config import SchedulerConfig
from ...core.messages import DraftBatch, DraftItem, DraftOutput, EarlyExit
from ..sequence import Plan, ScheduledSequence, Sequence
from ..workers import Draft
from .drafters import Drafter


@dataclass(frozen=True, slots=True)
class Order:
    """What the draft is asked to guess for one sequence."""

    lead: tuple[int, ...] = ()  # the guesses after which it goes on
    count: int = 0
    early_exit: EarlyExit | None = None


_NO_ORDER = Order()


class DraftCalls:
    def __init__(self, config: SchedulerConfig, draft: Draft) -> None:
        self._speculation, self._budget, self._draft = config.speculation, config.max_num_batched_tokens, draft

    def with_draw(self, item: DraftItem, sequence: Sequence, order: Order) -> DraftItem:
        metadata = sequence.sampling_metadata()
        for token_id in order.lead:
            metadata = metadata.after(token_id)
        if self._speculation.draft_sample_method == "greedy":
            metadata = replace(metadata, sampling=replace(metadata.sampling, temperature=0.0))
        endings = sequence.request.stopping.ending_ids if self._speculation.adaptive else frozenset()
        vocab_size = adapter.vocab_size if (adapter := sequence.request.adapter) else 0
        return DraftItem(item.chunk, item.max_tokens, item.states, metadata, order.early_exit, endings, vocab_size)

    def items(
        self, drafter: Drafter, entries: list[ScheduledSequence], orders: dict[ScheduledSequence, Order]
    ) -> dict[ScheduledSequence, DraftItem]:
        """An entry without an order may still have something to read. Each is told whether to share its states."""
        budget, items = self._budget, {}
        for entry in entries:
            order = orders.get(entry, _NO_ORDER)
            item = drafter.item(entry, order.lead, order.count, budget)
            entry.shares_states = drafter.wants_states(entry.sequence)
            if item is not None:
                budget -= len(item.chunk.token_ids)
                items[entry] = self.with_draw(item, entry.sequence, order) if item.max_tokens else item
        return items

    async def send(
        self, plan: Plan, items: dict[ScheduledSequence, DraftItem], min_margin: float = 0.0, planned_tokens: int = 0
    ) -> dict[ScheduledSequence, DraftOutput]:
        """Returns the guesses of those entries that still count."""
        reply = await self._draft.propose(DraftBatch(plan.tag, tuple(items.values()), min_margin, planned_tokens))
        if reply.tag != plan.tag:
            return {}
        drafts = dict(zip(items, reply.drafts, strict=True))
        for entry, drafted in drafts.items():
            entry.note_read(items[entry].chunk, drafted.token_ids[:-1])
        return {entry: drafted for entry, drafted in drafts.items() if drafted.token_ids and entry.is_live}
