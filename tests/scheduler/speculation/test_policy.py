"""The real step loop and policy, over scripted workers on a made-up clock."""

import asyncio
import random
from unittest import mock

import pytest

from outrider.core.config import DrafterLimits, SchedulerConfig
from outrider.core.messages import Drafted, DraftReply, Sampling, Verdict, VerifyReply
from outrider.core.options import SpeculativeConfig
from outrider.core.requests import AdapterRef, Request, Stopping
from outrider.scheduler.engine import Engine
from outrider.scheduler.meter import Meter
from outrider.scheduler.speculation.costs import TargetCost
from support.clock import Clock

VOCAB, END, PROMPT, LENGTH = 5000, 0, 60, 80
GPU = {"weights_s": 0.006, "row_s": 0.00003, "call_s": 0.0005, "draft_pass_s": 0.0004, "draft_row_s": 0.000003}


class Script:
    """A request's answer, and at each position a guess with the draft's own belief in it. The seed names the script."""

    def __init__(self, seed, honesty, modesty=1.0):
        rng = random.Random(seed)
        self.prompt = tuple(rng.randrange(1, VOCAB) for _ in range(PROMPT))
        self.answer = (*(rng.randrange(1, VOCAB) for _ in range(LENGTH - 1)), END)
        self.beliefs = [rng.choice([0.25, 0.5, 0.9, 0.98]) for _ in self.answer]
        self.guesses = [
            t if rng.random() < p * honesty else VOCAB for t, p in zip(self.answer, self.beliefs, strict=True)
        ]
        self.beliefs = [belief * modesty for belief in self.beliefs]


class Machine:
    def __init__(self, clock=None, drafter="draft_model", **speculation):
        self.clock, self.scripts, self.draft_calls = Clock(**clock or {}), [Script(-1, 1)], []
        config = SpeculativeConfig(**speculation)
        limits = DrafterLimits(drafter, 512, config.num_speculative_tokens or 8) if config.runs_draft else None
        with mock.patch("outrider.scheduler.engine.Vocabulary"):
            planned = SchedulerConfig(2048, 16, 512, 64, 512, True, 2, config, limits)
            self.engine = Engine(planned, workers := Meter(self, self, self.clock), "")
        asyncio.run(workers.calibrate(planned))

    async def load_adapter(self, slot, adapter):
        pass

    async def verify(self, batch):
        verdicts = []
        for item in batch.items:
            proposal, emitted = item.chunk.token_ids[len(item.chunk.token_ids) - item.num_proposed :], []
            for token_id in (
                self.scripts[item.draw.sampling.seed].answer[item.draw.output_position :] if item.draw else ()
            ):
                emitted.append(token_id)
                if (token_id,) != proposal[len(emitted) - 1 : len(emitted)]:
                    break
            verdicts.append(Verdict(tuple(emitted), shared_rows=range(1) if item.shares_states else None))
        return VerifyReply(batch.tag, tuple(verdicts), self.clock.verify(batch))

    def _draft(self, item, count):
        script, start = self.scripts[item.draw.sampling.seed], item.draw.output_position
        return Drafted(tuple(script.guesses[start : start + count]), tuple(script.beliefs[start : start + count]))

    async def propose(self, batch):
        self.draft_calls.append(batch.items)
        drafts, growing = [Drafted()] * len(batch.items), {i: item for i, item in enumerate(batch.items) if item.draw}
        for count in range(1, 9):
            gains = {}
            for index, item in growing.items():
                drafts[index] = drafted = self._draft(item, count)
                gains[index] = item.gain(drafted.token_ids, drafted.chances) if drafted.token_ids else 0
            growing = {index: item for index, item in growing.items() if gains[index] > 0}
            if sum(gains[index] for index in growing) <= batch.pass_price:
                break
        reply = DraftReply(batch.tag, tuple(drafts))
        self.clock.propose(batch, reply)
        return reply

    def serve(self, count, at_once=1, honesty=1.0, modesty=1.0, adapter=None, predict=None, **settings):
        """Returns the made-up seconds that it took."""

        def arrive():
            number = len(self.scripts)
            self.scripts.append(script := Script(number, honesty, modesty))
            request = Request(
                *(number, script.prompt, Sampling(seed=number), Stopping(200, end_token_ids=frozenset([END]))),
                adapter=adapter and AdapterRef(adapter, None),
                adapter_name=adapter or "",
                prediction_ids=predict(script.answer) if predict else (),
                **settings,
            )
            scheduler.add(request)

        async def run():
            for _ in range(count):
                while len(scheduler._samples) == at_once:
                    await self.engine.step(scheduler.plan())
                arrive()
            while plan := scheduler.plan():
                await self.engine.step(plan)
            scheduler.check_idle()

        scheduler = self.engine.scheduler
        started = self.clock.now
        self.draft_calls.clear()
        asyncio.run(run())
        return self.clock.now - started

    @property
    def num_drafted_rows(self):
        return sum(len(item.chunk.token_ids) for items in self.draft_calls for item in items)


