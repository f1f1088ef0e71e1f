"""Gives a draft that does not seem to pay a small share of the time, in which it can show that it now does."""

from collections.abc import Callable

from .acceptance import AcceptanceStats
from .step_costs import StepCosts

PROBE_SHARE = 0.01  # Probes get this share of the decoding time.
_HOPELESS_WAIT = 20  # Under a load at which no draft could pay, probes are this much rarer, and only check the costs.
_GUESSES_AFTER_READING = 3


class Probes:
    """A token bucket of seconds."""

    def __init__(self) -> None:
        self._credit_s = 0.0
        self._count = 0

    def earn(self, costs: StepCosts, num_undrafted: int) -> None:
        self._credit_s += PROBE_SHARE * costs.plain_step * num_undrafted / costs.num_sequences

    def take(self, costs: StepCosts, backlog: int, adapter: AcceptanceStats, could_pay: Callable[[], bool]) -> bool:
        """Pays for one guess, after that many tokens of catching up, and returns True if the credit allowed it."""
        guess_s = costs.drafting(1, 1, 1)
        reading_s = costs.drafting(num_rows=backlog)
        # Once the draft has caught up, a few more guesses cost little, and tell much more than one.
        needed_s = reading_s + guess_s + (_GUESSES_AFTER_READING * guess_s if reading_s > guess_s else 0.0)
        if self._credit_s < needed_s or (self._credit_s < _HOPELESS_WAIT * needed_s and not could_pay()):
            return False
        self._credit_s = min(self._credit_s - reading_s - guess_s, _GUESSES_AFTER_READING * guess_s)
        self._count += 1
        adapter.last_probe = self._count
        return True
