"""Gives each sequence its draft, and starts the loads of the fine-tunes' own drafts that are wanted."""

from collections.abc import Iterable

from ..core.config import SchedulerConfig
from ..core.messages import SHARED_DRAFT
from .draft_cache import DraftCache
from .draft_slots import DraftLoad, DraftSlots
from .plan import Plan
from .sequence import Sequence
from .speculation.draft_choice import DraftChooser
from .speculation.proposer import Proposer

_STEPS_BETWEEN_REVIEWS = 8  # While the batch stays the same, the choice of drafts is made again this often.


class DraftAssigner:
    """A sequence uses its own draft while that is resident, and otherwise the shared one, if the engine has one."""

    def __init__(self, config: SchedulerConfig, proposer: Proposer) -> None:
        self.slots = DraftSlots(config.max_drafts)
        self.chooser = DraftChooser(proposer) if config.speculation.adaptive else None
        self.fallback = SHARED_DRAFT if config.draft_spec else None  # This is the draft of a sequence without its own.
        self.is_active = False  # The scheduler sets this at the first own draft. Until then, no step pays for them.
        self._named: dict[int, set[str]] = {}  # These are the drafts of each plan in flight, by its step id.
        self._reviewed: list[tuple[Sequence, object]] = []
        self._num_steps = 0  # This many steps were planned since the last review.

    def start_loads(self, running: list[Sequence], upcoming: list[Sequence]) -> list[DraftLoad]:
        """Gives slots to the drafts of these sequences, in their order, and returns the loads to start."""
        sequences = [*running, *upcoming]
        self._review(sequences)
        asked = (sequence.own_draft for sequence in sequences if sequence.prefers_own_draft and sequence.max_proposal)
        wanted = {draft.digest: draft for draft in asked if draft is not None}
        self.slots.note_users({(s.request.adapter_name, s.own_draft.digest) for s in sequences if s.own_draft})
        in_use = {*wanted, *(s.draft_id for s in running if s.draft_id)}.union(*self._named.values())
        loads = []
        for digest, draft in wanted.items():
            if not self.slots.may_load(digest, in_use):
                continue
            evicted = self.slots.least_used(in_use) if self.slots.is_full else None
            if self.slots.is_full and evicted is None:
                break
            rival = None if self.slots.is_replaced(evicted) else evicted  # A replaced draft's slot counts as free.
            if self.chooser is None or self.chooser.takes_load(digest, rival):
                loads.append(self.slots.start_load(draft, evicted))
        return loads

    def _review(self, sequences: list[Sequence]) -> None:
        if self.chooser is None:
            return
        batch: list[tuple[Sequence, object]] = [(sequence, sequence.own_draft) for sequence in sequences]
        if batch != self._reviewed or self._num_steps >= _STEPS_BETWEEN_REVIEWS:
            for sequence, prefers_own in self.chooser.review(sequences, self._num_steps).items():
                sequence.prefers_own_draft = prefers_own
            self._reviewed = batch
            self._num_steps = 0

    def is_concerned(self, sequence: Sequence) -> bool:
        """True if the sequence has an own draft, or has yet to be moved off one."""
        return sequence.own_draft is not None or sequence.draft_id != self.fallback or sequence.awaits_own_draft

    def assign(self, sequence: Sequence, cache: DraftCache | None) -> None:
        """Moves a sequence that is in no plan to the draft that it should use, where the drafter's traits allow it."""
        if not self.is_concerned(sequence):
            return
        slots = self.slots
        if sequence.own_draft is not None and (error := slots.error(sequence.own_draft.digest)):
            sequence.own_draft = None
            sequence.draft_error = error
        if cache is None:
            return
        own = sequence.own_draft.digest if sequence.own_draft and sequence.prefers_own_draft else None
        sequence.awaits_own_draft = own is not None and slots.is_loading(own) and cache.can_wait(sequence)
        chosen = own if slots.is_resident(own) else self.fallback
        if sequence.awaits_own_draft and slots.is_resident(sequence.draft_id):
            chosen = sequence.draft_id  # In a swap, the old draft goes on until the new one is there.
        elif sequence.awaits_own_draft and chosen is None:
            chosen = own  # The target's states are then kept for it.
        if chosen != sequence.draft_id and not cache.switch(sequence, chosen) and not self._is_loaded(sequence):
            cache.switch(sequence, None)
        sequence.is_draft_loaded = self._is_loaded(sequence)

    def _is_loaded(self, sequence: Sequence) -> bool:
        return sequence.draft_id == SHARED_DRAFT or self.slots.is_resident(sequence.draft_id)

    def pin(self, plan: Plan) -> None:
        """Keeps the plan's drafts from being evicted until `unpin`, even if their sequences end before that."""
        named = {draft_id for scheduled in plan.scheduled if (draft_id := scheduled.sequence.draft_id)}
        self._named[plan.tag.step_id] = named
        self._num_steps += 1
        self.slots.touch(named)

    def unpin(self, plan: Plan) -> None:
        self._named.pop(plan.tag.step_id, None)

    def forget_pool(self, sequences: Iterable[Sequence]) -> None:
        """Leaves the sequences without a draft, until the next one that is loaded has set up a new pool."""
        for sequence in sequences:
            sequence.draft = None
            sequence.draft_id = None
            sequence.is_draft_loaded = False

    def check_idle(self) -> None:
        assert not self._named, f"no request is live, but these steps still pin drafts: {self._named}"
