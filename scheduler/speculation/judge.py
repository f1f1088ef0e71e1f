"""Learns how far each source can be trusted, for an adapter and for one request.

Every guess is scored against the token that the target chose, also one that was never proposed. So a lookup keeps its
record up to date at no cost to the target.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp
from typing import NamedTuple

from .opinion import Opinion

_DRIFT = 0.002  # of a correction's first variance, regained at each use, so that old lessons fade
_MAX_LOG_ODDS = 8.0
_DISSENT = 2.0  # off a lookup's log-odds where the draft, which has read the same text, guesses otherwise
_FIRST_ACCEPTANCE = 0.7  # of a draft that has not been tried


@dataclass(slots=True)
class _Correction:
    """What to add to some guesses' log-odds, as a Gaussian belief."""

    first_variance: float
    variance: float
    mean: float = 0.0


@dataclass(slots=True)
class Mean:
    """A mean that forgets, and leans on a prior while it has seen little."""

    decay: float
    prior_weight: float
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float) -> None:
        self.total, self.weight = self.decay * self.total + value, self.decay * self.weight + 1

    def given(self, prior: float) -> float:
        return (self.total + self.prior_weight * prior) / (self.weight + self.prior_weight)


class Record:
    """What has been seen of the whole engine's requests, of one adapter's, or of one request."""

    def __init__(self, parent: "Record | None" = None, decay: float = 0.99, prior_weight: float = 16) -> None:
        self._parent = parent
        self._hits, self._claims = Mean(decay, prior_weight), Mean(decay, prior_weight)  # of the draft's guesses
        self._corrections: dict[Hashable, _Correction] = {}
        self.lengths = Mean(0.9, 1)  # of finished answers
        self.probed_at = 0  # as a count of all probes

    def correction(self, key: Hashable, variance: float) -> _Correction:
        return self._corrections.get(key) or self._corrections.setdefault(key, _Correction(variance, variance))

    def add_draft(self, is_right: bool, claimed_chance: float) -> None:
        self._hits.add(is_right)
        self._claims.add(claimed_chance)
        if self._parent is not None:
            self._parent.add_draft(is_right, claimed_chance)

    @property
    def draft_acceptance(self) -> float:
        return self._hits.given(self._parent.draft_acceptance if self._parent else _FIRST_ACCEPTANCE)

    @property
    def draft_confidence(self) -> float:
        return self._claims.given(self._parent.draft_confidence if self._parent else _FIRST_ACCEPTANCE)


class Ruling(NamedTuple):
    """The likeliest of the tokens guessed at one position, and what `Judge.learn` needs to score them all."""

    token_id: int
    source: str  # the first that guessed this token
    chances: dict[int, float]
    opinions: list[tuple[Opinion, tuple[_Correction, ...]]]

    @property
    def chance(self) -> float:
        return self.chances[self.token_id]


class Judge:
    """For one sequence. A multinomial logistic model over the guessed tokens and "none of them", fitted as it goes."""

    def __init__(self, adapter: Record, draft_source: str | None) -> None:
        self.adapter, self._draft_source = adapter, draft_source
        self.own = Record(adapter, decay=0.95, prior_weight=8)
        self._found: dict[Hashable, tuple[_Correction, ...]] = {}

    def _corrections(self, opinion: Opinion, company: Hashable) -> tuple[_Correction, ...]:
        source, correction = opinion.source, self.adapter.correction
        if (key := (source, opinion.clue, company)) not in self._found:
            self._found[key] = (
                self.own.correction(source, 0.15),
                correction(source, 0.3),
                correction((source, "clue", opinion.clue), 0.3),
                correction((source, "company", company), 0.3),
            )
        return self._found[key]

    def rule(self, opinions: Sequence[Opinion]) -> Ruling:
        guessed = [opinion.token_id for opinion in opinions]
        drafted = next((opinion.token_id for opinion in opinions if opinion.source == self._draft_source), None)
        weighed, odds = [], dict.fromkeys(guessed, 0.0)
        for opinion in opinions:
            token_id = opinion.token_id
            corrections = self._corrections(opinion, (guessed.count(token_id) > 1, drafted is None))
            log_odds = opinion.log_odds + sum(correction.mean for correction in corrections)
            own = exp(min(_MAX_LOG_ODDS, log_odds if drafted in (None, token_id) else log_odds - _DISSENT))
            odds[token_id] += own * (1 + odds[token_id])  # sources that agree are wrong only if each is
            weighed.append((opinion, corrections))
        total, best = 1 + sum(odds.values()), max(odds, key=odds.__getitem__)
        chances = {token_id: own / total for token_id, own in odds.items()}
        return Ruling(best, opinions[guessed.index(best)].source, chances, weighed)

    def learn(self, ruling: Ruling, token_id: int) -> None:
        """One step of a Kalman filter that keeps no covariances."""
        for opinion, corrections in ruling.opinions:
            is_right, chance = opinion.token_id == token_id, ruling.chances[opinion.token_id]
            slope = chance * (1 - chance)
            damping = 1 + slope * sum(correction.variance for correction in corrections)
            for correction in corrections:
                gain = correction.variance / damping
                correction.mean += gain * (is_right - chance)
                regained = _DRIFT * (correction.first_variance - correction.variance)
                correction.variance += regained - gain * slope * correction.variance
            if opinion.source == self._draft_source:
                self.own.add_draft(is_right, 1 / (1 + exp(-opinion.log_odds)))
