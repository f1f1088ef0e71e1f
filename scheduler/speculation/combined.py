"""The proposer behind every method but "none". It merges the lookups' guesses with the draft's, under a policy."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from math import inf

from ...core.config import SchedulerConfig
from ...core.messages import SHARED_DRAFT, DraftBatch, DraftItem, DraftOutput
from ...core.requests import PastAnswer
from ..draft_cache import can_draft
from ..plan import NO_PROPOSAL, Plan, Proposal, Proposals, Reservation, ScheduledSequence
from ..sequence import Sequence
from ..workers import Draft
from .acceptance import FIRST_ACCEPTANCE
from .adaptive import AdaptivePolicy, step_savings
from .candidate import Lookup, as_text
from .cost_model import CostModel
from .draft_items import DraftItemBuilder
from .guesses import DraftRequest, Guesses
from .merge import as_lookup, merge
from .overlap import Overlap
from .policy import FixedPolicy
from .proposer import DraftGains
from .siblings import sibling_guesses
from .sources import Sources
from .step_costs import StepCosts

# A probe is a single guess by a draft that does not seem to pay. It keeps the acceptance rate up to date.
_PROBE = DraftRequest(num_tokens=1, is_probe=True)
# While steps run ahead, the lookups run for this many sequences a step, to show what they would save.
_NUM_SURVEYED = 8
_PAYBACK_STEPS = 128  # What the draft has yet to read of a sequence must be earned back within this many steps.


@dataclass(eq=False, slots=True)
class _Step:
    """The proposer's working state for one plan in flight."""

    costs: StepCosts
    guesses: dict[ScheduledSequence, Guesses] = field(default_factory=dict)  # These sequences may have a proposal.
    draft_read: dict[ScheduledSequence, tuple[int, ...]] = field(default_factory=dict)
    prefill_items: dict[ScheduledSequence, DraftItem] = field(default_factory=dict)  # These wait for `overlap`.


