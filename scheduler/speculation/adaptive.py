"""The default policy. It drafts and verifies a token only if that should save more time than it costs."""

from collections import Counter, abc, defaultdict
from functools import lru_cache

from ...core.draft_spec import DraftSpec
from ...core.messages import DraftItem, EarlyExit
from ..sequence import Sequence
from .draft_items import DraftItemBuilder
from .guesses import DraftRequest, Guesses
from .merge import ChainToken
from .policy import FixedPolicy
from .rows import choose_rows
from .sources import SequenceSources
from .speedups import Speedups
from .step_costs import StepCosts

PROBE_SHARE = 0.01  # A draft that does not seem to pay gets this share of the decoding time, to show that it now does.
_HOPELESS_ACCEPTANCE = 0.15  # A draft that is right less often than this gets half of that share.
_PROBES_AFTER_READING = 3  # Once the draft has read a sequence, a few probes cost little more than one.
_INDEPENDENCE = 0.75  # The draft's mistakes are taken to be this independent of a lookup's.
_HORIZON = 128  # An answer is taken to go on for this many tokens, unless max_tokens ends it sooner.
_LOADING_HORIZON = 8  # An own draft that is being loaded is taken to be there after this many tokens.
_NUM_CACHED = 256  # A step's sequences mostly ask the same few questions, so this many answers are kept.


@lru_cache(_NUM_CACHED)
def _row_costs(
    costs: StepCosts, count: int, acceptance: float, num_drafted: int, num_sharing: int
) -> tuple[tuple[float, float], ...]:
    """Returns, for each token that the draft may guess, the cost of verifying it and its share of a draft pass.

    The `num_drafted` sequences fill the step, and the `num_sharing` of them that use this draft share its passes.
    Fewer of the others are left at each depth.
    """
    share_left = 1.0
    their_rows = 0.0
    rows = []
    for depth in range(count):
        their_rows += (num_drafted - 1) * share_left * acceptance
        rows.append((costs.row(depth + int(their_rows)), costs.draft_pass / (1 + (num_sharing - 1) * share_left)))
        share_left *= acceptance
    return tuple(rows)


def step_savings(
    spec: DraftSpec,
    acceptance: float,
    count: int,
    costs: StepCosts,
    num_drafted: int,
    num_sharing: int,
    found: abc.Sequence[ChainToken] = (),
) -> tuple[float, float]:
    """Returns the seconds that guessing up to `count` tokens saves a sequence in a step, and the step's tokens.

    That is beyond what the lookups have `found`, and net of the sequence's share of the call and of its draft's passes.
    """
    saved_s = -costs.drafting(num_calls=1 / num_drafted) - costs.draft_block
    tokens_per_step = 1.0
    # The draft reports its confidence before a row is spent. Half of the time it is above its mean, and half below.
    for first_acceptance in (acceptance * (2 - acceptance), acceptance**2):
        survival = 1.0
        for depth, (row_s, pass_s) in enumerate(_row_costs(costs, count, acceptance, num_drafted, num_sharing)):
            miss_rate = 1 - (acceptance if depth else first_acceptance)
            without_draft_s = row_s
            if depth < len(found):
                miss_rate *= 1 - _INDEPENDENCE * found[depth].scored.probability
                without_draft_s = found[depth].survival * costs.token_value
            survival *= 1 - miss_rate
            draft_s = costs.draft_row + (pass_s if depth % spec.tokens_per_pass == 0 else 0.0)
            gain_s = max(0.0, survival * costs.token_value - without_draft_s) - draft_s
            if gain_s <= 0 and depth:
                break
            saved_s += gain_s / 2
            tokens_per_step += survival / 2
    return saved_s, tokens_per_step


_savings_without_lookups = lru_cache(_NUM_CACHED)(step_savings)


