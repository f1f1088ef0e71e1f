"""Predicts a draft model's own next tokens by lookup, so that one pass over its weights can yield several.

One more row costs much less than one more pass. So the draft reads some hints after its newest token, and keeps the
choices that follow each hint which it would have chosen itself. Its guesses are the same as without hints.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from ...core.config import Phrases

CONFIG_KEY = "outrider_phrases"
_LONGEST_CONTEXT = 3
_MAX_PHRASES = 1024
# A phrase must occur in this many answers, and in this share of them.
_MIN_ANSWERS = 3
_MIN_SHARE = 0.01
_ROW_SHARE = 0.15  # A row costs up to this share of a pass.
_FIRST_HIT_RATE = 0.7
_LEARNING_RATE = 0.04


class StoredPhrases(BaseModel):
    """The value of `CONFIG_KEY` in a draft's config.json."""

    version: Literal[1]
    phrases: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=_LONGEST_CONTEXT + 1)]]


def common_phrases(answers: Iterable[Sequence[int]]) -> StoredPhrases:
    """Returns the commonest short runs of tokens, each followed by the token that most often comes next."""
    followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    num_answers = 0
    for answer in answers:
        num_answers += 1
        lengths = range(2, _LONGEST_CONTEXT + 2)
        runs = (tuple(answer[start : start + n]) for n in lengths for start in range(len(answer) - n + 1))
        for run in dict.fromkeys(runs):
            followers[run[:-1]][run[-1]] += 1
    best = Counter({(*context, token): n for context, seen in followers.items() for token, n in seen.most_common(1)})
    least = max(_MIN_ANSWERS, _MIN_SHARE * num_answers)
    return StoredPhrases(version=1, phrases=[list(run) for run, n in best.most_common(_MAX_PHRASES) if n >= least])


class Hint(NamedTuple):
    token_id: int
    kind: tuple[int, bool]  # These are the length of its match, and whether that was with a stored phrase.


class Hinter:
    """Looks the end of a text up in that text itself, and among the phrases that the draft was trained on.

    It learns how often each kind of hint is right. In prose, a short match seldom is.
    """

    def __init__(self, phrases: Phrases) -> None:
        self._followers = {"".join(map(chr, phrase[:-1])): chr(phrase[-1]) for phrase in phrases}
        self._hit_rates: defaultdict[tuple[int, bool], float] = defaultdict(lambda: _FIRST_HIT_RATE)

    def hints(self, token_ids: Iterable[int], count: int) -> tuple[Hint, ...]:
        """Returns up to `count` tokens that may follow."""
        text = "".join(map(chr, token_ids))  # With one character for each token, string search finds runs of tokens.
        hints: list[Hint] = []
        while len(hints) < count and (hint := self._next(text)) is not None:
            hints.append(hint)
            text += chr(hint.token_id)
        return tuple(hints)

    def _next(self, text: str) -> Hint | None:
        """The longest match decides. Between equal ones, the text's own comes first."""
        for length in range(min(_LONGEST_CONTEXT + 1, len(text)), 0, -1):
            context = text[-length:]
            if (at := text.rfind(context, 0, len(text) - 1)) >= 0:
                return Hint(ord(text[at + length]), (length, False))
            if context in self._followers:
                return Hint(ord(self._followers[context]), (length, True))
        return None

    def worth_reading(self, hints: Sequence[Hint]) -> tuple[int, ...]:
        """Returns the tokens of the first hints, as far as they are likely enough to spare a pass."""
        survivals = accumulate((self._hit_rates[hint.kind] for hint in hints), mul)
        return tuple(hint.token_id for hint, survival in zip(hints, survivals, strict=True) if survival > _ROW_SHARE)

    def record(self, hints: Sequence[Hint], chosen: Sequence[int]) -> None:
        """Learns from the tokens that a pass has added.

        The first hint that was not read is scored too, so a kind that is passed over can come back.
        """
        for hint, token_id in zip(hints, chosen, strict=False):
            is_hit = hint.token_id == token_id
            self._hit_rates[hint.kind] += _LEARNING_RATE * (is_hit - self._hit_rates[hint.kind])
            if not is_hit:
                break
