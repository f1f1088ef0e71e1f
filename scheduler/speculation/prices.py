"""Weighs the time that guesses should save against the time that they take, for one step. All amounts are seconds."""

from collections.abc import Sequence

from .chain import Link
from .costs import Costs

_INDEPENDENCE = 0.5  # of a draft's mistakes from a lookup's


class Prices:
    def __init__(self, costs: Costs, num_sequences: int, num_rows: int, context: int, speedup: float) -> None:
        """`num_rows` is the step's size without proposals, and `speedup` what speculation has lately gained."""
        self._target, self.draft, self._num_rows, self._context = costs.target, costs.draft, num_rows, context
        self.num_sequences, self.speedup = num_sequences, speedup
        self.plain_step = costs.target.seconds(num_sequences, context)
        self.token = self.plain_step / num_sequences / speedup  # what an accepted token saves later
        self._steps: dict[int, float] = {}

    def step(self, num_proposed: int) -> float:
        if num_proposed not in self._steps:
            self._steps[num_proposed] = self._target.seconds(self._num_rows + num_proposed, self._context)
        return self._steps[num_proposed]

    def row(self, index: int, sharers: int = 1) -> float:
        """Verifying the token at this index of a proposal, if that many sequences propose as much."""
        return (self.step((index + 1) * sharers) - self.step(index * sharers)) / sharers

    def pays(self, reach: float, index: int) -> bool:
        return reach * self.token > self.row(index)

    def draft_token(self, sharers: int) -> float:
        return self.draft.seconds(num_passes=1 / sharers, num_rows=1)

    def draft_gain(self, chain: Sequence[Link], lead: int, count: int, acceptance: float, sharers: int) -> float:
        """What the draft would save beyond the lookups' `chain`, by guessing up to `count` tokens after its `lead`."""
        reach = chain[lead - 1].reach if lead else 1.0
        total, best = -self.draft.seconds(num_calls=1 / sharers, num_rows=lead), 0.0
        for index in range(lead, lead + count):
            chance, looked_up = (chain[index].ruling.chance, chain[index].reach) if index < len(chain) else (0.0, 0.0)
            lower, higher = sorted((chance, acceptance))
            reach *= higher + _INDEPENDENCE * lower * (1 - higher)
            row = self.row(index, sharers)
            if reach * self.token <= row:
                break
            total += reach * self.token - max(row, looked_up * self.token) - self.draft_token(sharers)
            best = max(best, total)
        return best

    def floors(self, reach: float, lead: int, count: int, acceptance: float, sharers: int) -> tuple[float, ...]:
        """How sure the draft must be of its first token, of its first two and so on, for one more to pay."""
        worth, drafting = reach * acceptance * self.token, self.draft_token(sharers)
        return tuple((drafting + self.row(index, sharers)) / worth for index in range(lead + 1, lead + count))
