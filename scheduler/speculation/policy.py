"""For each sequence and step: which sources guess, and how many of their tokens the target checks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from ...core.config import SchedulerConfig
from ...core.messages import DraftBatch, Drafted, DraftItem, Stakes, StateRows
from ...core.requests import Answered
from ..proposer import Proposer
from ..sequence import Entry, Plan, Sequence
from ..workers import Draft
from .chain import Link, as_lookup, weave
from .costs import Costs
from .drafters import DRAFTERS
from .judge import Mean
from .opinion import Lookup, spell
from .prices import Prices
from .sources import Sources

PROBE_SHARE = 0.01  # of the decoding time, for trying a draft that does not seem to pay
# Under a load at which even this acceptance would not pay, probes are that much rarer, and only check the costs.
_HOPED_ACCEPTANCE, _HOPELESS_WAIT = 0.9, 20
_GUESSES_AFTER_READING = 3
_SURE = 0.9  # a looked-up token this likely is not worth a draft's step; the draft goes on after it


@dataclass(frozen=True, slots=True)
class _Order:
    """What the draft is asked to guess for one sequence."""

    lead: tuple[int, ...] = ()
    count: int = 0
    stakes: Stakes | None = None


class Policy(Proposer):
    """With `adaptive` off, costs are left out: the draft always runs, and every guess is proposed."""

    def __init__(self, config: SchedulerConfig, costs: Costs, draft: Draft) -> None:
        self._config, self._costs, self._draft = config, costs, draft
        self._adaptive = config.speculation.adaptive
        self._drafter = DRAFTERS[config.drafter.method](config.drafter) if config.drafter else None
        self._sources = Sources(config.speculation, config.drafter.method if config.drafter else None)
        self._prices = Prices(costs, 1, 1, 0, 1)
        self._gained, self._spent = Mean(0.95, 1), Mean(0.95, 1)  # tokens and time, over a plain step's
        self._probe_credit, self._num_probes = 0.0, 0

    def _price(self, num_sequences: int, num_rows: int, context: int) -> Prices:
        speedup = max(1.0, self._gained.given(1) / self._spent.given(1))
        return Prices(self._costs, num_sequences, num_rows, context, speedup)

    def open(self, sequence: Sequence, load: int) -> bool:
        drafter = self._drafter
        if drafter is None or not drafter.fits(sequence):
            return super().open(sequence, load)
        prices = self._price(load, load, load * len(sequence.token_ids))
        count = min(drafter.limits.max_tokens, sequence.max_proposal)
        if not self._adaptive or self._draft_pays(sequence, [], 0, count, prices, load):
            return drafter.open(sequence)
        if not drafter.can_join_later and self._take_probe(sequence, prices):
            return drafter.open(sequence)
        return super().open(sequence, load)

    def prepare(self, plan: Plan, load: int) -> None:
        self._prices = self._price(load, load, sum(entry.end for entry in plan.entries))

    def reserve(self, entry: Entry, limit: int) -> int:
        """Lookups are so cheap that they run now, and take room in the step only for what they have found."""
        entry.may_propose, entry.max_proposal = True, limit
        if not self._adaptive or self._prices.pays(1.0, 0):
            self._weave(entry)
        if self._order(entry, self._prices.num_sequences).count:
            return limit
        return len(self._worth_checking(entry))

    def _weave(self, entry: Entry, *drafts: Lookup) -> None:
        """The chain ends with the first token that is not worth proposing, which is still scored for free."""
        guesser, entry.chain = self._sources.of(entry.sequence), []
        links = weave(guesser.text, [*guesser.lookups, *drafts], guesser.judge)
        for index, link in enumerate(islice(links, entry.max_proposal + 1)):
            entry.chain.append(link)
            if not self._is_worth_checking(entry, index, link):
                break

    def _is_worth_checking(self, entry: Entry, index: int, link: Link) -> bool:
        """The target's own token comes free, so one that ends the answer is never worth a row."""
        if index >= entry.max_proposal or not self._adaptive:
            return index < entry.max_proposal
        is_ending = link.ruling.token_id in entry.sequence.request.stopping.ending_ids
        return not is_ending and self._prices.pays(link.reach, index)

    def _worth_checking(self, entry: Entry) -> list[Link]:
        chain = entry.chain
        return chain if chain and self._is_worth_checking(entry, len(chain) - 1, chain[-1]) else chain[:-1]

    def _order(self, entry: Entry, sharers: int) -> _Order:
        """`sharers` is how many sequences split the cost of the call and of each pass."""
        drafter, sequence = self._drafter, entry.sequence
        if drafter is None or (room := min(entry.max_proposal, drafter.room(sequence))) < 1:
            return _Order()
        if not self._adaptive:
            return _Order(count=room)
        links = self._worth_checking(entry) if drafter.takes_lead else []
        lead = list(takewhile(lambda link: link.ruling.chance >= _SURE, links))
        count = room - len(lead)
        if not self._draft_pays(sequence, entry.chain, len(lead), count, self._prices, sharers):
            return _Order()
        record = self._sources.of(sequence).judge.own
        stakes = self._prices.stakes(lead[-1].reach if lead else 1.0, len(lead), count, record, sharers)
        return _Order(tuple(link.ruling.token_id for link in lead), count, stakes)

    def _draft_pays(
        self, sequence: Sequence, chain: list[Link], lead: int, count: int, prices: Prices, sharers: int
    ) -> bool:
        """What the draft has yet to read, such as the prompt, must be earned back before the answer ends."""
        assert self._drafter is not None
        guesser = self._sources.of(sequence)
        is_covered = guesser.prediction is not None and guesser.prediction.is_promising(guesser.text)
        if is_covered and self._drafter.takes_lead and not sequence.num_drafted:  # its prompt may never need reading
            return False
        gain = prices.draft_gain(chain, lead, count, guesser.judge.own.draft_acceptance, sharers)
        if gain.seconds <= 0:
            return False
        num_steps = max(1, guesser.expected_tokens(sequence) * prices.speedup / gain.tokens)
        return gain.seconds * num_steps > prices.draft.seconds(num_rows=self._drafter.backlog(sequence))

    def _take_probe(self, sequence: Sequence, prices: Prices) -> bool:
        assert self._drafter is not None
        one_guess, reading = (
            prices.draft.seconds(1, 1, 1),
            prices.draft.seconds(num_rows=self._drafter.backlog(sequence)),
        )
        # Once the draft has caught up, a few more guesses cost little and tell much more than one.
        spare = _GUESSES_AFTER_READING * one_guess if reading > one_guess else 0.0
        if self._probe_credit < (cost := reading + one_guess + spare):
            return False
        is_hopeless = prices.draft_gain([], 0, 1, _HOPED_ACCEPTANCE, prices.num_sequences).seconds <= 0
        if is_hopeless and self._probe_credit < _HOPELESS_WAIT * cost:
            return False
        self._probe_credit = min(self._probe_credit - reading - one_guess, _GUESSES_AFTER_READING * one_guess)
        self._num_probes += 1
        self._sources.of(sequence).judge.adapter.probed_at = self._num_probes
        return True

    async def propose(self, plan: Plan) -> None:
        entries = plan.live_entries()
        num_rows = sum(entry.end - entry.start for entry in entries)
        load, context = self._prices.num_sequences, sum(entry.end for entry in entries)
        self._prices = self._price(load, max(load, num_rows), context)
        draft_s = await self._run_draft(plan, entries) if self._drafter else 0.0

        links = [(link, entry) for entry in plan.live_entries() for link in self._worth_checking(entry)]
        if self._adaptive:  # rows get dearer as the step grows, so the likeliest tokens of the whole batch go first
            links.sort(key=lambda pair: -pair[0].reach)
            del links[
                next((i for i, (link, _) in enumerate(links) if not self._prices.pays(link.reach, i)), len(links)) :
            ]
        for entry, count in Counter(entry for _, entry in links).items():
            entry.proposal = tuple(link.ruling.token_id for link in entry.chain[:count])

        if entries and all(entry.sequence.is_decoding for entry in entries):
            self._gained.add(1 + sum(link.reach for link, _ in links) / len(entries))
            self._spent.add((self._prices.step(len(links)) + draft_s) / self._prices.plain_step)

    def _orders(self, entries: list[Entry]) -> dict[Entry, _Order]:
        assert self._drafter is not None
        wanting = [entry for entry in entries if self._order(entry, self._prices.num_sequences).count]
        orders = {entry: order for entry in wanting if (order := self._order(entry, len(wanting))).count}
        idle = [entry for entry in entries if self._adaptive and entry.may_propose and entry not in orders]
        self._probe_credit += PROBE_SHARE * self._prices.plain_step * len(idle) / self._prices.num_sequences
        if able := [entry for entry in idle if self._drafter.room(entry.sequence) > 0]:
            probed = min(able, key=self._probe_turn)
            if self._take_probe(probed.sequence, self._prices):
                orders[probed] = _Order(count=1)
        return orders

    def _probe_turn(self, entry: Entry) -> tuple[int, int]:
        """The adapters take turns, each with the sequence of which the draft has least to read."""
        sequence = entry.sequence
        return self._sources.of(sequence).judge.adapter.probed_at, len(sequence.token_ids) - sequence.num_drafted

    def _items(self, entries: list[Entry], orders: dict[Entry, _Order]) -> dict[Entry, DraftItem]:
        assert self._drafter is not None
        budget, items = self._config.max_num_batched_tokens, {}
        for entry in entries:
            sequence, order = entry.sequence, orders.get(entry, _Order())
            item = self._drafter.item(entry, order.lead, order.count, budget)
            entry.shares_states = self._drafter.wants_states(sequence)
            if item is None:
                continue
            budget -= len(item.chunk.token_ids)
            if item.max_tokens:
                draw = sequence.next_draw()
                for token_id in order.lead:
                    draw = draw.after(token_id)
                if self._config.speculation.draft_sample_method == "greedy":
                    draw = replace(draw, sampling=replace(draw.sampling, temperature=0.0))
                endings = sequence.request.stopping.ending_ids if self._adaptive else frozenset()
                item = replace(item, draw=draw, stakes=order.stakes, stop_at=endings)
            items[entry] = item
        return items

    async def _run_draft(self, plan: Plan, entries: list[Entry]) -> float:
        """Weaves the draft's guesses into the chains, and returns what guessing them should have cost."""
        assert self._drafter is not None
        orders = self._orders(entries)
        if not (items := self._items(entries, orders)):
            return 0.0
        pass_price = self._costs.draft.seconds(num_passes=1)
        reply = await self._draft.propose(DraftBatch(plan.tag, tuple(items.values()), pass_price))
        if reply.tag != plan.tag:
            return 0.0
        drafts: dict[Entry, Drafted] = dict(zip(items, reply.drafts, strict=True))
        for entry, drafted in drafts.items():
            entry.draft_read = items[entry].chunk.token_ids + drafted.token_ids[:-1]
            if drafted.token_ids and entry.is_live:
                read = self._sources.of(entry.sequence).text + spell(orders[entry].lead)
                self._weave(entry, as_lookup(self._drafter.limits.method, read, drafted))
        lengths = [len(drafted.token_ids) for drafted in reply.drafts]
        return self._costs.draft.seconds(1, max(lengths), sum(lengths))

    def reset_memory(self, answers: Iterable[Answered]) -> None:
        self._sources.reset_memory(answers)

    def observe(self, entry: Entry, states: StateRows | None) -> None:
        sequence = entry.sequence
        judge = self._sources.of(sequence).judge
        for link, token_id in zip(entry.chain, sequence.token_ids[entry.end :], strict=False):
            judge.learn(link.ruling, token_id)
        self._sources.follow(sequence)
        if self._drafter is not None:
            self._drafter.observe(entry, states)
