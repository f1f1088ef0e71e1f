"""Learns how often each source's guesses are accepted, for an adapter and for one request.

Every guess is compared with the token that the target chose, even one that was never proposed. A lookup's statistics
therefore stay up to date at no cost to the target.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp
from typing import NamedTuple

from .candidate import Candidate

_DRIFT = 0.002  # Each update gives a bias back this share of its first variance, so that old evidence fades.
_MAX_LOG_ODDS = 8.0
_DISAGREEMENT = 2.0  # A lookup loses these log-odds where the draft, which has read the same text, guesses otherwise.
_FIRST_ACCEPTANCE = 0.7  # This is assumed of a draft that has not run yet.


@dataclass(slots=True)
class _Bias:
    """A learnt term in the log-odds of one kind of guess, held as a Gaussian."""

    first_variance: float
    variance: float
    mean: float = 0.0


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


class AcceptanceStats:
    """The statistics of all requests, of one adapter's, or of one request. Each level is the prior of the next."""

    def __init__(self, parent: "AcceptanceStats | None" = None, decay: float = 0.99, prior_weight: float = 16) -> None:
        self._parent = parent
        self._draft_hits = MovingAverage(decay, prior_weight)
        self._draft_confidences = MovingAverage(decay, prior_weight)
        self._biases: dict[Hashable, _Bias] = {}
        self.answer_length = MovingAverage(0.9, 1)
        self.last_probe = 0  # Probes are numbered from 1, across all adapters.

    def bias(self, key: Hashable, variance: float) -> _Bias:
        return self._biases.get(key) or self._biases.setdefault(key, _Bias(variance, variance))

    def add_draft_guess(self, is_right: bool, confidence: float) -> None:
        self._draft_hits.add(is_right)
        self._draft_confidences.add(confidence)
        if self._parent is not None:
            self._parent.add_draft_guess(is_right, confidence)

    @property
    def draft_acceptance(self) -> float:
        """The share of the draft's guesses that were right."""
        return self._draft_hits.given(self._parent.draft_acceptance if self._parent else _FIRST_ACCEPTANCE)

    @property
    def draft_confidence(self) -> float:
        """The mean probability that the draft itself gave to those guesses."""
        return self._draft_confidences.given(self._parent.draft_confidence if self._parent else _FIRST_ACCEPTANCE)


class ScoredToken(NamedTuple):
    """The likeliest of the tokens guessed at one position, with what `AcceptanceModel.update` needs about them all."""

    token_id: int
    source: str  # This is the first source that guessed the token.
    probabilities: dict[int, float]  # Each guessed token has this probability of being the target's.
    candidates: list[tuple[Candidate, tuple[_Bias, ...]]]

    @property
    def probability(self) -> float:
        return self.probabilities[self.token_id]


class AcceptanceModel:
    """One sequence's multinomial logistic model over the guessed tokens and "none of them", fitted online."""

    def __init__(self, adapter: AcceptanceStats, draft_source: str | None) -> None:
        self.adapter = adapter
        self.request = AcceptanceStats(adapter, decay=0.95, prior_weight=8)
        self._draft_source = draft_source
        self._bias_cache: dict[Hashable, tuple[_Bias, ...]] = {}

    def _biases(self, candidate: Candidate, agreement: Hashable) -> tuple[_Bias, ...]:
        source = candidate.source
        if (key := (source, candidate.bucket, agreement)) not in self._bias_cache:
            self._bias_cache[key] = (
                self.request.bias(source, 0.15),
                self.adapter.bias(source, 0.3),
                self.adapter.bias((source, "bucket", candidate.bucket), 0.3),
                self.adapter.bias((source, "agreement", agreement), 0.3),
            )
        return self._bias_cache[key]

    def score(self, candidates: Sequence[Candidate]) -> ScoredToken:
        """Returns the likeliest token among the sources' guesses for one position."""
        guessed = [candidate.token_id for candidate in candidates]
        drafted = next((c.token_id for c in candidates if c.source == self._draft_source), None)
        odds = dict.fromkeys(guessed, 0.0)
        with_biases = []
        for candidate in candidates:
            token_id = candidate.token_id
            biases = self._biases(candidate, (guessed.count(token_id) > 1, drafted is None))
            log_odds = candidate.log_odds + sum(bias.mean for bias in biases)
            own = exp(min(_MAX_LOG_ODDS, log_odds if drafted in (None, token_id) else log_odds - _DISAGREEMENT))
            odds[token_id] += own * (1 + odds[token_id])  # A token is wrong only if every source that guessed it is.
            with_biases.append((candidate, biases))
        total = 1 + sum(odds.values())
        best = max(odds, key=odds.__getitem__)
        probabilities = {token_id: own / total for token_id, own in odds.items()}
        return ScoredToken(best, candidates[guessed.index(best)].source, probabilities, with_biases)

    def update(self, scored: ScoredToken, token_id: int) -> None:
        """Learns from the token that the target chose. This is one step of a Kalman filter without covariances."""
        for candidate, biases in scored.candidates:
            is_right = candidate.token_id == token_id
            probability = scored.probabilities[candidate.token_id]
            slope = probability * (1 - probability)
            damping = 1 + slope * sum(bias.variance for bias in biases)
            for bias in biases:
                gain = bias.variance / damping
                bias.mean += gain * (is_right - probability)
                bias.variance += _DRIFT * (bias.first_variance - bias.variance) - gain * slope * bias.variance
            if candidate.source == self._draft_source:
                self.request.add_draft_guess(is_right, 1 / (1 + exp(-candidate.log_odds)))
