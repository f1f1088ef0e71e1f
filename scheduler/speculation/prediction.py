"""Guesses from the text that the request itself predicts, and finds its place there again after an edit."""

from collections.abc import Iterator

from ...core.stats import PREDICTION
from .matches import LONGEST_MATCH, copy, match_length
from .opinion import Opinion

_ENDINGS = (1, 2, 3, 4, 6, 8, 12, 16, LONGEST_MATCH)
_FIRM_MATCH = 6  # a shorter one may be chance, and does not move the place
_PATIENCE = 12  # tokens of the answer without a firm match


class Prediction:
    def __init__(self, prompt: str, predicted: str) -> None:
        # After the prompt's end, so that an answer which starts as predicted has a long match at once.
        self._text = prompt[-LONGEST_MATCH:] + predicted
        self._start = self._place = len(self._text) - len(predicted)
        self._followed: tuple[str, int | None] = "", None
        self._matched_at = len(prompt)

    def _find(self, text: str) -> int | None:
        """Where the text's longest ending ends: the first such place from the present one, or else the last before."""
        found = None
        for length in _ENDINGS:
            ending = text[-length:]
            if (at := self._text.find(ending, max(0, self._place - len(ending)))) < 0:
                at = self._text.rfind(ending, max(0, self._start - len(ending)), self._place)
            if at < 0:
                break
            found = at + len(ending)
        return found

    def follow(self, text: str) -> None:
        """Moves the place after the answer has grown. It tells apart passages that the prediction repeats."""
        end = self._find(text)
        self._followed = text, end
        if end is not None and match_length(text, self._text, end) >= _FIRM_MATCH:
            self._place, self._matched_at = end, len(text)

    def is_promising(self, text: str) -> bool:
        """Whether it may well cover the rest of the answer."""
        return len(self._text) - self._start >= LONGEST_MATCH and len(text) - self._matched_at < _PATIENCE

    def look_up(self, text: str) -> Iterator[Opinion]:
        followed, end = self._followed
        if (end := end if text is followed else self._find(text)) is None:
            return iter(())
        return copy(PREDICTION, self._text[end:], match_length(text, self._text, end), first_log_odds=-0.6)
