"""Joins the sources' guesses into one proposal, token by token."""

from collections.abc import Iterator, Sequence
from math import log
from typing import NamedTuple

from ...core.messages import DraftOutput
from ...core.stats import GRAMMAR
from ..grammar_matcher import GrammarMatcher, only_token
from .judge import Judge, Ruling
from .opinion import Lookup, Opinion, spell

_SUREST = 0.999


class Link(NamedTuple):
    ruling: Ruling
    reach: float  # the chance that the chain is accepted up to and including this token


def _rule(opinions: list[Opinion], judge: Judge, mask: int | None) -> Ruling | None:
    if mask is not None:
        if (forced := only_token(mask)) is not None:
            return Ruling(forced, GRAMMAR, {forced: 1.0}, [])
        opinions = [opinion for opinion in opinions if mask >> opinion.token_id & 1]
    return judge.rule(opinions) if opinions else None


def weave(text: str, lookups: Sequence[Lookup], judge: Judge, guide: GrammarMatcher | None = None) -> Iterator[Link]:
    """The likeliest token at each position, until no source has a guess. An overruled source looks again from there.

    A grammar strikes out the guesses that it forbids, and where it leaves no choice, it is the only source.
    """
    trails, reach, path = [lookup(text) for lookup in lookups], 1.0, tuple[int, ...]()
    while True:
        opinions = [next(trail, None) for trail in trails]
        mask = guide.mask(path) if guide else None
        if (ruling := _rule([opinion for opinion in opinions if opinion], judge, mask)) is None:
            return
        path += (ruling.token_id,)
        reach *= ruling.chance
        yield Link(ruling, reach)
        text += chr(ruling.token_id)
        trails = [
            trail if opinion and opinion.token_id == ruling.token_id else lookup(text)
            for lookup, trail, opinion in zip(lookups, trails, opinions, strict=True)
        ]


def as_lookup(source: str, read: str, drafted: DraftOutput) -> Lookup:
    """A draft's reply as one more source. It has guesses only for the text that it `read`, and what it wrote after."""
    written = read + spell(drafted.token_ids)

    def look_up(text: str) -> Iterator[Opinion]:
        if len(text) >= len(read) and written.startswith(text):
            for index in range(len(text) - len(read), len(drafted.token_ids)):
                chance = max(1 - _SUREST, min(drafted.confidences[index], _SUREST))
                yield Opinion(source, drafted.token_ids[index], log(chance / (1 - chance)), int(6 * chance))

    return look_up
