"""For each sequence and step: which sources guess, and how many of their tokens the target checks."""

from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from itertools import islice, takewhile
from math import inf

from ...core.config import SchedulerConfig
from ...core.messages import DraftItem, DraftOutput, StateRows
from ...core.requests import PastAnswer, Request
from ..kv import BlockPool, BlockTable
from ..sequence import Plan, ScheduledSequence, Sequence
from ..workers import Draft
from .calls import DraftCalls, Order
from .chain import Link, as_lookup, weave
from .costs import Costs
from .drafters import drafter_for
from .judge import Mean
from .opinion import Lookup, spell
from .overlap import Overlap
from .prices import Offer, Prices
from .probes import Probes
from .proposer import Proposer
from .sources import Sources

_SURE = 0.9  # a looked-up token this likely is not worth a draft's step; the draft goes on after it


class Policy(Proposer):
    """With `adaptive` off, costs are left out: the draft always runs, and every guess is proposed."""

    def __init__(self, config: SchedulerConfig, costs: Costs, draft: Draft) -> None:
        self._config, self._costs, self._calls = config, costs, DraftCalls(config, draft)
        self._adaptive = config.speculation.adaptive
        self._configured = drafter_for(config.draft_spec) if config.draft_spec else None
        self._drafter = self._configured  # None while the draft is lost
        self._sources = Sources(config.speculation, config.draft_spec.method if config.draft_spec else None)
        self._overlap, self._probes = Overlap(config, costs), Probes()
        self._gained, self._spent = Mean(0.95, 1), Mean(0.95, 1)  # tokens and time, over a plain step's

    def _price(self, num_sequences: int, num_rows: int, context: int, is_half: bool = False) -> Prices:
        speedup = max(1.0, self._gained.given(1) / self._spent.given(1))
        return Prices(self._costs, num_sequences, num_rows, context, speedup, self._overlap.exposure if is_half else 1)

    def wants_halves(self, running: Iterable[Sequence]) -> bool:
        if self._drafter is None or not self._overlap.is_allowed:
            return False
        decoding = [sequence for sequence in running if sequence.is_decoding]
        if 2 * sum(self._drafter.room(sequence) > 0 for sequence in decoding) < len(decoding):
            return False
        contexts = [len(sequence.token_ids) for sequence in decoding]
        return self._overlap.halves(contexts, self._sources.everyone.draft_acceptance)

    def draft_table(self, pool: BlockPool, request: Request, token_ids: list[int]) -> BlockTable | None:
        return self._configured.table(pool, request, token_ids) if self._configured else None

    def open(self, sequence: Sequence, load: int) -> bool:
        drafter = self._drafter
        if drafter is None or not drafter.fits(sequence):
            return super().open(sequence, load)
        prices = self._price(load, load, load * len(sequence.token_ids))
        count = min(drafter.limits.max_tokens, sequence.max_proposal)
        if not self._adaptive or self._surplus(sequence, [], 0, count, prices, load, 0.0) > 0:
            return drafter.open(sequence)
        if not drafter.can_join_later and self._take_probe(sequence, prices):
            return drafter.open(sequence)
        return super().open(sequence, load)

    def prepare(self, plan: Plan) -> None:
        plan.prices = self._price(plan.load, plan.load, sum(entry.end for entry in plan.entries), plan.is_half)

    def reserve(self, plan: Plan, entry: ScheduledSequence, limit: int) -> int:
        """Lookups are so cheap that they run now, and take room in the step only for what they have found."""
        prices, ahead = plan.prices, self._sources.of(entry.sequence).ahead
        assert prices is not None
        entry.may_propose, entry.max_proposal = True, limit
        if not self._adaptive or prices.pays(1.0, 0):
            self._weave(entry, prices, ahead)
        entry.offer = None if ahead else self._offer(entry, prices, plan.load)
        return len(self._worth_checking(entry, prices)) if entry.offer is None else limit

    def _weave(self, entry: ScheduledSequence, prices: Prices, drafted: Lookup | None) -> None:
        """The chain ends with the first token that is not worth proposing, which is still scored for free."""
        guesser, entry.chain = self._sources.of(entry.sequence), []
        lookups = [*guesser.lookups, drafted] if drafted else guesser.lookups
        links = weave(guesser.text, lookups, guesser.judge, entry.sequence.guide)
        for index, link in enumerate(islice(links, entry.max_proposal + 1)):
            entry.chain.append(link)
            if not self._is_worth_checking(entry, prices, index):
                break

    def _is_worth_checking(self, entry: ScheduledSequence, prices: Prices, index: int) -> bool:
        """The target's own token comes free, so one that ends the answer is never worth a row."""
        if index >= entry.max_proposal or not self._adaptive:
            return index < entry.max_proposal
        link = entry.chain[index]
        return prices.pays(link.reach, index) and link.ruling.token_id not in entry.sequence.request.stopping.ending_ids

    def _worth_checking(self, entry: ScheduledSequence, prices: Prices) -> list[Link]:
        chain = entry.chain
        return chain if chain and self._is_worth_checking(entry, prices, len(chain) - 1) else chain[:-1]

    def _room(self, entry: ScheduledSequence) -> int:
        return min(entry.max_proposal, self._drafter.room(entry.sequence)) if self._drafter else 0

    def _offer(self, entry: ScheduledSequence, prices: Prices, sharers: int) -> Offer | None:
        """`sharers` is how many sequences split the cost of the call and of each pass.

        One that cannot pay its share still gets an offer if it adds to a call that the others pay for.
        """
        if self._drafter is None or (room := self._room(entry)) < 1:
            return None
        if not self._adaptive:
            return Offer([], inf)
        links = self._worth_checking(entry, prices) if self._drafter.takes_lead else []
        lead = list(takewhile(lambda link: link.ruling.chance >= _SURE, links))
        share = prices.drafting(1 / sharers, 1 / sharers) if sharers > 1 else 0.0
        surplus = self._surplus(entry.sequence, entry.chain, len(lead), room - len(lead), prices, sharers, -share)
        return Offer(lead, surplus) if surplus > -share else None

    def _surplus(
        self, sequence: Sequence, chain: list[Link], lead: int, count: int, prices: Prices, sharers: int, floor: float
    ) -> float:
        """What the draft gains in a step, if that is above the floor. What it has yet to read, such as the prompt,
        must be earned back before the answer ends.
        """
        assert self._drafter is not None
        guesser = self._sources.of(sequence)
        is_covered = guesser.prediction is not None and guesser.prediction.is_promising(guesser.text)
        if is_covered and self._drafter.takes_lead and not sequence.num_drafted:  # its prompt may never need reading
            return floor
        gain = prices.draft_gain(chain, lead, count, guesser.judge.own.draft_acceptance, sharers)
        if gain.seconds <= floor:
            return floor
        num_steps = max(1, guesser.expected_tokens(sequence) * prices.speedup / gain.tokens)
        return gain.seconds - prices.drafting(num_rows=self._drafter.backlog(sequence)) / num_steps

    def _take_probe(self, sequence: Sequence, prices: Prices) -> bool:
        assert self._drafter is not None
        return self._probes.take(prices, self._drafter.backlog(sequence), self._sources.of(sequence).judge.adapter)

    async def propose(self, plan: Plan) -> None:
        entries = plan.live_entries()
        num_rows, prices = sum(entry.end - entry.start for entry in entries), plan.prices
        assert prices is not None
        if num_rows > plan.load:  # prompts have joined the step since it was priced
            prices = self._price(plan.load, num_rows, sum(entry.end for entry in entries), plan.is_half)
        draft_s = await self._run_draft(plan, entries, prices) if self._drafter else 0.0

        links = [(link, entry) for entry in plan.live_entries() for link in self._worth_checking(entry, prices)]
        if self._adaptive:  # rows get dearer as the step grows, so the likeliest tokens of the whole batch go first
            links.sort(key=lambda pair: -pair[0].reach)
            too_dear = (index for index, (link, _) in enumerate(links) if not prices.pays(link.reach, index))
            links = links[: next(too_dear, None)]
        for entry, count in Counter(entry for _, entry in links).items():
            entry.proposal = tuple(link.ruling.token_id for link in entry.chain[:count])

        if entries and all(entry.sequence.is_decoding for entry in entries):
            self._gained.add(1 + sum(link.reach for link, _ in links) / len(entries))
            self._spent.add((prices.step(len(links)) + draft_s) / prices.plain_step)

    def _accepted(self, plan: Plan, entries: list[ScheduledSequence], prices: Prices) -> dict[ScheduledSequence, Offer]:
        """All the offers, if together they pay for the call; or else those that pay their share, if they then do."""

        def renewed(wanting: list[ScheduledSequence]) -> dict[ScheduledSequence, Offer]:
            return {entry: offer for entry in wanting if (offer := self._offer(entry, prices, len(wanting)))}

        offers = {entry: entry.offer for entry in entries if entry.offer}
        if prices is not plan.prices or len(offers) != plan.load:
            offers = renewed(list(offers))
        if sum(offer.surplus for offer in offers.values()) <= 0:
            offers = renewed([entry for entry, offer in offers.items() if offer.surplus > 0])
        return offers if sum(offer.surplus for offer in offers.values()) > 0 else {}

    def _orders(self, plan: Plan, entries: list[ScheduledSequence], prices: Prices) -> dict[ScheduledSequence, Order]:
        assert self._drafter is not None
        offers, orders = self._accepted(plan, entries, prices), {}
        for entry, (lead, _) in offers.items():
            count, record = self._room(entry) - len(lead), self._sources.of(entry.sequence).judge.own
            early_exit = prices.early_exit(lead, count, record, len(offers)) if self._adaptive else None
            orders[entry] = Order(tuple(link.ruling.token_id for link in lead), count, early_exit)
        idle = [entry for entry in entries if self._adaptive and entry.may_propose and entry not in orders]
        idle = [entry for entry in idle if self._sources.of(entry.sequence).ahead is None]
        self._probes.earn(prices, len(idle))
        if able := [entry for entry in idle if self._drafter.room(entry.sequence) > 0]:
            probed = min(able, key=self._probe_turn)
            if self._take_probe(probed.sequence, prices):
                orders[probed] = Order(count=1)
        return orders

    def _probe_turn(self, entry: ScheduledSequence) -> tuple[int, int]:
        """The adapters take turns, each with the sequence of which the draft has least to read."""
        sequence = entry.sequence
        return self._sources.of(sequence).judge.adapter.probed_at, len(sequence.token_ids) - sequence.num_drafted

    def _as_lookup(self, sequence: Sequence, lead: tuple[int, ...], drafted: DraftOutput) -> Lookup:
        assert self._drafter is not None
        return as_lookup(self._drafter.limits.method, self._sources.of(sequence).text + spell(lead), drafted)

    async def _run_draft(self, plan: Plan, entries: list[ScheduledSequence], prices: Prices) -> float:
        """Weaves the draft's guesses into the chains, and returns what guessing them should have cost."""
        assert self._drafter is not None
        orders = self._orders(plan, entries, prices)
        items = self._calls.items(self._drafter, entries, orders)
        if not plan.is_half and self._overlap.hides_reading:
            plan.readings = {entry: item for entry, item in items.items() if not item.max_tokens}
            items = {entry: item for entry, item in items.items() if item.max_tokens}
        if not items:
            return 0.0
        drafts = await self._send(plan, items, prices, 1.0)
        for entry, drafted in drafts.items():
            self._weave(entry, prices, self._as_lookup(entry.sequence, orders[entry].lead, drafted))
        lengths = [len(drafted.token_ids) for drafted in drafts.values()]
        if plan.load == 1 and lengths:
            self._overlap.passes.add(lengths[0])
        return prices.drafting(1, max(lengths, default=0), sum(lengths))

    async def _send(
        self, plan: Plan, items: dict[ScheduledSequence, DraftItem], prices: Prices, exposure: float
    ) -> dict[ScheduledSequence, DraftOutput]:
        guessing = [(item, self._sources.of(e.sequence).judge.own) for e, item in items.items() if item.max_tokens]
        if not guessing:
            return await self._calls.send(plan, items)
        acceptance = sum(record.draft_acceptance for _, record in guessing) / len(guessing)
        min_margin, count = exposure * prices.drafting(num_passes=1) / (acceptance * prices.token), 1
        while min_margin < sum(
            max(0, item.margin([-1] * count, [record.draft_confidence] * count))
            for item, record in guessing
            if count < item.max_tokens
        ):
            count += 1
        return await self._calls.send(plan, items, min_margin, count)

    def beside(self, plan: Plan) -> Awaitable[object] | None:
        if plan.readings:
            return self._calls.send(plan, plan.readings)
        if not self._overlap.is_allowed or plan.is_half or len(plan.entries) > 1:
            return None
        [entry] = plan.entries
        is_drafted = entry.offer is not None or self._sources.of(entry.sequence).ahead is not None
        return self._draft_ahead(plan, entry) if is_drafted else None

    async def _draft_ahead(self, plan: Plan, entry: ScheduledSequence) -> None:
        """Guesses the bonus token and those after it, as if the whole proposal had been accepted."""
        if self._drafter is None or not entry.is_live:
            return
        sequence, length, prices = entry.sequence, len(entry.proposal), self._price(1, 1, entry.end)
        record, reaches = self._sources.of(sequence).judge.own, [1.0, *(link.reach for link in entry.chain)]
        hit_chance = reaches[length + 1] if len(entry.chain) > length else reaches[length] * record.draft_acceptance
        count = self._overlap.count_ahead(hit_chance, prices.step(length))
        if (item := self._drafter.item_ahead(entry, count, self._config.max_num_batched_tokens)) is None:
            return
        rule = prices.early_exit([], count, record, 1)
        early_exit = replace(rule, num_skipped=1) if self._adaptive else None
        items = {entry: self._calls.with_draw(item, sequence, Order(entry.proposal, count, early_exit))}
        if drafts := await self._send(plan, items, prices, self._costs.target.contention):
            entry.ahead = self._as_lookup(sequence, entry.proposal, drafts[entry])

    def set_drafting(self, has_draft: bool) -> None:
        self._drafter = self._configured if has_draft else None

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        self._sources.reset_memory(answers)

    def observe(self, entry: ScheduledSequence, states: StateRows | None) -> None:
        sequence = entry.sequence
        judge = self._sources.of(sequence).judge
        for link, token_id in zip(entry.chain, sequence.token_ids[entry.end :], strict=False):
            judge.learn(link.ruling, token_id)
        self._sources.follow(sequence, entry.ahead)
        if self._drafter is not None:
            self._drafter.observe(entry, states)
