"""Prices one step's choices from the cost model. All amounts are in seconds."""

from collections.abc import Collection

from .cost_model import CostModel


class StepCosts:
    """What verifying and drafting cost in one step, and what an accepted token saves."""

    def __init__(
        self, model: CostModel, num_sequences: int, num_rows: int, context: float, speedup: float, exposure: float
    ) -> None:
        """`num_rows` is the step's size without proposals, and `context` comes from `TargetCost.context`.

        `speedup` is what speculation has lately gained. `exposure` is the share of the draft's time that holds up the
        target, which is below 1 when the two overlap.
        """
        self._target = model.target
        self._draft = model.draft
        self.num_rows = num_rows
        self._context = context
        self._exposure = exposure
        self._pass_share = model.draft.pass_share(num_sequences)
        self._rows: dict[int, float] = {}
        self.num_sequences = num_sequences
        self.speedup = speedup
        self.plain_step = model.target.seconds(num_sequences, context)
        self.token_value = self.plain_step / num_sequences / speedup  # An accepted token saves this much later.
        self.draft_pass = self.drafting(num_passes=1)
        self.draft_row = exposure * model.draft.guess_seconds
        self.draft_block = exposure * model.draft.block_seconds

    def verifying(self, num_proposed: int) -> float:
        """Returns the target's time for the step with that many proposed tokens."""
        return self._target.seconds(self.num_rows + num_proposed, self._context)

    def drafting(self, num_calls: float = 0, num_passes: float = 0, num_rows: float = 0) -> float:
        return self._exposure * self._draft.seconds(num_calls, num_passes * self._pass_share, num_rows)

    def draft_call(self, lengths: Collection[list[int]]) -> float:
        """Returns the time of a call in which each draft guesses these many tokens for its sequences."""
        guessing_s = sum(sum(own) * self.draft_row + len(own) * self.draft_block for own in lengths)
        return self.drafting(1, sum(self._draft.passes(max(own)) for own in lengths)) + guessing_s

    def row(self, index: int) -> float:
        """Returns the cost of verifying one more proposed token in a step that has `index` of them."""
        if index not in self._rows:
            self._rows[index] = self._target.row_seconds(self.num_rows + index)
        return self._rows[index]

    def pays(self, survival: float, index: int) -> bool:
        """True if a token that is accepted with this probability should save more than its row costs."""
        return survival * self.token_value > self.row(index)
