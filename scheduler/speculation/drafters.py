"""What the scheduler keeps for each kind of draft: its cursor, and the target's states that it has yet to read."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from ...core.draft_spec import DraftSpec
from ...core.messages import Chunk, DraftItem, StateRows
from ...core.requests import Request
from ..kv import BlockPool, BlockTable
from ..sequence import ScheduledSequence, Sequence


def _count_agreeing(read: Iterable[int], text: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, read, text)))


class Drafter:
    takes_lead = False  # whether it can go on from tokens that a lookup has guessed
    can_join_later = True  # whether it can take up a sequence whose prompt it has not read

    def __init__(self, limits: DraftSpec) -> None:
        self.limits = limits

    def table(self, pool: BlockPool, request: Request, token_ids: list[int]) -> BlockTable:
        return BlockTable(pool, token_ids, (request.cache_salt,))

    def fits(self, sequence: Sequence) -> bool:
        return sequence.max_proposal > 0 and len(sequence.token_ids) < self.limits.max_model_len

    def open(self, sequence: Sequence) -> bool:
        """Like `Proposer.open`, for a sequence whose prompt the draft is to read."""
        return sequence.target.open(sequence.max_cached)

    def room(self, sequence: Sequence) -> int:
        """How far past the text's end it could guess now."""
        return min(self.limits.max_tokens, self.limits.max_model_len - len(sequence.token_ids), sequence.max_proposal)

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it would have to read first."""
        return 0

    def item(self, entry: ScheduledSequence, lead: tuple[int, ...], count: int, budget: int) -> DraftItem | None:
        """Its part in this step, if any: what it must read, within the budget, and up to `count` tokens to guess."""
        raise NotImplementedError

    def item_ahead(self, entry: ScheduledSequence, count: int, budget: int) -> DraftItem | None:
        """Its part while the entry is verified. A speculator has none, since it needs the target's states."""
        return None

    def wants_states(self, sequence: Sequence) -> bool:
        return False

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        """Called once the entry's verdict has been committed to its sequence."""


class MlpDrafter(Drafter):
    """It keeps nothing, and needs only the state that chose the newest token."""

    def room(self, sequence: Sequence) -> int:
        return super().room(sequence) if sequence.states else 0

    def item(self, entry: ScheduledSequence, lead: tuple[int, ...], count: int, budget: int) -> DraftItem | None:
        sequence = entry.sequence
        chunk = Chunk((sequence.token_ids[-1],), entry.start - 1, (), sequence.sequence_id)
        return DraftItem(chunk, count, tuple(sequence.states)) if count else None

    def wants_states(self, sequence: Sequence) -> bool:
        return self.fits(sequence)

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        entry.sequence.states = [states] if states else []


class _CachingDrafter(Drafter):
    def backlog(self, sequence: Sequence) -> int:
        table = sequence.draft
        assert table is not None
        return len(sequence.token_ids) - 1 - (table.num_computed if table.blocks else table.count_cached())

    def _make_room(self, sequence: Sequence, count: int) -> int | None:
        """Takes blocks for the text and up to `count` guesses, and returns for how many; None if not for the text."""
        table, length = sequence.draft, len(sequence.token_ids)
        assert table is not None
        if table.capacity < length:
            return None
        count = min(count, table.capacity - length + 1)  # the last guess is never read
        table.grow(length + max(0, count - 1))
        return count

    def _let_go(self, sequence: Sequence) -> None:
        assert sequence.draft is not None
        sequence.draft.pool.release(sequence.draft.detach())
        sequence.states = []


