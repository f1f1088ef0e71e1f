"""The default policy. It drafts and verifies a token only if that should save more time than it costs."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ...core.messages import DraftItem, EarlyExit
from ..sequence import Sequence
from .acceptance import MovingAverage
from .drafter import Drafter
from .guesses import DraftRequest, Guesses
from .merge import ChainToken
from .policy import FixedPolicy
from .probes import Probes
from .sources import SequenceSources
from .step_costs import StepCosts

_SURE = 0.9  # A looked-up token this likely is not worth a pass of the draft, which goes on after it instead.
_INDEPENDENCE = 0.75  # The draft's mistakes are taken to be this independent of a lookup's.
_FIRST_ANSWER_LENGTH = 128  # This is assumed until some of an adapter's answers have finished.
_HOPED_ACCEPTANCE = 0.9


class DraftEstimate(NamedTuple):
    """What the draft should gain for one sequence in one step."""

    prefix: list[ChainToken]  # The draft would go on from these tokens, of which a lookup is sure.
    num_tokens: int
    saved_s: float  # This is net of the sequence's share of the call and of its passes.


def _depth_costs(
    costs: StepCosts, start: int, count: int, acceptance: float, num_drafted: int, tokens_per_pass: int = 1
) -> Iterator[tuple[int, float, float]]:
    """Yields each index of the chain that the draft may guess, with the costs of verifying it and of guessing it.

    The other drafted sequences fill the step and share the draft's passes, but fewer of them at each depth.
    """
    num_others = num_drafted - 1.0
    their_rows = 0.0
    for depth in range(count):
        their_rows += num_others * acceptance
        pass_s = costs.draft_pass / (1 + num_others) if depth % tokens_per_pass == 0 else 0.0
        yield start + depth, costs.row(start + depth + int(their_rows)), pass_s + costs.draft_row
        num_others *= acceptance


def _draft_gain(
    drafter: Drafter,
    costs: StepCosts,
    chain: list[ChainToken],
    start: int,
    count: int,
    acceptance: float,
    num_drafted: int,
) -> tuple[float, float]:
    """Returns the seconds that guessing from `start` on saves beyond the lookups' chain, and the step's tokens then."""
    first_survival = chain[start - 1].survival if start else 1.0
    saved_s = -costs.drafting(num_calls=1 / num_drafted, num_rows=start)
    num_tokens = 1.0 + start * first_survival
    # The draft reports its confidence before a row is spent. Half of the time it is above its mean, and half below.
    for first_acceptance in (acceptance * (2 - acceptance), acceptance**2):
        survival = first_survival
        for index, row_s, draft_s in _depth_costs(
            costs, start, count, acceptance, num_drafted, drafter.spec.tokens_per_pass
        ):
            found = chain[index] if index < len(chain) else None
            lower, higher = sorted(
                (found.scored.probability if found else 0.0, first_acceptance if index == start else acceptance)
            )
            survival *= higher + _INDEPENDENCE * lower * (1 - higher)
            without_draft_s = max(row_s, found.survival * costs.token_value) if found else row_s
            gain_s = max(row_s, survival * costs.token_value) - without_draft_s - draft_s
            if gain_s <= 0 and index > start:
                break
            saved_s += gain_s / 2
            num_tokens += survival / 2
    return saved_s, num_tokens


def _expected_tokens(sequence: Sequence, sources: SequenceSources) -> float:
    """Returns how many more tokens a sequence should write. One that has outrun the usual length goes on a while."""
    usual = sources.acceptance.adapter.answer_length.given(_FIRST_ANSWER_LENGTH)
    return min(sequence.num_tokens_left, max(usual - sequence.num_output, sequence.num_output / 2))


class AdaptivePolicy(FixedPolicy):
    """It aims at the most tokens a second for the whole batch. `FixedPolicy` describes the methods."""

    def __init__(self) -> None:
        self._probes = Probes()
        # Both averages are relative to a step without speculation.
        self._tokens_per_step = MovingAverage(0.95, 1)
        self._time_per_step = MovingAverage(0.95, 1)

    def _saved_s(
        self,
        drafter: Drafter,
        guesses: Guesses,
        start: int,
        count: int,
        costs: StepCosts,
        num_drafted: int,
        floor: float,
    ) -> float:
        """Returns what the draft saves in each step, or the floor if that is more.

        What the draft has yet to read, such as the prompt, must be earned back before the answer ends.
        """
        sequence, sources = guesses.sequence, guesses.sources
        is_predicted = sources.prediction is not None and sources.prediction.is_promising(sources.text)
        if is_predicted and drafter.takes_prefix and not sequence.num_draft_computed:
            return floor  # The draft may never need to read this prompt.
        acceptance = sources.acceptance.request.draft_acceptance
        saved_s, num_tokens = _draft_gain(drafter, costs, guesses.chain, start, count, acceptance, num_drafted)
        if saved_s <= floor:
            return floor
        num_steps = max(1, _expected_tokens(sequence, sources) * costs.speedup / num_tokens)
        return saved_s - costs.drafting(num_rows=drafter.backlog(sequence)) / num_steps

    def wants_draft_prefill(
        self, drafter: Drafter, sequence: Sequence, sources: SequenceSources, costs: StepCosts
    ) -> bool:
        guesses = Guesses(sequence, sources, min(drafter.spec.max_tokens, sequence.max_proposal))
        if self._saved_s(drafter, guesses, 0, guesses.limit, costs, costs.num_sequences, 0.0) > 0:
            return True
        return not drafter.can_join_later and self._take_probe(drafter, guesses, costs)

    def wants_lookups(self, costs: StepCosts) -> bool:
        return costs.pays(1.0, 0)

    def is_worth_verifying(self, sequence: Sequence, token: ChainToken, index: int, costs: StepCosts) -> bool:
        # The target's own token comes free, so a token that ends the answer is never worth a row.
        return costs.pays(token.survival, index) and token.scored.token_id not in sequence.request.stopping.ending_ids

    def _estimates(
        self, drafter: Drafter, batch: list[Guesses], costs: StepCosts, num_drafted: int
    ) -> dict[Guesses, DraftEstimate]:
        """Returns the sequences that add something to a call for `num_drafted`, even if less than their share of it."""
        share_s = costs.drafting(1 / num_drafted, 1 / num_drafted) if num_drafted > 1 else 0.0
        estimates = {}
        for guesses in batch:
            if (limit := min(guesses.limit, drafter.max_guesses(guesses.sequence))) < 1:
                continue
            found = guesses.worth_verifying if drafter.takes_prefix else []
            prefix = list(takewhile(lambda token: token.scored.probability >= _SURE, found))
            if (count := limit - len(prefix)) < 1:
                continue
            saved_s = self._saved_s(drafter, guesses, len(prefix), count, costs, num_drafted, -share_s)
            if saved_s > -share_s:
                estimates[guesses] = DraftEstimate(prefix, count, saved_s)
        return estimates

    def draft_requests(self, drafter: Drafter, batch: list[Guesses], costs: StepCosts) -> dict[Guesses, DraftRequest]:
        """Takes all that add something, if together they pay for the call, or else those that pay their own share."""
        estimates = self._estimates(drafter, batch, costs, costs.num_sequences)
        if estimates and len(estimates) != costs.num_sequences:
            estimates = self._estimates(drafter, list(estimates), costs, len(estimates))
        if sum(estimate.saved_s for estimate in estimates.values()) <= 0:
            paying = [guesses for guesses, estimate in estimates.items() if estimate.saved_s > 0]
            estimates = self._estimates(drafter, paying, costs, len(paying))
            if sum(estimate.saved_s for estimate in estimates.values()) <= 0:
                return {}
        return {
            guesses: DraftRequest(
                count,
                tuple(token.scored.token_id for token in prefix),
                self.early_exit(guesses, prefix, count, costs, len(estimates)),
            )
            for guesses, (prefix, count, _) in estimates.items()
        }

    def probe(self, drafter: Drafter, undrafted: list[Guesses], costs: StepCosts) -> Guesses | None:
        self._probes.earn(costs, len(undrafted))
        able = [guesses for guesses in undrafted if drafter.max_guesses(guesses.sequence) > 0]
        # The adapters take turns, each with the sequence of which the draft has least to read.
        chosen = min(able, key=_probe_order, default=None)
        return chosen if chosen and self._take_probe(drafter, chosen, costs) else None

    def _take_probe(self, drafter: Drafter, guesses: Guesses, costs: StepCosts) -> bool:
        def could_pay() -> bool:
            return _draft_gain(drafter, costs, [], 0, 1, _HOPED_ACCEPTANCE, costs.num_sequences)[0] > 0

        return self._probes.take(
            costs, drafter.backlog(guesses.sequence), guesses.sources.acceptance.adapter, could_pay
        )

    def early_exit(
        self, guesses: Guesses, prefix: list[ChainToken], count: int, costs: StepCosts, num_drafted: int
    ) -> EarlyExit:
        stats = guesses.sources.acceptance.request
        acceptance = stats.draft_acceptance
        value_s = (prefix[-1].survival if prefix else 1.0) * acceptance * costs.token_value
        depths = _depth_costs(costs, len(prefix), count, acceptance, num_drafted)
        thresholds = tuple((row_s + costs.draft_row) / value_s for _, row_s, _ in depths)
        return EarlyExit(thresholds[1:], acceptance / stats.draft_confidence)

    def call_limits(self, items: dict[Guesses, DraftItem], costs: StepCosts, exposure: float) -> tuple[float, int]:
        stats = [guesses.sources.acceptance.request for guesses in items]
        acceptance = sum(own.draft_acceptance for own in stats) / len(stats)
        min_margin = exposure * costs.draft_pass / (acceptance * costs.token_value)
        # A draft that cannot exit early goes as far as it would if it always had its mean confidence.
        count = 1
        while min_margin < sum(
            max(0, item.margin([-1] * count, [own.draft_confidence] * count))
            for item, own in zip(items.values(), stats, strict=True)
            if count < item.max_tokens
        ):
            count += 1
        return min_margin, count

    def proposal_lengths(self, batch: list[Guesses], costs: StepCosts) -> dict[Guesses, int]:
        # Rows cost more as the step grows, so the likeliest tokens of the whole batch go first.
        tokens = [(token.survival, guesses) for guesses in batch for token in guesses.worth_verifying]
        tokens.sort(key=lambda pair: -pair[0])
        end = next((index for index, (survival, _) in enumerate(tokens) if not costs.pays(survival, index)), None)
        return Counter(guesses for _, guesses in tokens[:end])

    def record_step(self, lengths: dict[Guesses, int], num_sequences: int, costs: StepCosts, draft_s: float) -> None:
        expected = sum(token.survival for guesses, length in lengths.items() for token in guesses.chain[:length])
        self._tokens_per_step.add(1 + expected / num_sequences)
        self._time_per_step.add((costs.verifying(sum(lengths.values())) + draft_s) / costs.plain_step)
        self.speedup = max(1.0, self._tokens_per_step.given(1) / self._time_per_step.given(1))


def _probe_order(guesses: Guesses) -> tuple[int, int]:
    sequence = guesses.sequence
    return guesses.sources.acceptance.adapter.last_probe, len(sequence.token_ids) - sequence.num_draft_computed