def _saved_s(
    builder: DraftItemBuilder, guesses: Guesses, count: int, costs: StepCosts, num_drafted: int, num_sharing: int
) -> float:
    """Returns a sequence's `step_savings`, less its share of what the draft has yet to read, such as the prompt.

    That must be earned back before the answer ends, or before an own draft that is being loaded takes over.
    """
    sequence = guesses.sequence
    acceptance = guesses.sources.adapter.acceptance.draft_acceptance
    found = guesses.worth_verifying
    case = (builder.spec, acceptance, count, costs, num_drafted, num_sharing)
    saved_s, tokens_per_step = step_savings(*case, found) if found else _savings_without_lookups(*case)
    horizon = _LOADING_HORIZON if sequence.awaits_own_draft and sequence.is_decoding else _HORIZON
    num_steps = max(1, min(sequence.num_tokens_left, horizon) * costs.speedup / tokens_per_step)
    return saved_s - costs.drafting(num_rows=builder.backlog(sequence)) / num_steps


def _paying(builder: DraftItemBuilder, counts: dict[Guesses, int], costs: StepCosts, num_drafted: int) -> list[Guesses]:
    """Returns those of one draft's sequences for which it should guess, or none if they do not pay for its passes."""
    saved_s = {g: _saved_s(builder, g, count, costs, num_drafted, len(counts)) for g, count in counts.items()}
    # Leaving a sequence out spares its rows, but the others then bear its share of the call and the first pass.
    share_s = costs.drafting(1 / num_drafted, 1 / len(counts))
    chosen = [guesses for guesses in counts if saved_s[guesses] > -share_s]
    return chosen if sum(saved_s[guesses] for guesses in chosen) > share_s * (len(counts) - len(chosen)) else []


@lru_cache(_NUM_CACHED)
def _early_exit(acceptance: float, exponent: float, count: int, costs: StepCosts, num_drafted: int) -> EarlyExit:
    rows = _row_costs(costs, count, acceptance, num_drafted, 1)
    thresholds = tuple((row_s + costs.draft_row) / (acceptance * costs.token_value) for row_s, _ in rows)
    return EarlyExit(thresholds[1:], exponent=exponent)


def _is_predicted(builder: DraftItemBuilder, guesses: Guesses) -> bool:
    """True if the request's prediction may cover the answer, so that the draft need never read the prompt."""
    prediction = guesses.sources.prediction
    is_promising = prediction is not None and prediction.is_promising(guesses.sources.text)
    return is_promising and not builder.spec.reads_states and not guesses.sequence.num_draft_computed


def _probe_share(guesses: Guesses) -> float:
    is_hopeless = guesses.sources.adapter.acceptance.draft_acceptance < _HOPELESS_ACCEPTANCE
    return PROBE_SHARE / 2 if is_hopeless else PROBE_SHARE


def _probe_order(guesses: Guesses) -> tuple[int, int]:
    """The adapters take turns, each with the sequence of which the draft has least to read."""
    sequence = guesses.sequence
    return guesses.sources.adapter.last_probe, len(sequence.token_ids) - sequence.num_draft_computed


