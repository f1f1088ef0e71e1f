"""Whether the draft works while the target verifies: on the other half of a batch, or ahead of a lone request."""

from collections.abc import Sequence
from math import ceil

from ...core.config import SchedulerConfig
from .costs import Costs
from .judge import Mean

_MARGIN = 1.02  # by which halves must promise to be faster, before the batch is split


class Overlap:
    def __init__(self, config: SchedulerConfig, costs: Costs) -> None:
        speculation, self._costs = config.speculation, costs
        self._is_forced, self._adaptive = speculation.overlap is True, speculation.adaptive
        is_free = speculation.overlap == "auto" and speculation.adaptive and config.draft_has_device
        self.is_allowed = config.draft_spec is not None and (self._is_forced or is_free)
        self._longest = config.draft_spec.max_tokens if config.draft_spec else 0
        self._is_halved = False
        self.exposure = 1.0  # the share of the draft's time that a step of half the batch feels
        self.passes = Mean(0.9, 1)  # of the draft's calls for a lone request

    @property
    def hides_reading(self) -> bool:
        """Whether the draft reads a prompt while the target does."""
        return self._is_forced or (self.is_allowed and self._costs.target.contention < 1)

    def _step(self, num_sequences: float, context: float, length: int) -> tuple[float, float]:
        """The target's and the draft's seconds, with proposals of that length."""
        drafting = self._costs.draft.seconds(1, length, num_sequences * length) if length else 0.0
        return self._costs.target.seconds(num_sequences * (1 + length), context), drafting

    def halves(self, contexts: Sequence[int], acceptance: float) -> bool:
        """Each way is judged at its own best draft length. Halves read the target's weights twice."""
        count, context, contention = len(contexts), sum(contexts), self._costs.target.contention
        if count < 2:
            return False
        whole = halved = tokens = 0.0  # tokens a second for each sequence, and tokens a step
        for length in range(self._longest + 1):
            tokens += acceptance**length
            whole = max(whole, tokens / sum(self._step(count, context, length)))
            verifying, drafting = self._step(count / 2, context / 2, length)
            if length and (rate := tokens / (2 * max(verifying + contention * drafting, drafting))) > halved:
                halved, self.exposure = rate, min(1.0, contention + (drafting / verifying) ** 2)
        self._is_halved = self._is_forced or halved > whole * (1 if self._is_halved else _MARGIN)
        return self._is_halved

    def count_ahead(self, hit_chance: float, verifying_s: float) -> int:
        """How many tokens to guess past the bonus token. If that is guessed right, the next step spares its call."""
        if not self._adaptive:
            return self._longest
        draft, usual = self._costs.draft, self.passes.given(2)
        call_s, pass_s = draft.seconds(num_calls=1), draft.seconds(num_passes=1, num_rows=1)
        hidden = int((verifying_s - call_s) / pass_s) - 1
        needed_s = call_s + (1 + usual) * pass_s
        cost_s = self._costs.target.contention * min(needed_s, verifying_s) + max(0.0, needed_s - verifying_s)
        pays = hit_chance * (needed_s - pass_s) > cost_s
        return min(self._longest, max(hidden, ceil(usual))) if pays or self._is_forced else 0