class ModelDrafter(_CachingDrafter):
    """A language model of its own. It catches up from its cursor whenever it is wanted."""

    takes_lead = True

    def open(self, sequence: Sequence) -> bool:
        assert sequence.draft is not None
        if is_open := super().open(sequence):
            sequence.draft.open()
        return is_open

    def item(self, entry: ScheduledSequence, lead: tuple[int, ...], count: int, budget: int) -> DraftItem | None:
        sequence, table = entry.sequence, entry.sequence.draft
        assert table is not None
        # A prompt is read as the target reads it. Tokens decoded without the draft wait until it is wanted again.
        if not count and (sequence.is_decoding or not table.blocks):
            return None
        if not (table.blocks or table.open()) or (room := self._make_room(sequence, len(lead) + count)) is None:
            return None
        if (end := min(entry.end, table.num_computed + budget)) <= table.num_computed:
            return None
        chunk = sequence.chunk(table, end)
        if end < entry.end or room <= len(lead) or len(chunk.token_ids) + len(lead) > budget:
            return DraftItem(chunk)
        return DraftItem(sequence.chunk(table, end, lead) if lead else chunk, room - len(lead))

    def item_ahead(self, entry: ScheduledSequence, count: int, budget: int) -> DraftItem | None:
        """Reads the rest of the proposal, and guesses the bonus token and up to `count` more."""
        sequence, table, length = entry.sequence, entry.sequence.draft, len(entry.proposal) + 1
        assert table is not None
        left = self.limits.max_model_len - len(sequence.token_ids) - length
        if (count := min(count, left, sequence.max_proposal_after(length))) < 1 or not table.blocks:
            return None
        text = (*sequence.token_ids[table.num_computed :], *entry.proposal)
        known = _count_agreeing(entry.draft_read or (), text[:-1])
        if len(text) - known > budget or (room := self._make_room(sequence, length + count) or 0) <= length:
            return None
        return DraftItem(sequence.piece(table, text[known:], table.num_computed + known), room - length + 1)

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        sequence, table = entry.sequence, entry.sequence.draft
        assert table is not None
        if entry.draft_read is not None:
            cursor = table.num_computed
            table.advance(cursor + _count_agreeing(entry.draft_read, sequence.token_ids[cursor:]))
        if not self.fits(sequence):
            self._let_go(sequence)


class EagleDrafter(_CachingDrafter):
    """Slot t of its cache is made from the target's states at t and the token at t + 1, so it needs every state."""

    can_join_later = False

    def table(self, pool: BlockPool, request: Request, token_ids: list[int]) -> BlockTable:
        return BlockTable(pool, token_ids, request.owner, lookahead=1)

    def open(self, sequence: Sequence) -> bool:
        assert sequence.draft is not None
        shared_hit = min(sequence.max_cached, sequence.target.count_cached(), sequence.draft.count_cached())
        if is_open := sequence.target.open(shared_hit):
            sequence.draft.open(shared_hit)
        return is_open

    def room(self, sequence: Sequence) -> int:
        return super().room(sequence) if sequence.states else 0

    def item(self, entry: ScheduledSequence, lead: tuple[int, ...], count: int, budget: int) -> DraftItem | None:
        sequence, table = entry.sequence, entry.sequence.draft
        assert table is not None
        start, end, size = table.num_computed, sequence.target.num_computed, table.pool.block_size
        # With nothing to guess, states wait until they complete a block, which the prefix cache can then keep.
        if not sequence.states or not (count or end // size > start // size):
            return None
        if (room := self._make_room(sequence, count)) is None:
            self._let_go(sequence)
            return None
        chunk = sequence.piece(table, tuple(sequence.token_ids[start + 1 : end + 1]), start)
        return DraftItem(chunk, room, tuple(sequence.states))

    def wants_states(self, sequence: Sequence) -> bool:
        return sequence.draft is not None and bool(sequence.draft.blocks)

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        sequence = entry.sequence
        assert sequence.draft is not None
        if entry.draft_read is not None:  # the slots of its own guesses are dropped, also the accepted ones
            sequence.draft.advance(entry.start)
            sequence.states = []
        if states is None or not self.fits(sequence):
            self._let_go(sequence)
        else:
            sequence.states.append(states)


def drafter_for(spec: DraftSpec) -> Drafter:
    if not spec.has_cache:
        return MlpDrafter(spec)
    return EagleDrafter(spec) if spec.reads_states else ModelDrafter(spec)
