"""Finds second guesses for the positions of a chain. core/siblings.py says how the target verifies them."""

from collections.abc import Iterator

from ...core.messages import Sibling
from .guesses import Guesses, SiblingGuess

_TRUST = 0.75  # A runner-up is taken to be right this often, relative to what the draft believes.


def sibling_guesses(guesses: Guesses, draft_source: str) -> Iterator[SiblingGuess]:
    """Yields the guesses that lost to the chain's tokens, and the draft's runners-up while the chain is the draft's."""
    drafted = guesses.drafted
    runners_up = drafted.runners_up
    ending_ids = guesses.sequence.request.stopping.ending_ids  # Nothing follows these, so a row would gain nothing.
    reached = 1.0
    for index, (scored, survival) in enumerate(guesses.worth_verifying):
        rest = _TRUST * (1 - sum(scored.probabilities.values()))
        others = {r.token_id: (draft_source, rest * r.share) for r in runners_up if r.index == index}
        others |= {c.token_id: (c.source, scored.probabilities[c.token_id]) for c in reversed(scored.candidates)}
        for token_id, (source, probability) in others.items():
            if token_id != scored.token_id and token_id not in ending_ids:
                # A sibling is verified only beside its position's token, so it must not rank above that.
                yield SiblingGuess(Sibling(index, token_id), source, min(survival, reached * probability))
        if drafted.token_ids[index : index + 1] != (scored.token_id,):
            runners_up = ()
        reached = survival
