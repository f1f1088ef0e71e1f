"""Merges the sources' guesses into one chain, token by token."""

from collections.abc import Iterator, Sequence
from math import log
from typing import NamedTuple

from ...core.messages import DraftOutput
from ...core.stats import GRAMMAR
from ..grammar_matcher import GrammarMatcher, only_token
from .acceptance import AcceptanceModel, ScoredToken
from .candidate import Candidate, Lookup, as_text

_MAX_CONFIDENCE = 0.999
_CONFIDENCE_BUCKETS = 6


class ChainToken(NamedTuple):
    """One token of a chain. A proposal is the leading part of a chain that is worth verifying."""

    scored: ScoredToken
    survival: float  # This is the probability that the chain is accepted up to and including this token.


def _choose(candidates: list[Candidate], model: AcceptanceModel, mask: int | None) -> ScoredToken | None:
    if mask is not None:
        if (forced := only_token(mask)) is not None:
            return ScoredToken(forced, GRAMMAR, {forced: 1.0}, [])
        candidates = [candidate for candidate in candidates if mask >> candidate.token_id & 1]
    return model.score(candidates) if candidates else None


def merge(
    text: str, lookups: Sequence[Lookup], model: AcceptanceModel, grammar: GrammarMatcher | None = None
) -> Iterator[ChainToken]:
    """Yields the likeliest token at each position after the text, until no source has a guess.

    A source whose guess loses looks again, from the token that won. A grammar removes the guesses that it forbids, and
    where it allows only one token, it is the only source.
    """
    streams = [lookup(text) for lookup in lookups]
    survival = 1.0
    path: tuple[int, ...] = ()
    while True:
        candidates = [next(stream, None) for stream in streams]
        mask = grammar.mask(path) if grammar else None
        if (scored := _choose([candidate for candidate in candidates if candidate], model, mask)) is None:
            return
        path += (scored.token_id,)
        survival *= scored.probability
        yield ChainToken(scored, survival)
        text += chr(scored.token_id)
        streams = [
            stream if candidate and candidate.token_id == scored.token_id else lookup(text)
            for lookup, stream, candidate in zip(lookups, streams, candidates, strict=True)
        ]


def as_lookup(source: str, read: str, output: DraftOutput) -> Lookup:
    """Turns the draft's output into a lookup. It has guesses only along the text that it read and then wrote."""
    written = read + as_text(output.token_ids)

    def look_up(text: str) -> Iterator[Candidate]:
        if len(text) >= len(read) and written.startswith(text):
            for index in range(len(text) - len(read), len(output.token_ids)):
                confidence = max(1 - _MAX_CONFIDENCE, min(output.confidences[index], _MAX_CONFIDENCE))
                log_odds = log(confidence / (1 - confidence))
                yield Candidate(source, output.token_ids[index], log_odds, int(_CONFIDENCE_BUCKETS * confidence))

    return look_up
