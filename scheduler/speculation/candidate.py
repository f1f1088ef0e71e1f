"""The form in which every source gives its guesses."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple


class Candidate(NamedTuple):
    """One source's guess at one token."""

    source: str
    token_id: int
    log_odds: float  # This is the source's own estimate that it is right.
    bucket: int | tuple[int, ...]  # Acceptance is learnt separately for each kind of guess, such as a long match.


# Given a text from `as_text`, a lookup yields a guess at each next token, supposing that its earlier ones were right.
Lookup = Callable[[str], Iterator[Candidate]]


def as_text(token_ids: Iterable[int]) -> str:
    """Returns one character for each token, so that Python's string search finds runs of tokens."""
    return "".join(map(chr, token_ids))