def fixed(k):
    return {"method": "draft_model", "model": "d", "adaptive": False, "num_speculative_tokens": k} if k else NONE


NONE = {"method": "none"}


@pytest.mark.parametrize(("clock", "at_once"), [(None, 1), (None, 4), (None, 8), (GPU, 1), (GPU, 32)])
@pytest.mark.parametrize("honesty", [1.0, 0.6, 0.0])
def test_it_keeps_up_with_the_best_fixed_length(clock, at_once, honesty):
    count = max(8, 2 * at_once)
    best = min(Machine(clock, **fixed(k)).serve(count, at_once, honesty) for k in (0, 1, 3, 6))
    assert Machine(clock, model="d").serve(count, at_once, honesty) < 1.03 * best


@pytest.mark.parametrize("drafter", ["draft_model", "eagle3"])
def test_under_load_the_draft_reads_no_prompt_and_it_returns_when_the_load_has_gone(drafter):
    machine = Machine(drafter=drafter, model="d")
    machine.serve(2)
    machine.serve(32, at_once=32)
    assert machine.num_drafted_rows < 4 * PROMPT
    before = machine.engine.stats().speculation.num_accepted_tokens
    machine.serve(1)
    assert machine.engine.stats().speculation.num_accepted_tokens - before > LENGTH / 3


@pytest.mark.parametrize("drafter", ["draft_model", "mlp_speculator", "eagle3"])
def test_a_useless_draft_is_only_probed_and_comes_back_when_it_is_right_again(drafter):
    machine = Machine(drafter=drafter, model="d")
    machine.serve(3, honesty=0)
    assert machine.serve(20, honesty=0) < 1.015 * Machine(**NONE).serve(20)
    assert 0 < len(machine.draft_calls) < 20 * LENGTH / 5
    machine.serve(10)
    assert machine.serve(4) < 0.65 * Machine(**NONE).serve(4)


def test_a_draft_that_underrates_itself_still_drafts_far():
    modest, honest = (Machine(GPU, model="d").serve(8, modesty=modesty) for modesty in (0.2, 1.0))
    assert modest < 1.1 * honest


def test_each_adapter_has_its_own_record():
    machine = Machine(model="d")
    for _ in range(4):
        machine.serve(1, adapter="near")
        machine.serve(1, adapter="far", honesty=0)
    machine.serve(1, adapter="far", honesty=0)
    assert len(machine.draft_calls) < LENGTH / 4
    machine.serve(1, adapter="near")
    assert len(machine.draft_calls) > LENGTH / 4
    by_adapter = machine.engine.stats().speculation_by_adapter
    assert by_adapter["far"].acceptance_rate == 0 and by_adapter["near"].acceptance_rate > 0.5


def test_a_good_prediction_spares_the_draft_and_a_wrong_one_is_left_alone():
    machine = Machine(model="d")
    machine.serve(2, predict=lambda answer: (*answer[2:40], 1, *answer[41:]))
    assert not machine.draft_calls
    assert machine.engine.stats().speculation.of_source("prediction").num_accepted_tokens > 1.5 * LENGTH

    wrong = Machine(model="d")
    assert wrong.serve(4, predict=lambda answer: answer[::-1]) < 1.12 * Machine(model="d").serve(4)
    assert wrong.engine.stats().speculation.of_source("draft_model").num_accepted_tokens > LENGTH


def test_the_draft_goes_on_from_the_tokens_that_a_lookup_is_sure_of():
    machine = Machine(model="d")
    machine.serve(6, predict=lambda answer: answer[:3])
    led = [item for [item] in machine.draft_calls if item.draw and item.chunk.start < PROMPT + 1]
    assert (led[-1].draw.output_position, led[-1].chunk.token_ids[-3:]) == (3, machine.scripts[-1].answer[:3])


@pytest.mark.parametrize("limit", [0, 2])
def test_a_request_can_lower_its_limit(limit):
    machine = Machine(model="d")
    machine.serve(2, predict=lambda answer: answer[:40], max_proposal=limit)
    assert len(machine.engine.stats().speculation.num_accepted_tokens_per_pos) == limit
    assert bool(machine.draft_calls) == bool(limit)


@pytest.mark.parametrize(("weights", "row"), [(0.14, 0.024), (0.006, 0.00003)])
def test_costs_are_learnt_through_noise_and_stalls(weights, row):
    rng, cost = random.Random(0), TargetCost()
    cost.start_from([((1, 1), weights)])
    for step in range(300):
        rows = rng.choice([80, 300, 512]) if step % 30 == 0 else rng.randint(1, 5)
        seconds = (weights**3 + (row * rows) ** 3) ** (1 / 3) * rng.lognormvariate(0, 0.1)
        cost.add((rows, 200 + rows), seconds * (20 if step % 70 == 69 else 1))
    assert cost.seconds(1, 200) == pytest.approx(weights, rel=0.15)
    assert cost.seconds(1000, 1000) == pytest.approx(row * 1000, rel=0.3)
