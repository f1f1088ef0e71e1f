"""Guesses that the text will go on as it did the last time it ended this way."""

from array import array
from itertools import cycle, islice

from ..core.options import SpeculativeConfig
from .proposer import Proposer
from .sequence import Entry

_SHORTEST_GUESS = 4


def look_up(token_ids: list[int], shortest: int, longest: int, count: int) -> tuple[int, ...]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    tokens = array("I", token_ids)
    text, width = tokens.tobytes(), tokens.itemsize
    follows = None
    search_end = len(text) - width
    for length in range(shortest, min(longest, len(tokens) - 1) + 1):
        ending = text[-length * width :]
        while (at := text.rfind(ending, 0, search_end)) > 0 and at % width:  # a match must start at a token
            search_end = at + len(ending) - 1
        if at < 0:
            break
        search_end = at + len(ending)  # a longer match cannot end later than this one
        follows = search_end // width
    if follows is None:
        return ()
    # A match close to the end means a loop, which is guessed to go round again.
    return tuple(islice(cycle(token_ids[follows : follows + count]), count))


class NgramProposer(Proposer):
    """Lookup is so cheap that it happens while planning, and only real guesses take room in the step."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config

    def reserve(self, entry: Entry, limit: int) -> int:
        config, sequence = self._config, entry.sequence
        count = min(limit, sequence.lookup_length) if config.adaptive else limit
        entry.proposal = look_up(sequence.token_ids, config.prompt_lookup_min, config.prompt_lookup_max, count)
        return len(entry.proposal)

    def observe(self, entry: Entry, num_accepted: int) -> None:
        if entry.proposal:
            entry.sequence.lookup_length = max(_SHORTEST_GUESS, 2 * num_accepted)
