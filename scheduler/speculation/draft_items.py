"""Builds the items of a call to the draft. They follow from the drafter's traits, which `draft_cache.py` explains."""

from ...core.config import SchedulerConfig
from ...core.draft_spec import DraftSpec
from ...core.messages import Chunk, DraftItem
from ..draft_cache import common_prefix_length
from ..plan import ScheduledSequence
from ..sequence import Sequence
from .cost_model import MAX_HINTED
from .guesses import DraftRequest

_NO_REQUEST = DraftRequest()
_NUM_RECENT = 256  # A draft model takes its hints from this many of the text's last tokens.


def _for_its_draft(item: DraftItem, sequence: Sequence) -> DraftItem:
    return item.replace(draft_id=sequence.draft_id) if sequence.draft_id else item


class DraftItemBuilder:
    """It knows how far the draft can go for a sequence, and uses only the blocks that the scheduler has granted."""

    def __init__(self, spec: DraftSpec, config: SchedulerConfig) -> None:
        self.spec = spec
        self._speculation = config.speculation
        self._sibling_rows = config.sibling_rows if config.speculation.adaptive and not spec.reads_states else 0
        self._token_budget = config.max_num_batched_tokens
        # A cache that is made from the target's states cannot be filled once those states are gone.
        self.can_join_later = not (spec.reads_states and spec.has_cache)

    def max_guesses(self, sequence: Sequence) -> int:
        """Returns how many tokens past the committed ones the draft could guess now."""
        if not sequence.is_draft_loaded or (self.spec.reads_states and not sequence.states):
            return 0
        return min(self.spec.max_tokens, self.spec.max_model_len - len(sequence.token_ids), sequence.max_proposal)

    def takes_siblings(self, sequence: Sequence, num_rows: int) -> bool:
        """True if the sequence's proposal may have siblings, in a step that has this many rows without proposals.

        Neither a grammar's masks nor the hidden states are sent for a sibling.
        """
        has_room = num_rows + 2 <= self._sibling_rows
        return has_room and sequence.grammar is None and not sequence.request.returns_states

    def backlog(self, sequence: Sequence) -> int:
        """Returns how many tokens the draft would have to read first, besides the newest."""
        if (table := sequence.draft) is None:
            return 0
        return len(sequence.token_ids) - 1 - (table.num_computed if table.blocks else table.count_cached())

    def items(
        self, live: list[ScheduledSequence], requests: dict[ScheduledSequence, DraftRequest]
    ) -> dict[ScheduledSequence, DraftItem]:
        """Returns a step's items. A sequence without a request may still have tokens for the draft to read."""
        items = {}
        budget = self._token_budget
        takes_hints = self._speculation.adaptive and not self.spec.reads_states and len(live) <= MAX_HINTED
        for scheduled in live:
            request = requests.get(scheduled, _NO_REQUEST)
            count = min(request.num_tokens, scheduled.max_draft_tokens)
            if scheduled.sequence.awaits_own_draft and not count:  # Its own draft would have to read it all again.
                continue
            if self.spec.reads_states:
                item = self._item_from_states(scheduled.sequence, count)
            else:
                item = self._item_from_tokens(scheduled, count, budget)
            if item is not None:
                budget -= len(item.chunk.token_ids)
                item = _for_its_draft(item, scheduled.sequence)
                # A recurrent layer could not take a wrong hint back within the call.
                if takes_hints and item.max_tokens > 1 and item.chunk.state is None:
                    item = item.replace(recent_ids=tuple(scheduled.sequence.token_ids[-_NUM_RECENT:]))
                if item.max_tokens and self.takes_siblings(scheduled.sequence, 2 * len(live)):
                    item = item.replace(wants_runners_up=True)
                items[scheduled] = self._with_sampling(item, scheduled.sequence, request) if item.max_tokens else item
        return items

    def _item_from_tokens(self, scheduled: ScheduledSequence, count: int, budget: int) -> DraftItem | None:
        sequence = scheduled.sequence
        table = sequence.draft
        # The draft reads a prompt when the target does. Tokens decoded without it wait until it is needed again.
        if table is None or not table.blocks or (sequence.is_decoding and not count):
            return None
        end = min(scheduled.end, table.num_computed + budget, table.num_allocated)
        if end <= table.num_computed:
            return None
        return DraftItem(sequence.chunk(table, end), count if end == scheduled.end else 0)

    def _item_from_states(self, sequence: Sequence, count: int) -> DraftItem | None:
        if not sequence.states:
            return None
        end = sequence.target.num_computed
        table = sequence.draft
        start = end - 1 if table is None else table.num_computed
        fills_block = table is not None and end // table.pool.block_size > start // table.pool.block_size
        fills_tail = table is not None and start < table.scope.fork_at <= end
        # With nothing to guess, states wait until they fill a block or the samples' tail, which the cache can keep.
        if not (count or fills_block or fills_tail):
            return None
        token_ids = tuple(sequence.token_ids[start + 1 : end + 1])
        chunk = Chunk(token_ids, start, (), sequence.sequence_id)
        if table is not None:
            chunk = table.chunk(token_ids, start, sequence.sequence_id)
        return DraftItem(chunk, count, tuple(sequence.states))

    def max_async_tokens(self, sequence: Sequence, num_proposed: int) -> int:
        """Returns how many positions an async draft may cover: the proposal, the bonus token and further guesses."""
        left = min(self.spec.max_model_len - len(sequence.token_ids), sequence.num_tokens_left - 1)
        return min(left, num_proposed + 1 + self.spec.max_tokens)

    def async_item(
        self,
        scheduled: ScheduledSequence,
        request: DraftRequest,
        proposed: tuple[int, ...],
        already_read: tuple[int, ...],
    ) -> DraftItem | None:
        """Returns an item that reads the proposal, and guesses the bonus token and more."""
        sequence = scheduled.sequence
        table = sequence.draft
        length = len(proposed) + 1
        count = min(request.num_tokens, scheduled.max_draft_tokens - length, sequence.max_proposal_after(length))
        if count < 1 or table is None or not table.blocks:
            return None
        text = (*sequence.token_ids[table.num_computed :], *proposed)
        known = common_prefix_length(already_read, text[:-1])
        if len(text) - known > self._token_budget:
            return None
        earlier_end = table.num_computed + len(already_read) if already_read else 0
        chunk = table.chunk(text[known:], table.num_computed + known, sequence.sequence_id, earlier_end)
        return self._with_sampling(_for_its_draft(DraftItem(chunk, count + 1), sequence), sequence, request, proposed)

    def _with_sampling(
        self, item: DraftItem, sequence: Sequence, request: DraftRequest, proposed: tuple[int, ...] = ()
    ) -> DraftItem:
        """Adds what the draft needs to choose tokens as the target would, after any proposed ones."""
        metadata = sequence.sampling_metadata()
        for token_id in proposed:
            metadata = metadata.after(token_id)
        if self._speculation.draft_sample_method == "greedy":
            metadata = metadata.replace(sampling=metadata.sampling.replace(temperature=0.0))
        stop_ids = sequence.request.stopping.ending_ids if self._speculation.adaptive else frozenset()
        vocab_size = adapter.vocab_size if (adapter := sequence.request.adapter) else 0
        return item.replace(
            metadata=metadata, early_exit=request.early_exit, stop_token_ids=stop_ids, vocab_size=vocab_size
        )