class AdaptivePolicy(FixedPolicy):
    """It aims at the most tokens a second for the whole batch. `FixedPolicy` describes the methods."""

    def __init__(self, sibling_rows: int) -> None:
        self._sibling_rows = sibling_rows
        self._probe_credit_s = 0.0
        self._num_probes = 0
        self._speedups = Speedups()

    def speedup(self, num_sequences: int) -> float:
        return self._speedups.at(num_sequences)

    def wants_draft_prefill(
        self, builder: DraftItemBuilder, sequence: Sequence, sources: SequenceSources, costs: StepCosts, num_users: int
    ) -> bool:
        guesses = Guesses(sequence, sources, min(builder.spec.max_tokens, sequence.max_proposal))
        if _is_predicted(builder, guesses):
            return False
        if _saved_s(builder, guesses, guesses.limit, costs, costs.num_sequences, num_users) > 0:
            return True
        return not builder.can_join_later and self._pay_for_probe(builder, guesses, costs)

    def wants_lookups(self, costs: StepCosts) -> bool:
        return costs.pays(1.0, 0)

    def is_worth_verifying(self, sequence: Sequence, token: ChainToken, index: int, costs: StepCosts) -> bool:
        # The target's own token comes free, so a token that ends the answer is never worth a row.
        return costs.pays(token.survival, index) and token.scored.token_id not in sequence.request.stopping.ending_ids

    def draft_requests(
        self, builder: DraftItemBuilder, batch: list[Guesses], costs: StepCosts
    ) -> dict[Guesses, DraftRequest]:
        """Drops the sequences that cost more than they save, and asks for the rest of each draft's if they then pay."""
        if not self.wants_lookups(costs):
            return {}
        wanted = super().draft_requests(builder, [g for g in batch if not _is_predicted(builder, g)], costs)
        by_draft: defaultdict[str | None, dict[Guesses, int]] = defaultdict(dict)
        for guesses, request in wanted.items():
            by_draft[guesses.sequence.draft_id][guesses] = request.num_tokens
        chosen: dict[Guesses, int] = {}
        for counts in by_draft.values():
            chosen |= {guesses: counts[guesses] for guesses in _paying(builder, counts, costs, len(wanted))}
        return {g: DraftRequest(count, self.early_exit(g, count, costs, len(chosen))) for g, count in chosen.items()}

    def probe(self, builder: DraftItemBuilder, undrafted: list[Guesses], costs: StepCosts) -> Guesses | None:
        self._probe_credit_s += costs.plain_step * sum(map(_probe_share, undrafted)) / costs.num_sequences
        able = [guesses for guesses in undrafted if builder.max_guesses(guesses.sequence) > 0]
        chosen = min(able, key=_probe_order, default=None)
        return chosen if chosen and self._pay_for_probe(builder, chosen, costs) else None

    def _pay_for_probe(self, builder: DraftItemBuilder, guesses: Guesses, costs: StepCosts) -> bool:
        """Spends the credit on one guess and the reading before it, and returns True, if there is enough."""
        guess_s = costs.draft_call([[1]])
        reading_s = costs.drafting(num_rows=builder.backlog(guesses.sequence))
        spare_s = _PROBES_AFTER_READING * guess_s
        if self._probe_credit_s < reading_s + guess_s + (spare_s if reading_s > guess_s else 0.0):
            return False
        self._probe_credit_s = min(self._probe_credit_s - reading_s - guess_s, spare_s)
        self._num_probes += 1
        guesses.sources.adapter.last_probe = self._num_probes
        return True

    def early_exit(self, guesses: Guesses, count: int, costs: StepCosts, num_drafted: int) -> EarlyExit:
        model = guesses.sources.adapter.acceptance
        return _early_exit(model.draft_acceptance, model.confidence_exponent, count, costs, num_drafted)

    def call_limits(self, items: dict[Guesses, DraftItem], costs: StepCosts, exposure: float) -> tuple[float, int]:
        rates = [guesses.sources.adapter.acceptance.draft_acceptance for guesses in items]
        pairs = zip(items.values(), rates, strict=True)
        min_margin = exposure * costs.draft_pass / (sum(rates) / len(rates) * costs.token_value)
        # A draft that cannot exit early goes as far as it would if each guess were as likely as its average one.
        confidences = [rate ** (1 / item.early_exit.exponent if item.early_exit else 1) for item, rate in pairs]
        count = 1
        while min_margin < sum(
            max(0, item.margin([-1] * count, [confidence] * count))
            for item, confidence in zip(items.values(), confidences, strict=True)
            if count < item.max_tokens
        ):
            count += 1
        return min_margin, count

    def proposal_lengths(self, batch: list[Guesses], costs: StepCosts) -> dict[Guesses, int]:
        lengths: Counter[Guesses] = Counter()
        rows = choose_rows(batch, costs, self._sibling_rows)
        for guesses in batch:
            guesses.siblings = []
        for _, guesses, sibling in rows:
            if sibling is None:
                lengths[guesses] += 1
            else:
                guesses.siblings.append(sibling)
        return lengths

    def record_step(self, lengths: dict[Guesses, int], num_sequences: int, costs: StepCosts, draft_s: float) -> None:
        survivals = [token.survival for guesses, length in lengths.items() for token in guesses.chain[:length]]
        survivals += [sibling.survival for guesses in lengths for sibling in guesses.siblings]
        step_s = costs.verifying(len(survivals)) + draft_s
        self._speedups.add(costs.num_sequences, 1 + sum(survivals) / num_sequences, step_s / costs.plain_step)
