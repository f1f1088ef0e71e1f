"""Turns a match between two texts into candidates: the longer the match, the likelier its next token."""

from collections.abc import Iterable, Iterator
from math import log2

from ..candidate import Candidate

LONGEST_MATCH = 32  # A longer match is hardly surer.


def match_length(text: str, other: str, end: int) -> int:
    """Returns how many of the text's last tokens stand before `end` in the other."""
    most = min(LONGEST_MATCH, len(text), end)
    return next((length for length in range(most) if text[-1 - length] != other[end - 1 - length]), most)


def copy(source: str, tokens: Iterable[str], matched: int, first_log_odds: float) -> Iterator[Candidate]:
    """Yields the tokens that follow a match of `matched` tokens.

    `first_log_odds` is for a match of one token. Each doubling of the match about doubles the odds.
    """
    for length, token in enumerate(tokens, matched):
        doublings = log2(min(length, LONGEST_MATCH))
        yield Candidate(source, ord(token), first_log_odds + 0.8 * doublings, int(1.5 * doublings))