class CombinedProposer:
    """It implements the `Proposer` protocol, which describes the methods."""

    def __init__(self, config: SchedulerConfig, cost_model: CostModel, draft: Draft) -> None:
        """The engine passes its `Recovery` as the draft, so that a lost draft costs a step only its guesses."""
        spec = config.draft_spec
        self._max_proposal = config.max_proposal
        self._has_shared_draft = spec is not None
        self._cost_model = cost_model
        self._draft = draft
        self._builder = DraftItemBuilder(spec, config) if spec else None
        self._sources = Sources(config.speculation, spec.method if spec else None)
        self._policy = AdaptivePolicy(config.sibling_rows) if config.speculation.adaptive else FixedPolicy()
        self._overlap = Overlap(config, cost_model)
        self._num_users: Counter[str] = Counter()  # At the last `draft_gains`, each own draft had this many sequences.
        self._steps: dict[Plan, _Step] = {}
        self._is_adaptive = config.speculation.adaptive
        self._surveyed: dict[Sequence, Guesses] = {}  # These are never proposed, but the next commit scores them.
        self._num_surveyed = 0
        self._saved_share = 0.0  # The lookups would lately have saved this share of a plain step.

    def set_draft_pool(self, config: SchedulerConfig) -> None:
        assert config.draft_spec is not None
        self._builder = DraftItemBuilder(config.draft_spec, config)
        self._sources.set_draft_source(config.draft_spec.method)

    def _costs(self, batch_size: int, num_rows: int, context: float, exposure: float = 1.0) -> StepCosts:
        """`exposure` is the share of the draft's time that holds up the target. Overlap brings it below 1."""
        return StepCosts(self._cost_model, batch_size, num_rows, context, self._policy.speedup(batch_size), exposure)

    def _plan_costs(self, plan: Plan, num_rows: int) -> StepCosts:
        context = self._cost_model.target.context(scheduled.end for scheduled in plan.scheduled)
        batch_size = max(plan.batch_size, len(plan.scheduled))  # Requests may have been admitted to the step.
        return self._costs(batch_size, num_rows, context, self._overlap.exposure if plan.is_microbatch else 1.0)

    def wants_draft_prefill(self, sequence: Sequence, batch_size: int) -> bool:
        if self._builder is None or not can_draft(self._builder.spec, sequence):
            return False
        context = batch_size * self._cost_model.target.context([len(sequence.token_ids)])
        costs = self._costs(batch_size, batch_size, context)
        num_users = max(1, self._num_users[sequence.draft_id]) if sequence.draft_id else batch_size
        return self._policy.wants_draft_prefill(self._builder, sequence, self._sources.of(sequence), costs, num_users)

    def draft_gains(self, sequences: list[Sequence], size: int) -> DraftGains:
        """The shared draft is priced as if every sequence used it, since all that are alike then make one choice."""
        context = self._cost_model.target.context(len(sequence.token_ids) for sequence in sequences)
        costs = self._costs(size, size, context * size / max(1, len(sequences)))
        builder = self._builder
        could_pay = self._policy.wants_lookups(costs)

        @cache
        def saved_s(acceptance: float, num_sharing: int) -> float:
            if builder is None or not could_pay:
                return could_pay * acceptance * costs.token_value
            count = min(builder.spec.max_tokens, self._max_proposal)
            return step_savings(builder.spec, acceptance, count, costs, size, num_sharing)[0]

        def savings(sequence: Sequence, digest: str) -> tuple[float, float]:
            own = self._sources.stats(sequence, digest).acceptance
            if not self._has_shared_draft:
                return -inf, saved_s(own.draft_acceptance, self._num_users[digest])
            shared_rate = self._sources.stats(sequence, SHARED_DRAFT).acceptance.draft_acceptance
            # However good the shared draft is, an own one gets its try.
            own_rate = max(own.draft_acceptance, 0.0 if own.is_draft_tried else shared_rate)
            return saved_s(shared_rate, size), saved_s(own_rate, self._num_users[digest])

        digests = {s: s.own_draft.digest for s in sequences if s.own_draft and s.max_proposal > 0}
        self._num_users = Counter(digests.values())
        by_sequence = {sequence: savings(sequence, digest) for sequence, digest in digests.items()}
        prices = (costs.plain_step, costs.draft_pass, costs.drafting(num_rows=1))
        return DraftGains(by_sequence, *prices, costs.speedup, is_measured=builder is not None)

    def wants_microbatches(self, running: Iterable[Sequence]) -> bool:
        if self._builder is None or not self._overlap.is_allowed:
            return False
        running = list(running)
        shared = self._sources.draft_acceptance
        rates = [self._sources.of(s).adapter.acceptance.draft_acceptance if s.draft_id else shared for s in running]
        return bool(rates) and self._overlap.wants_microbatches(self._builder, running, sum(rates) / len(rates))

    def savings(self, running: list[Sequence]) -> float:
        if not self._is_adaptive:  # Every guess is to be proposed.
            return inf
        if not (size := len(running)):
            return inf if self._has_shared_draft else 0.0  # The draft may want to read the first prompts.
        context = self._cost_model.target.context(len(sequence.token_ids) for sequence in running)
        costs = self._costs(size, size, context)
        return max(self._lookup_savings(running, costs), self._draft_savings(running, costs))

    def _draft_savings(self, running: list[Sequence], costs: StepCosts) -> float:
        """A poor draft is priced as a fair one, since it gets no chance to show a change while steps run ahead."""
        if self._builder is None or not self._has_shared_draft:  # No step with an own draft runs ahead.
            return 0.0
        spec = self._builder.spec
        size = costs.num_sequences
        acceptance = max(FIRST_ACCEPTANCE, self._sources.draft_acceptance)
        saved_s, _ = step_savings(spec, acceptance, min(spec.max_tokens, self._max_proposal), costs, size, size)
        unread_token_s = costs.drafting(num_rows=1) / _PAYBACK_STEPS
        return sum(max(0.0, saved_s - unread_token_s * (len(s.token_ids) - s.num_draft_computed)) for s in running)

    def _lookup_savings(self, running: list[Sequence], costs: StepCosts) -> float:
        """The sequences take turns, so in a large batch the estimate is an average over the last few steps."""
        size = len(running)
        count = min(size, _NUM_SURVEYED)
        surveyed = [running[(self._num_surveyed + index) % size] for index in range(count)]
        self._num_surveyed += count
        self._surveyed = {}
        saved_s = 0.0
        for sequence in surveyed if self._policy.wants_lookups(costs) else ():
            if sequence.is_decoding and (limit := min(self._max_proposal, sequence.max_proposal)) > 0:
                guesses = self._surveyed[sequence] = Guesses(sequence, self._sources.of(sequence), limit)
                self._merge(guesses, costs, None)
                for index, token in enumerate(guesses.worth_verifying):  # The others are taken to propose as much.
                    saved_s += max(0.0, token.survival * costs.token_value - costs.row(index * size + size // 2))
        self._saved_share += saved_s / costs.plain_step - self._saved_share * count / size
        return self._saved_share * costs.plain_step

    def reserve(self, plan: Plan) -> dict[ScheduledSequence, Reservation]:
        """Lookups are so cheap that they run now, and so take room in the step only for what they have found."""
        step = self._steps[plan] = _Step(self._plan_costs(plan, plan.batch_size))
        wants_lookups = self._policy.wants_lookups(step.costs)
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            if (limit := min(self._max_proposal, sequence.max_proposal)) > 0:
                guesses = step.guesses[scheduled] = Guesses(sequence, self._sources.of(sequence), limit)
                if wants_lookups:
                    self._merge(guesses, step.costs, guesses.sources.async_draft)
        if self._builder is not None and plan.has_draft:
            batch = [guesses for guesses in step.guesses.values() if guesses.sources.async_draft is None]
            self._request_drafts(self._builder, batch, step.costs)
            undrafted = [guesses for guesses in batch if guesses.request is None]
            if probed := self._policy.probe(self._builder, undrafted, step.costs):
                probed.request = _PROBE
        return {scheduled: self._reservation(plan, guesses) for scheduled, guesses in step.guesses.items()}

    def _merge(self, guesses: Guesses, costs: StepCosts, drafted: Lookup | None) -> None:
        """Builds the sequence's chain anew, from its lookups and any guesses of the draft."""
        sources = guesses.sources
        lookups = [*sources.lookups, drafted] if drafted else sources.lookups
        guesses.chain = []
        guesses.num_worth_verifying = 0
        if not lookups and guesses.sequence.grammar is None:
            return
        tokens = merge(sources.text, lookups, sources.adapter.acceptance, guesses.sequence.grammar)
        for index, token in enumerate(islice(tokens, guesses.limit + 1)):
            guesses.chain.append(token)
            if index == guesses.limit or not self._policy.is_worth_verifying(guesses.sequence, token, index, costs):
                break
            guesses.num_worth_verifying += 1

    def _request_drafts(self, builder: DraftItemBuilder, batch: list[Guesses], costs: StepCosts) -> None:
        requests = self._policy.draft_requests(builder, batch, costs)
        for guesses in batch:
            guesses.request = requests.get(guesses)

    def _reservation(self, plan: Plan, guesses: Guesses) -> Reservation:
        num_tokens = guesses.limit if guesses.is_drafted else guesses.num_worth_verifying
        if self._builder is not None and self._may_draft_async(plan, guesses):
            return Reservation(num_tokens, self._builder.max_async_tokens(guesses.sequence, num_tokens))
        return Reservation(num_tokens, guesses.request.num_tokens if guesses.request else 0)

    async def propose(self, plan: Plan) -> Proposals:
        live = plan.live()
        step = self._reprice(plan, live)
        draft_s = await self._run_draft(self._builder, plan, step) if self._builder and plan.has_draft else 0.0
        batch = {scheduled: guesses for scheduled, guesses in step.guesses.items() if scheduled.is_live}
        if self._builder is not None:
            for guesses in batch.values():
                if self._builder.takes_siblings(guesses.sequence, step.costs.num_rows):
                    guesses.siblings = list(sibling_guesses(guesses, self._builder.spec.method))
        lengths = self._policy.proposal_lengths(list(batch.values()), step.costs)
        if live and all(scheduled.sequence.is_decoding for scheduled in live):
            self._policy.record_step(lengths, len(live), step.costs, draft_s)
        proposals = {}
        for scheduled, guesses in batch.items():
            if tokens := [token.scored for token in guesses.chain[: lengths.get(guesses, 0)]]:
                sources = (*(token.source for token in tokens), *(guess.source for guess in guesses.siblings))
                siblings = tuple(guess.sibling for guess in guesses.siblings)
                proposals[scheduled] = Proposal(tuple(t.token_id for t in tokens), sources, siblings=siblings)
        return _with_draft_read(proposals, step)

    def _reprice(self, plan: Plan, live: list[ScheduledSequence]) -> _Step:
        """Revises the choices of `reserve`, if prompts have joined the step or the scheduler has granted less."""
        num_rows = sum(scheduled.end - scheduled.start for scheduled in live)
        has_changed = num_rows > plan.batch_size
        if (step := self._steps.get(plan)) is None:  # The scheduler allows no proposal in this step.
            step = self._steps[plan] = _Step(self._plan_costs(plan, max(num_rows, plan.batch_size)))
        elif has_changed:
            step.costs = self._plan_costs(plan, num_rows)
        drafted = []
        for scheduled, guesses in step.guesses.items():
            if scheduled.is_live and guesses.is_drafted:
                drafted.append(guesses)
                has_changed = has_changed or scheduled.max_proposal < guesses.limit
            guesses.limit = scheduled.max_proposal
        if has_changed and drafted and self._builder:
            self._request_drafts(self._builder, drafted, step.costs)
        return step

    async def _run_draft(self, builder: DraftItemBuilder, plan: Plan, step: _Step) -> float:
        """Merges the draft's guesses into the chains, and returns what guessing them should have cost."""
        requests = {scheduled: guesses.request for scheduled, guesses in step.guesses.items() if guesses.request}
        items = builder.items(plan.live(), requests)
        if not plan.is_microbatch and self._overlap.hides_prefill:
            step.prefill_items = {scheduled: item for scheduled, item in items.items() if not item.max_tokens}
            items = {scheduled: item for scheduled, item in items.items() if item.max_tokens}
        if not items:
            return 0.0
        outputs = await self._call_draft(plan, step, items, step.costs, 1.0)
        lengths: defaultdict[str, list[int]] = defaultdict(list)  # The key is the draft's id.
        for scheduled, output in outputs.items():
            lengths[items[scheduled].draft_id].append(len(output.token_ids))
            guesses = step.guesses[scheduled]
            guesses.drafted = output
            self._merge(guesses, step.costs, as_lookup(builder.spec.method, guesses.sources.text, output))
        if plan.batch_size == 1 and outputs:
            self._overlap.draft_length.add(len(next(iter(outputs.values())).token_ids))
        return step.costs.draft_call(lengths.values())

    async def _call_draft(
        self, plan: Plan, step: _Step, items: dict[ScheduledSequence, DraftItem], costs: StepCosts, exposure: float
    ) -> dict[ScheduledSequence, DraftOutput]:
        """Notes what the draft has read, and returns its guesses for the sequences that are still live."""
        guessing: defaultdict[str, dict[Guesses, DraftItem]] = defaultdict(dict)  # The key is the draft's id.
        for scheduled, item in items.items():
            if item.max_tokens:
                guessing[item.draft_id][step.guesses[scheduled]] = item
        limits = {draft_id: self._policy.call_limits(own, costs, exposure) for draft_id, own in guessing.items()}
        shared_limits = limits.pop(SHARED_DRAFT, (0.0, 0))
        own_limits = tuple((draft_id, *pair) for draft_id, pair in limits.items())
        reply = await self._draft.propose(DraftBatch(plan.tag, tuple(items.values()), *shared_limits, own_limits))
        if reply.tag != plan.tag:
            return {}
        outputs = dict(zip(items, reply.drafts, strict=True))
        for scheduled, output in outputs.items():
            chunk = items[scheduled].chunk
            kept = step.draft_read.get(scheduled, ())[: chunk.start - scheduled.sequence.num_draft_computed]
            step.draft_read[scheduled] = (*kept, *chunk.token_ids, *output.token_ids[:-1])
        return {scheduled: output for scheduled, output in outputs.items() if output.token_ids and scheduled.is_live}

    def _may_draft_async(self, plan: Plan, guesses: Guesses) -> bool:
        if not (self._overlap.is_allowed and plan.has_draft) or plan.is_microbatch or len(plan.scheduled) > 1:
            return False
        uses_draft = guesses.is_drafted or guesses.sources.async_draft is not None
        # A drafter that reads the target's states has none for the proposal until it is verified.
        return uses_draft and self._builder is not None and not self._builder.spec.reads_states

    def overlap(self, plan: Plan, proposals: Proposals) -> Awaitable[Proposals] | None:
        step = self._steps[plan]
        if step.prefill_items:
            return self._prefill_draft(plan, step, proposals)
        guesses = step.guesses.get(plan.scheduled[0])
        if self._builder is not None and guesses and self._may_draft_async(plan, guesses):
            return self._draft_async(self._builder, plan, step, proposals)
        return None

    async def _prefill_draft(self, plan: Plan, step: _Step, proposals: Proposals) -> Proposals:
        await self._call_draft(plan, step, step.prefill_items, step.costs, 1.0)
        return _with_draft_read(proposals, step)

    async def _draft_async(self, builder: DraftItemBuilder, plan: Plan, step: _Step, proposals: Proposals) -> Proposals:
        """Guesses the bonus token and those after it, as if the whole proposal had been accepted."""
        [(scheduled, guesses)] = step.guesses.items()
        if not scheduled.is_live:
            return proposals
        proposed = proposals.get(scheduled, NO_PROPOSAL).token_ids
        costs = self._costs(1, 1, self._cost_model.target.context([scheduled.end]))
        count = self._overlap.async_draft_length(builder, guesses, len(proposed), costs.verifying(len(proposed)))
        early_exit = self._policy.early_exit(guesses, count, costs, 1)
        request = DraftRequest(count, early_exit and early_exit.replace(num_skipped=1))
        if item := builder.async_item(scheduled, request, proposed, step.draft_read.get(scheduled, ())):
            outputs = await self._call_draft(plan, step, {scheduled: item}, costs, self._cost_model.target.contention)
            if outputs:
                read = guesses.sources.text + as_text(proposed)
                guesses.async_draft = as_lookup(builder.spec.method, read, outputs[scheduled])
        return _with_draft_read(proposals, step)

    def observe(self, plan: Plan, committed: Iterable[ScheduledSequence]) -> None:
        step = self._steps.pop(plan)
        for scheduled in committed:
            sequence = scheduled.sequence
            if guesses := step.guesses.get(scheduled) or self._surveyed.get(sequence):
                for token, token_id in zip(guesses.chain, sequence.token_ids[scheduled.end :], strict=False):
                    guesses.sources.adapter.acceptance.update(token.scored, token_id)
                    if token_id != token.scored.token_id:  # Any later token follows a sibling, and not this chain.
                        break
            self._sources.advance(sequence, guesses.async_draft if guesses else None)
        self._surveyed = {}

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        self._sources.reset_memory(answers)


def _with_draft_read(proposals: Proposals, step: _Step) -> Proposals:
    read = step.draft_read
    return proposals | {s: proposals.get(s, NO_PROPOSAL)._replace(draft_read=tokens) for s, tokens in read.items()}
