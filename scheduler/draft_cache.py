"""Allocates the draft's KV blocks, and keeps the target's hidden states until the draft has read them.

What a drafter needs follows from two traits of its DraftSpec:

- With a cache alone, it is a language model. It can catch up from its cursor at any time.
- With states alone, it keeps nothing, and needs only the state that chose the newest token.
- With both, position t of its cache is made from the target's states at t and the token at t + 1. It needs the states
  of every position, so a sequence that it has once left out goes on without it.
"""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from ..core.config import SchedulerConfig
from ..core.draft_spec import DraftSpec
from ..core.messages import StateRows
from ..core.requests import Request
from .kv import BlockPool, BlockTable
from .plan import ScheduledSequence
from .sequence import Sequence


def common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def can_draft(spec: DraftSpec, sequence: Sequence) -> bool:
    """True if the sequence allows a proposal, and has not outgrown the draft's context."""
    return sequence.max_proposal > 0 and len(sequence.token_ids) < spec.max_model_len


class DraftCache:
    """The part of the scheduler that does for the draft what the rest does for the target."""

    def __init__(self, spec: DraftSpec, config: SchedulerConfig) -> None:
        self._spec = spec
        self.pool: BlockPool | None = None
        if spec.has_cache:
            self.pool = BlockPool("draft", config.num_blocks, config.block_size, config.enable_prefix_caching)

    def new_table(self, request: Request, token_ids: list[int]) -> BlockTable | None:
        """Returns an empty table. Its prefix keys include the adapter only if the target's states go into the cache."""
        if self.pool is None:
            return None
        if self._spec.reads_states:
            return BlockTable(self.pool, token_ids, request.owner, lookahead=1)
        return BlockTable(self.pool, token_ids, (request.cache_salt,))

    def open(self, sequence: Sequence) -> bool:
        """Allocates a new sequence's blocks in both pools. Returns False, with none taken, if the target's do not fit.

        The target must compute every state that the draft's cache lacks, so both then start from the shorter hit.
        """
        table = sequence.draft
        if table is None:
            return sequence.target.open(sequence.max_cached)
        shared_hit = None
        if self._spec.reads_states:
            shared_hit = min(sequence.max_cached, sequence.target.count_cached(), table.count_cached())
        if not sequence.target.open(sequence.max_cached if shared_hit is None else shared_hit):
            return False
        table.open(shared_hit)
        return True

    def grow(self, sequence: Sequence, num_guesses: int) -> int:
        """Allocates blocks for the committed tokens and up to that many guesses, and returns for how many."""
        table = sequence.draft
        if table is None:
            return num_guesses
        needs_blocks = bool(sequence.states) if self._spec.reads_states else num_guesses > 0
        if not needs_blocks or not (table.blocks or table.open()):
            return 0
        length = len(sequence.token_ids)
        if table.capacity < length:
            if self._spec.reads_states:
                self.drop(sequence)
            return 0
        num_guesses = min(num_guesses, table.capacity - length + 1)  # The draft never reads its last guess.
        table.grow(length + max(0, num_guesses - 1))
        return num_guesses

    def wants_states(self, sequence: Sequence) -> bool:
        """True if the target should share this step's hidden states of the sequence."""
        if not self._spec.reads_states:
            return False
        return can_draft(self._spec, sequence) if sequence.draft is None else bool(sequence.draft.blocks)

    def commit(self, scheduled: ScheduledSequence, read: tuple[int, ...] | None, states: StateRows | None) -> None:
        """Moves the draft's cursor over what it has read, once the step's tokens are in the sequence."""
        sequence = scheduled.sequence
        table = sequence.draft
        if table is None:
            sequence.states = [states] if states else []
            return
        if read is not None and self._spec.reads_states:
            # The KV of its guesses came from its own states, so it is dropped even where a guess was right.
            table.advance(scheduled.start)
            sequence.states = []
        elif read is not None:
            table.advance(table.num_computed + common_prefix_length(read, sequence.token_ids[table.num_computed :]))
        if not can_draft(self._spec, sequence) or (self._spec.reads_states and states is None):
            self.drop(sequence)
        elif states is not None:
            sequence.states.append(states)

    def drop(self, sequence: Sequence) -> None:
        """Frees all that the draft holds of a sequence."""
        sequence.states = []
        if sequence.draft is not None:
            sequence.draft.pool.release(sequence.draft.detach())
