"""Guesses that the text will go on as it did the last time it ended this way."""

from collections.abc import Iterator
from itertools import cycle

from .matches import copy, match_length
from .opinion import Opinion


def look_up(text: str, shortest: int, longest: int) -> Iterator[Opinion]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    follows = None
    search_end = len(text) - 1
    for length in range(shortest, min(longest, len(text) - 1) + 1):
        if (at := text.rfind(text[-length:], 0, search_end)) < 0:
            break
        follows = search_end = at + length  # a longer match cannot end later than this one
    if follows is None:
        return iter(())
    # A match close to the end means a loop, which is guessed to go round again.
    return copy("ngram", cycle(text[follows:]), match_length(text, text, follows), first_log_odds=-1.6)
