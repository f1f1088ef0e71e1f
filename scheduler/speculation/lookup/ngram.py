"""Prompt lookup guesses that the text will go on as it did the last time it had this suffix."""

from collections.abc import Iterator
from itertools import cycle

from ..candidate import Candidate
from .matches import copy, match_length


def look_up(text: str, shortest: int, longest: int) -> Iterator[Candidate]:
    """Yields what followed the latest earlier occurrence of the longest suffix that has one."""
    follows = None
    search_end = len(text) - 1
    for length in range(shortest, min(longest, len(text) - 1) + 1):
        if (at := text.rfind(text[-length:], 0, search_end)) < 0:
            break
        follows = search_end = at + length  # A longer match cannot end later than this one.
    if follows is None:
        return iter(())
    # A match close to the end means a loop, which is guessed to go round again.
    return copy("ngram", cycle(text[follows:]), match_length(text, text, follows), first_log_odds=-1.6)
