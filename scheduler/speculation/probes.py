"""Gives a draft that does not seem to pay a small share of the time, in which to show that it now does."""

from .judge import Record
from .prices import Prices

PROBE_SHARE = 0.01  # of the decoding time
# Under a load at which even this acceptance would not pay, probes are that much rarer, and only check the costs.
_HOPED_ACCEPTANCE, _HOPELESS_WAIT = 0.9, 20
_GUESSES_AFTER_READING = 3


class Probes:
    def __init__(self) -> None:
        self._credit, self._count = 0.0, 0

    def earn(self, prices: Prices, num_undrafted: int) -> None:
        self._credit += PROBE_SHARE * prices.plain_step * num_undrafted / prices.num_sequences

    def take(self, prices: Prices, backlog: int, adapter: Record) -> bool:
        """Pays for one guess, after that many tokens of catching up, if the credit allows."""
        one_guess, reading = prices.drafting(1, 1, 1), prices.drafting(num_rows=backlog)
        # Once the draft has caught up, a few more guesses cost little and tell much more than one.
        spare = _GUESSES_AFTER_READING * one_guess if reading > one_guess else 0.0
        if self._credit < (cost := reading + one_guess + spare):
            return False
        is_hopeless = prices.draft_gain([], 0, 1, _HOPED_ACCEPTANCE, prices.num_sequences).seconds <= 0
        if is_hopeless and self._credit < _HOPELESS_WAIT * cost:
            return False
        self._credit = min(self._credit - reading - one_guess, _GUESSES_AFTER_READING * one_guess)
        self._count += 1
        adapter.probed_at = self._count
        return True
