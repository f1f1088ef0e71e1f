"""The adaptive policy's choices about fine-tunes' own drafts: which sequences use theirs, and which are loaded.

Both follow from what a draft should save in a step of the current batch. An own draft is right more often than the
shared one, but fewer sequences share its passes. Under load neither saves anything, and so nothing is loaded.
"""

from collections import defaultdict
from weakref import WeakKeyDictionary

from ..sequence import Sequence
from .acceptance import MovingAverage
from .proposer import Proposer

EVICTING_SHARE = 0.02  # Loads that evict another draft get at most this share of the decoding time.
_HALF_LIFE = 20  # A draft's past gain counts half after as much decoding time as this many loads take.
_PASSES_PER_LOAD = 100  # Until one has been timed, a load is taken to last as long as this many passes of the draft.
_REUSES = 4  # A draft that gets a free slot is taken to serve this many requests like the one that asks for it.
_EVICTION_MARGIN = 1.5  # A draft must have gained this much more than the one that it evicts.
_SHARED_MARGIN = 0.1  # In a sequence's choice, this share of the shared draft's saving is not counted.
_PATIENCE = 4  # A sequence changes its draft once staying has cost it this many readings of its text.
_SIZE_DECAY = 0.98  # The recent size of the batch falls by no more than this factor in a step.
_HORIZON = 64  # An answer is taken to go on for this many tokens, unless max_tokens ends it sooner.
_NEGLIGIBLE = 0.001  # A gain below this share of a load's time is forgotten.


class DraftChooser:
    """It knows each draft's recent gain: the seconds that it has saved over the shared one, or would have saved."""

    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        self._load_times = MovingAverage(0.8, 0.01)
        self._load_s = 0.0
        self._recent_size = 0.0
        self._peak_size = 0  # This is the largest batch since the engine was last idle.
        self._gain_s: dict[str, float] = {}
        self._expected_s: dict[str, float] = {}  # Each draft should gain this on the requests that have yet to decode.
        self._debt_s = 0.0  # Decoding has yet to pay off this much of the time that evicting loads took.
        self._gain_per_step_s: dict[str, float] = {}  # This and the next are as the last review found them.
        self._step_s = 0.0
        self._missed_s: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()  # See `_prefers_own`.

    def review(self, sequences: list[Sequence], num_steps: int) -> dict[Sequence, bool]:
        """Books the steps since the last review, and returns whether each sequence should use its own draft."""
        self._book(num_steps)
        size = self._expected_size(len(sequences), num_steps)
        gains = self._proposer.draft_gains(sequences, size)
        self._load_s = self._load_times.given(_PASSES_PER_LOAD * gains.pass_s)
        self._step_s = gains.step_s
        self._gain_per_step_s = defaultdict(float)
        self._expected_s = defaultdict(float)
        choices = {}
        for sequence, (shared_s, own_s) in gains.by_sequence.items():
            assert sequence.own_draft is not None
            digest = sequence.own_draft.digest
            gain_s = max(0.0, own_s - max(0.0, shared_s))
            steps_left = min(sequence.num_tokens_left, _HORIZON) / gains.speedup
            self._gain_per_step_s[digest] += gain_s
            if not sequence.num_output:
                # For a lone request, a load holds up nobody else, and shows how good the draft is.
                is_free = size == 1 or (gain_s > 0 and not gains.is_measured)
                self._expected_s[digest] += self._load_s if is_free else _REUSES * gain_s * steps_left
            advantage_s = own_s - shared_s + _SHARED_MARGIN * max(0.0, shared_s)
            choices[sequence] = self._prefers_own(sequence, advantage_s, steps_left, gains.row_s, num_steps)
        return choices

    def _expected_size(self, size: int, num_steps: int) -> int:
        """Returns the size of batch to choose for, since a choice lasts much longer than the present batch.

        A batch shrinks for a moment whenever answers end. The first request of a burst is alone for a moment too, so
        after a pause the batch is taken to grow as it did before.
        """
        self._recent_size = max(size, self._recent_size * _SIZE_DECAY**num_steps)
        self._peak_size = max(size, self._peak_size)
        if self._peak_size and not size:
            self._recent_size = self._peak_size
            self._peak_size = 0
        return max(1, round(self._recent_size))

    def _book(self, num_steps: int) -> None:
        if not (decoded_s := num_steps * self._step_s):
            return
        decay = 0.5 ** (decoded_s / (_HALF_LIFE * self._load_s))
        gain_s = {digest: decay * old_s for digest, old_s in self._gain_s.items()}
        for digest, step_s in self._gain_per_step_s.items():
            gain_s[digest] = gain_s.get(digest, 0.0) + num_steps * step_s
        self._gain_s = {digest: new_s for digest, new_s in gain_s.items() if new_s > _NEGLIGIBLE * self._load_s}
        self._debt_s = max(0.0, self._debt_s - EVICTING_SHARE * decoded_s)

    def takes_load(self, digest: str, evicted: str | None) -> bool:
        """True if loading this draft, in place of any other, should pay. The caller must then load it."""
        gain_s = self._gain_s.get(digest, 0.0)
        if evicted is None:
            return gain_s + self._expected_s.get(digest, 0.0) >= self._load_s
        if self._debt_s > self._load_s or gain_s < _EVICTION_MARGIN * self._gain_s.get(evicted, 0.0) + self._load_s:
            return False
        self._debt_s += self._load_s
        return True

    def record_load(self, seconds: float) -> None:
        self._load_times.add(seconds)

    def _prefers_own(
        self, sequence: Sequence, advantage_s: float, steps_left: float, row_s: float, num_steps: int
    ) -> bool:
        """`advantage_s` is what the own draft saves in a step, beyond what the shared one does.

        A change of draft must earn back the text that the other one then has to read. The batch may soon change again,
        or the answer end, so a sequence first waits until staying has cost it several times as much.
        """
        assert sequence.own_draft is not None
        is_on_own = sequence.draft_id == sequence.own_draft.digest
        reading_s = row_s * sequence.num_draft_computed
        if not reading_s or (sequence.draft_id and not is_on_own):  # It must leave a replaced draft in any case.
            return advantage_s >= 0
        missed_s = -advantage_s if is_on_own else advantage_s
        self._missed_s[sequence] = max(0.0, self._missed_s.get(sequence, 0.0) + num_steps * missed_s)
        is_waiting_for_own = sequence.prefers_own_draft and not is_on_own
        is_due = is_waiting_for_own or self._missed_s[sequence] >= _PATIENCE * reading_s
        if not is_due or missed_s * steps_left < reading_s:
            return is_on_own
        del self._missed_s[sequence]
        return not is_on_own
