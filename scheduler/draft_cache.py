"""Allocates the draft's KV blocks, and keeps the target's hidden states until the draft has read them.

What a drafter needs follows from two traits of its DraftSpec:

- With a cache alone, it is a language model. It can catch up from its cursor at any time.
- With states alone, it keeps nothing, and needs only the state that chose the newest token.
- With both, position t of its cache is made from the target's states at t and the token at t + 1. It needs the states
  of every position, so a sequence that it has once left out goes on without it.

All drafts have the same traits and share the pool. A block belongs to one draft, whose id is part of its prefix key.
"""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from ..core.config import SchedulerConfig
from ..core.draft_spec import DraftSpec
from ..core.messages import StateRows
from .kv import BlockTable
from .plan import ScheduledSequence
from .pools import Pools
from .sequence import Sequence


def common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def can_draft(spec: DraftSpec, sequence: Sequence) -> bool:
    """True if the sequence has a draft, allows a proposal, and has not outgrown the draft's context."""
    if sequence.draft_id is None:
        return False
    return sequence.max_proposal > 0 and len(sequence.token_ids) + max(1, spec.num_lookahead) <= spec.max_model_len


class DraftCache:
    """The part of the scheduler that does for the draft what the rest does for the target."""

    def __init__(self, spec: DraftSpec, config: SchedulerConfig) -> None:
        self.spec = spec
        self._step_tokens = config.max_num_batched_tokens
        self.pools = Pools("draft", config.draft_layout, config) if spec.has_cache else None

    def _new_table(self, sequence: Sequence, draft_id: str | None) -> BlockTable | None:
        if self.pools is None or draft_id is None:
            return None
        scope = sequence.target.scope.of_draft(draft_id, self.spec.reads_states)
        return self.pools.new_table(sequence.token_ids, scope)

    def switch(self, sequence: Sequence, draft_id: str | None) -> bool:
        """Moves a sequence that is in no plan to another draft, or to none. Returns False if it cannot move.

        A cache that is made from states can take a running sequence over only if it has all that the old one has read.
        """
        old = sequence.draft
        new = self._new_table(sequence, draft_id)
        was_open = old is not None and bool(old.blocks)
        num_read = sequence.num_draft_computed
        needs_all_states = new is not None and self.spec.reads_states and bool(sequence.target.blocks)
        if new is not None and needs_all_states:
            is_cached = num_read % new.pool.block_size == 0 and new.count_cached() >= num_read
            if not (was_open and is_cached):
                return False
        states = sequence.states
        self.drop(sequence)
        sequence.draft = new
        sequence.draft_id = draft_id
        sequence.states = [] if draft_id is None else states
        if new is not None and was_open:
            is_open = new.open(num_read if needs_all_states else None)
            if needs_all_states and not (is_open and new.num_computed == num_read):
                self.drop(sequence)
        return True

    def can_wait(self, sequence: Sequence) -> bool:
        """False once the states that wait for a draft to be loaded would be too many for it to read in one call."""
        return sum(len(part.rows) for part in sequence.states) <= self._step_tokens

    def open(self, sequence: Sequence) -> bool:
        """Allocates a new sequence's blocks in both pools. Returns False, with none taken, if the target's do not fit.

        The target must compute every state that the draft's cache lacks, so both then start from the shorter hit.
        """
        table = sequence.draft
        if table is None:
            return sequence.target.open(sequence.max_cached)
        reads_states = self.spec.reads_states
        max_cached = min(sequence.max_cached, table.count_cached()) if reads_states else sequence.max_cached
        if not sequence.target.open(max_cached):
            return False
        table.open(sequence.target.num_computed if reads_states else None)
        if reads_states and table.num_computed != sequence.target.num_computed:  # It had no room to copy the tail.
            self.drop(sequence)
        return True

    def prepare(self, scheduled: ScheduledSequence) -> None:
        """Allocates what the draft needs for a sequence in this step, and cuts its guesses down to what is free."""
        sequence = scheduled.sequence
        scheduled.max_draft_tokens = self._grow(scheduled)
        scheduled.shares_states = self._wants_states(sequence)
        table = sequence.draft
        if table is not None and table.state is not None and table.blocks:
            # An async draft may read the newest token a second time, so that token stays out of the stored state.
            limit = min(scheduled.end, len(sequence.token_ids) - 1)
            may_run = scheduled.max_draft_tokens or not sequence.is_decoding
            table.state.begin_step(limit, min(limit, table.num_computed + self._step_tokens) if may_run else 0)

    def _grow(self, scheduled: ScheduledSequence) -> int:
        """Allocates blocks for the committed tokens and the guesses that are wanted, and returns for how many."""
        sequence = scheduled.sequence
        num_guesses = scheduled.max_draft_tokens
        table = sequence.draft
        if table is None:
            return num_guesses
        if self.spec.reads_states:
            needs_blocks = bool(sequence.states)
        else:
            needs_blocks = num_guesses > 0 or (bool(table.blocks) and not sequence.is_decoding)
        if not needs_blocks or not (table.blocks or table.open()):
            return 0
        length = len(sequence.token_ids)
        if not self.spec.reads_states and (end := min(scheduled.end, table.num_computed + self._step_tokens)) < length:
            # It cannot reach the newest token in this step. A request for one guess makes it read on.
            table.grow(min(end, table.capacity))
            return min(num_guesses, 1)
        if table.capacity < length:
            if self.spec.reads_states:
                self.drop(sequence)
            return 0
        room = table.capacity - length
        if num_guesses == 0 or room < self.spec.num_lookahead:
            table.grow(length)
            return 0
        num_guesses = min(num_guesses, room + 1)  # The draft never reads its last guess.
        table.grow(length + max(self.spec.num_lookahead, num_guesses - 1))
        return num_guesses

    def _wants_states(self, sequence: Sequence) -> bool:
        """True if the target should share this step's hidden states of the sequence."""
        if not self.spec.reads_states:
            return False
        return can_draft(self.spec, sequence) if sequence.draft is None else bool(sequence.draft.blocks)

    def commit(self, scheduled: ScheduledSequence, read: tuple[int, ...] | None, states: StateRows | None) -> None:
        """Moves the draft's cursor over what it has read, once the step's tokens are in the sequence."""
        sequence = scheduled.sequence
        table = sequence.draft
        if table is None:
            sequence.states = [states] if states else []
            return
        if read is not None and self.spec.reads_states:
            # The KV of its guesses came from its own states, so it is dropped even where a guess was right.
            table.advance(scheduled.start)
            sequence.states = []
        elif read is not None:
            table.advance(table.num_computed + common_prefix_length(read, sequence.token_ids[table.num_computed :]))
        elif table.state is not None:
            table.state.end_step()
        if not can_draft(self.spec, sequence) or (self.spec.reads_states and states is None):
            self.drop(sequence)
        elif states is not None:
            sequence.states.append(states)

    def drop(self, sequence: Sequence) -> None:
        """Frees all that the draft holds of a sequence."""
        sequence.states = []
        if sequence.draft is not None:
            for holding in sequence.draft.detach():
                holding.release()
