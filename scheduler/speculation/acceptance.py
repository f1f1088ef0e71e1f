"""Learns how often each source's guesses are accepted under each adapter.

Every guess is compared with the token that the target chose, even one that was never proposed. A lookup's statistics
therefore stay up to date at no cost to the target.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, log
from typing import NamedTuple

from .candidate import Candidate

_LEARNING_RATE = 0.1
_MAX_LOG_ODDS = 8.0
_DISAGREEMENT = 2.0  # A lookup loses these log-odds where the draft, which has read the same text, guesses otherwise.
FIRST_ACCEPTANCE = 0.7  # This is assumed of a draft that has not run yet.
FIRST_OWN_ACCEPTANCE = 0.87  # This is assumed of a fine-tune's own draft, which has learnt from its answers.
_FADING = 0.8
_FEW_GUESSES = 8
_MAX_EXPONENT = 2.0


@dataclass(slots=True)
class MovingAverage:
    """An exponential moving average that stays close to a prior while it has seen few values."""

    decay: float
    prior_weight: float
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float) -> None:
        self.total = self.decay * self.total + value
        self.weight = self.decay * self.weight + 1

    def given(self, prior: float) -> float:
        return (self.total + self.prior_weight * prior) / (self.weight + self.prior_weight)


class ScoredToken(NamedTuple):
    """The likeliest of the tokens guessed at one position, with what `AcceptanceModel.update` needs about them all."""

    token_id: int
    source: str  # This is the first source that guessed the token.
    probabilities: dict[int, float]  # Each guessed token has this probability of being the target's.
    candidates: Sequence[Candidate]

    @property
    def probability(self) -> float:
        return self.probabilities[self.token_id]


class AcceptanceModel:
    """A logistic model over the guessed tokens and "none of them", fitted by online gradient descent.

    There is one for each adapter and draft.
    A guess's log-odds are its source's own estimate, plus a learnt bias for the source and one for the kind of guess.
    """

    def __init__(self, draft_source: str | None, overall: MovingAverage | None) -> None:
        """`overall` follows the shared draft's acceptance under all adapters, as a prior. An own draft has None."""
        self._draft_source = draft_source
        self._overall = overall
        self._draft_hits = MovingAverage(0.98, 4)
        # These two change slowly, since the ratio of their logarithms is noisy.
        self._lasting_hits = MovingAverage(0.995, 32)
        self._confidences = MovingAverage(0.995, 32)
        self._biases: defaultdict[Hashable, float] = defaultdict(float)

    @property
    def draft_acceptance(self) -> float:
        """The share of the draft's recent guesses that were right."""
        return self._draft_hits.given(self._overall.given(FIRST_ACCEPTANCE) if self._overall else FIRST_OWN_ACCEPTANCE)

    @property
    def confidence_exponent(self) -> float:
        """The power that takes the draft's mean confidence down to its acceptance.

        A confidence is the draft's probability for its own token, which knows nothing of the target or the adapter.
        """
        exponent = log(self._lasting_hits.given(FIRST_ACCEPTANCE)) / log(self._confidences.given(FIRST_ACCEPTANCE))
        return min(max(1.0, exponent), _MAX_EXPONENT)

    @property
    def is_draft_tried(self) -> bool:
        """False while the draft's acceptance rests on too few recent guesses."""
        return self._draft_hits.weight >= _FEW_GUESSES

    def fade(self) -> None:
        """Moves the draft's acceptance towards its prior, so that a draft which is passed over gets another try."""
        self._draft_hits.total *= _FADING
        self._draft_hits.weight *= _FADING

    def score(self, candidates: Sequence[Candidate]) -> ScoredToken:
        """Returns the likeliest token among the sources' guesses for one position."""
        if len(candidates) == 1:  # This is the usual case, for which the rest comes down to a sigmoid.
            source, token_id, log_odds, bucket = candidates[0]
            own = exp(min(_MAX_LOG_ODDS, log_odds + (self._biases[source] + self._biases[source, bucket])))
            return ScoredToken(token_id, source, {token_id: own / (1 + own)}, candidates)
        guessed = [candidate.token_id for candidate in candidates]
        drafted = next((c.token_id for c in candidates if c.source == self._draft_source), None)
        odds = dict.fromkeys(guessed, 0.0)
        for source, token_id, log_odds, bucket in candidates:
            log_odds += self._biases[source] + self._biases[source, bucket]
            own = exp(min(_MAX_LOG_ODDS, log_odds if drafted in (None, token_id) else log_odds - _DISAGREEMENT))
            odds[token_id] += own * (1 + odds[token_id])  # A token is wrong only if every source that guessed it is.
        total = 1 + sum(odds.values())
        best = max(odds, key=odds.__getitem__)
        probabilities = {token_id: own / total for token_id, own in odds.items()}
        return ScoredToken(best, candidates[guessed.index(best)].source, probabilities, candidates)

    def update(self, scored: ScoredToken, token_id: int) -> None:
        """Learns from the token that the target chose at that position."""
        for source, guessed, log_odds, bucket in scored.candidates:
            is_right = guessed == token_id
            change = _LEARNING_RATE * (is_right - scored.probabilities[guessed])
            self._biases[source] += change
            self._biases[source, bucket] += change
            if source == self._draft_source:
                self._draft_hits.add(is_right)
                self._lasting_hits.add(is_right)
                self._confidences.add(1 / (1 + exp(-log_odds)))
                if self._overall is not None:
                    self._overall.add(is_right)
