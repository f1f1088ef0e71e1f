"""What every source of guesses gives."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple


class Opinion(NamedTuple):
    """One source's guess at one token."""

    source: str
    token_id: int
    log_odds: float  # that it is right, before anything has been learnt about this source
    clue: Hashable  # a coarse kind of guess, whose record is kept apart


Lookup = Callable[[str], Iterator[Opinion]]
"""Given a spelled text, yields a guess at each next token, supposing that its earlier guesses were right."""


def spell(token_ids: Iterable[int]) -> str:
    """One character for each token, so that Python's string search finds runs of tokens."""
    return "".join(map(chr, token_ids))
