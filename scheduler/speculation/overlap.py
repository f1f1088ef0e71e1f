"""Decides whether the draft works while the target verifies. There are three ways in which it can.

- It reads a prompt while the target reads it.
- With microbatches, it drafts for one half of the batch while the target verifies the other.
- With an async draft, it guesses for a lone request's next step, as if this step's proposal will all be accepted.
"""

from collections.abc import Iterable
from math import ceil

from ...core.config import SchedulerConfig
from ..sequence import Sequence
from .acceptance import MovingAverage
from .cost_model import CostModel
from .draft_items import DraftItemBuilder
from .guesses import Guesses

_HYSTERESIS = 1.02  # Microbatches must promise to be this much faster before the batch is split.


class Overlap:
    def __init__(self, config: SchedulerConfig, costs: CostModel) -> None:
        speculation = config.speculation
        self._costs = costs
        self._is_forced = speculation.overlap is True
        self._is_adaptive = speculation.adaptive
        is_automatic = speculation.overlap == "auto" and speculation.adaptive and config.draft_has_device
        self.is_allowed = (config.draft_spec is not None or config.max_drafts > 0) and (self._is_forced or is_automatic)
        self._is_split = False
        self.exposure = 1.0  # This share of the draft's time holds up a microbatch's step.
        self.draft_length = MovingAverage(0.9, 1)  # This follows the draft's calls for a lone request.

    @property
    def hides_prefill(self) -> bool:
        """True if the draft should read a prompt while the target does, and not before."""
        return self._is_forced or (self.is_allowed and self._costs.target.contention < 1)

    def _step_seconds(self, num_sequences: float, num_drafts: int, context: float, length: int) -> tuple[float, float]:
        """Returns the target's time and the draft's, for proposals of that length."""
        draft = self._costs.draft
        num_passes = min(num_drafts, num_sequences) * draft.passes(length)
        guessing_s = num_sequences * (length * draft.guess_seconds + draft.block_seconds)
        draft_s = draft.seconds(1, num_passes) + guessing_s if length else 0.0
        return self._costs.target.seconds(num_sequences * (1 + length), context), draft_s

    def wants_microbatches(self, builder: DraftItemBuilder, running: Iterable[Sequence], acceptance: float) -> bool:
        """Compares the two ways, each at its own best draft length. Microbatches read the target's weights twice."""
        decoding = [sequence for sequence in running if sequence.is_decoding]
        count = len(decoding)
        if count < 2 or 2 * sum(builder.max_guesses(sequence) > 0 for sequence in decoding) < count:
            return False
        context = self._costs.target.context(len(sequence.token_ids) for sequence in decoding)
        num_drafts = len({sequence.draft_id for sequence in decoding if sequence.is_draft_loaded})
        contention = self._costs.target.contention
        whole_rate = split_rate = 0.0  # Each is in tokens a second for one sequence.
        tokens_per_step = 0.0
        for length in range(builder.spec.max_tokens + 1):
            tokens_per_step += acceptance**length
            whole_s = sum(self._step_seconds(count, num_drafts, context, length))
            whole_rate = max(whole_rate, tokens_per_step / whole_s)
            target_s, draft_s = self._step_seconds(count / 2, num_drafts, context / 2, length)
            rate = tokens_per_step / (2 * max(target_s + contention * draft_s, draft_s))
            if length and rate > split_rate:
                split_rate = rate
                self.exposure = min(1.0, contention + (draft_s / target_s) ** 2)
        self._is_split = self._is_forced or split_rate > whole_rate * (1 if self._is_split else _HYSTERESIS)
        return self._is_split

    def async_draft_length(
        self, builder: DraftItemBuilder, guesses: Guesses, num_proposed: int, verify_s: float
    ) -> int:
        """Returns how many tokens an async draft should guess past the bonus token, or 0 if it would not pay.

        If the whole proposal is accepted and the bonus token is guessed right, the next step spares its draft call.
        """
        if not self._is_adaptive:
            return builder.spec.max_tokens
        survivals = [1.0, *(token.survival for token in guesses.chain)]
        if len(guesses.chain) > num_proposed:
            hit_probability = survivals[num_proposed + 1]
        else:
            hit_probability = survivals[num_proposed] * guesses.sources.adapter.acceptance.draft_acceptance
        call_s = self._costs.draft.seconds(num_calls=1)
        pass_s = self._costs.draft.seconds(num_passes=1, num_rows=1)
        usual_length = self.draft_length.given(2)
        draft_s = call_s + (1 + usual_length) * pass_s
        lost_s = self._costs.target.contention * min(draft_s, verify_s) + max(0.0, draft_s - verify_s)
        if not self._is_forced and hit_probability * (draft_s - pass_s) <= lost_s:
            return 0
        hidden_length = int((verify_s - call_s) / pass_s) - 1
        return min(builder.spec.max_tokens, max(hidden_length, ceil(usual_length)))
