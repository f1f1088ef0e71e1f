"""Guesses from the text that the request itself predicts, and finds its place there again after an edit."""

from collections.abc import Iterator

from ....core.stats import PREDICTION
from ..candidate import Candidate
from .matches import LONGEST_MATCH, copy, match_length

_SUFFIX_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, LONGEST_MATCH)
_FIRM_MATCH = 6  # A shorter match may be chance, and does not move the place.
_PATIENCE = 12  # After this many tokens without a firm match, the prediction is taken to be off.


class Prediction:
    """The source behind OpenAI's predicted outputs, for one sequence."""

    def __init__(self, prompt: str, predicted: str) -> None:
        # The prompt's end comes first, so that an answer which starts as predicted has a long match at once.
        self._text = prompt[-LONGEST_MATCH:] + predicted
        self._start = self._place = len(self._text) - len(predicted)
        self._followed: tuple[str, int | None] = "", None
        self._matched_at = len(prompt)

    def _find(self, text: str) -> int | None:
        """Returns where the text's longest suffix ends in the prediction.

        That is its first occurrence from the present place on, or else its last one before.
        """
        found = None
        for length in _SUFFIX_LENGTHS:
            suffix = text[-length:]
            if (at := self._text.find(suffix, max(0, self._place - len(suffix)))) < 0:
                at = self._text.rfind(suffix, max(0, self._start - len(suffix)), self._place)
            if at < 0:
                break
            found = at + len(suffix)
        return found

    def follow(self, text: str) -> None:
        """Moves the place after the answer has grown. It tells apart passages that the prediction repeats."""
        end = self._find(text)
        self._followed = text, end
        if end is not None and match_length(text, self._text, end) >= _FIRM_MATCH:
            self._place = end
            self._matched_at = len(text)

    def is_promising(self, text: str) -> bool:
        """True if the prediction may well cover the rest of the answer."""
        return len(self._text) - self._start >= LONGEST_MATCH and len(text) - self._matched_at < _PATIENCE

    def look_up(self, text: str) -> Iterator[Candidate]:
        followed, end = self._followed
        if (end := end if text is followed else self._find(text)) is None:
            return iter(())
        return copy(PREDICTION, self._text[end:], match_length(text, self._text, end), first_log_odds=-0.6)
