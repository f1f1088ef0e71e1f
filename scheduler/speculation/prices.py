"""Weighs the time that guesses should save against the time that they take, for one step. All amounts are seconds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.messages import EarlyExit
from .chain import Link
from .costs import Costs
from .judge import Record

_INDEPENDENCE = 0.75  # of a draft's mistakes from a lookup's


class Gain(NamedTuple):
    seconds: float
    tokens: float  # that the step would then emit


class Offer(NamedTuple):
    """What the draft could do for one sequence."""

    lead: list[Link]  # the sure links from which it would go on
    surplus: float  # after its share of the call and of the first pass


class Prices:
    def __init__(
        self, costs: Costs, num_sequences: int, num_rows: int, context: int, speedup: float, exposure: float
    ) -> None:
        """`num_rows` is the step's size without proposals, `speedup` what speculation has lately gained, and
        `exposure` the share of the draft's time that holds the target up.
        """
        self._target, self._draft, self._exposure = costs.target, costs.draft, exposure
        self._num_rows, self._context = num_rows, context
        self.num_sequences, self.speedup = num_sequences, speedup
        self.plain_step = costs.target.seconds(num_sequences, context)
        self.token = self.plain_step / num_sequences / speedup  # what an accepted token saves later
        self._draft_pass, self._draft_row = self.drafting(num_passes=1), self.drafting(num_rows=1)
        self._rows: dict[int, float] = {}

    def step(self, num_proposed: int) -> float:
        return self._target.seconds(self._num_rows + num_proposed, self._context)

    def drafting(self, num_calls: float = 0, num_passes: float = 0, num_rows: float = 0) -> float:
        return self._exposure * self._draft.seconds(num_calls, num_passes, num_rows)

    def row(self, index: int) -> float:
        """Verifying one more token, after that many."""
        if index not in self._rows:
            self._rows[index] = self._target.row_seconds(self._num_rows + index)
        return self._rows[index]

    def pays(self, reach: float, index: int) -> bool:
        return reach * self.token > self.row(index)

    def _depths(self, lead: int, count: int, acceptance: float, sharers: int) -> Iterator[tuple[int, float, float]]:
        """Each index that the draft may guess, with the prices of verifying and of guessing it.

        The other sequences fill the step and share the draft's passes, but fewer of them at each depth.
        """
        others, their_rows = sharers - 1.0, 0.0
        for index in range(lead, lead + count):
            their_rows += others * acceptance
            yield index, self.row(index + int(their_rows)), self._draft_pass / (1 + others) + self._draft_row
            others *= acceptance

    def draft_gain(self, chain: Sequence[Link], lead: int, count: int, acceptance: float, sharers: int) -> Gain:
        """What the draft would save beyond the lookups' `chain`, by guessing up to `count` tokens after its `lead`."""
        start = chain[lead - 1].reach if lead else 1.0
        seconds, tokens = -self.drafting(num_calls=1 / sharers, num_rows=lead), 1.0 + lead * start
        # The draft will say how sure it is before a row is spent. Take it to be half the time surer than usual.
        for own in (acceptance * (2 - acceptance), acceptance**2):
            reach = start
            for index, row, drafting in self._depths(lead, count, acceptance, sharers):
                chance, found = (chain[index].ruling.chance, chain[index].reach) if index < len(chain) else (0.0, 0.0)
                lower, higher = sorted((chance, own if index == lead else acceptance))
                reach *= higher + _INDEPENDENCE * lower * (1 - higher)
                saved = max(row, reach * self.token) - max(row, found * self.token) - drafting
                if saved <= 0 and index > lead:
                    break
                seconds, tokens = seconds + saved / 2, tokens + reach / 2
        return Gain(seconds, tokens)

    def early_exit(self, lead: Sequence[Link], count: int, record: Record, sharers: int) -> EarlyExit:
        acceptance = record.draft_acceptance
        worth = (lead[-1].reach if lead else 1.0) * acceptance * self.token
        depths = self._depths(len(lead), count, acceptance, sharers)
        thresholds = tuple((row + self._draft_row) / worth for _, row, _ in depths)
        return EarlyExit(thresholds[1:], acceptance / record.draft_confidence)
