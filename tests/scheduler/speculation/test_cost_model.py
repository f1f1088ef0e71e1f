"""The cost model, fitted to times that do not follow its own formula."""

import random

import pytest

from outrider.core.messages import (
    Chunk,
    DraftBatch,
    DraftItem,
    DraftOutput,
    DraftReply,
    StepTag,
    VerifyBatch,
    VerifyItem,
)
from outrider.scheduler.speculation.cost_model import BlockDraftCost, CostModel, TargetCost
from outrider.scheduler.speculation.step_costs import StepCosts
from support.clock import Clock
from support.machine import GPU

# These are the seconds of a step of SmolLM2-1.7B on two AVX2 cores, by its number of sequences of 256 tokens.
MEASURED = {1: 0.144, 2: 0.177, 4: 0.190, 8: 0.321, 16: 0.447, 32: 1.105, 64: 1.616}


def test_it_follows_the_measured_steps_of_a_real_model():
    cost = TargetCost()
    cost.start_from([((rows, 256 * rows, 0), MEASURED[rows]) for rows in (1, 8, 64)])
    for rows, seconds in MEASURED.items():
        assert cost.seconds(rows, 256 * rows) == pytest.approx(seconds, rel=0.3)


@pytest.mark.parametrize("machine", [{}, GPU], ids=["cpu", "gpu"])
def test_it_learns_through_noise_and_stalls(machine):
    clock = Clock(**machine)
    rng = random.Random(0)

    def step(num_rows):
        batch = VerifyBatch(StepTag(0, 0), (VerifyItem(Chunk((0,) * num_rows, 200, ())),))
        return TargetCost().size(batch), clock.verify(batch)

    cost = TargetCost()
    cost.start_from([step(1)])
    for number in range(300):
        size, seconds = step(rng.choice([80, 300, 512]) if number % 30 == 0 else rng.randint(1, 5))
        cost.add(size, seconds * rng.lognormvariate(0, 0.1) * (20 if number % 70 == 69 else 1))
    for num_rows, tolerance in ((1, 0.15), (4, 0.15), (512, 0.3)):
        (_, context, _), seconds = step(num_rows)
        assert cost.seconds(num_rows, context) == pytest.approx(seconds, rel=tolerance)


def test_a_block_drafter_is_priced_by_its_blocks_and_not_by_its_guesses():
    def sample(num_blocks, num_rows, num_guesses):
        item = DraftItem(Chunk((0,) * num_rows, 0, ()), num_guesses)
        batch = DraftBatch(StepTag(0, 0), (item,) * num_blocks)
        reply = DraftReply(batch.tag, (DraftOutput((0,) * num_guesses),) * num_blocks)
        guessing_s = 0.02 + 0.01 * num_blocks if num_guesses else 0
        return BlockDraftCost().size(batch, reply), 0.001 + 0.0001 * num_rows * num_blocks + guessing_s

    model = CostModel()
    model.draft = BlockDraftCost()
    model.draft.tokens_per_pass = 15
    model.draft.start_from([sample(1, 1, 15), sample(16, 1, 15), sample(1, 32, 0), sample(1, 500, 0), sample(2, 4, 1)])
    costs = StepCosts(model, 4, 4, 1000, speedup=1.0, exposure=1.0)
    assert costs.draft_call([[15] * 4]) == costs.draft_call([[1] * 4]) == pytest.approx(sample(4, 1, 15)[1], rel=0.15)
    assert costs.drafting(num_rows=1000) == pytest.approx(0.1, rel=0.15)
