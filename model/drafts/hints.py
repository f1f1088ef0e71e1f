"""Predicts a draft model's own next tokens by lookup, so that one pass over its weights can yield several.

A few more rows cost a pass almost nothing. So the draft reads some hints after its newest token, and keeps the choices
that follow each hint which it would have chosen itself. Its guesses are the same as without hints.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from ...core.config import Phrases

CONFIG_KEY = "outrider_phrases"
_LONGEST_CONTEXT = 3
_MAX_PHRASES = 1024
# A phrase must occur in this many answers, and in this share of them.
_MIN_ANSWERS = 3
_MIN_SHARE = 0.01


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


class Hinter:
    """Looks the end of a text up in that text itself, and among the phrases that the draft was trained on."""

    def __init__(self, phrases: Phrases) -> None:
        self._followers = {"".join(map(chr, phrase[:-1])): chr(phrase[-1]) for phrase in phrases}

    def hints(self, token_ids: Iterable[int], count: int) -> tuple[int, ...]:
        """Returns up to `count` tokens that may follow."""
        text = "".join(map(chr, token_ids))  # With one character for each token, string search finds runs of tokens.
        end = len(text)
        while len(text) < end + count and (token := self._next(text)) is not None:
            text += token
        return tuple(map(ord, text[end:]))

    def _next(self, text: str) -> str | None:
        """The longest match decides. Between equal ones, the text's own comes first."""
        for length in range(min(_LONGEST_CONTEXT + 1, len(text)), 0, -1):
            context = text[-length:]
            if (at := text.rfind(context, 0, len(text) - 1)) >= 0:
                return text[at + length]
            if context in self._followers:
                return self._followers[context]
        return None
