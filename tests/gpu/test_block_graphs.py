"""Block drafters in CUDA graphs, on Triton's kernels or their stand-in."""

import random
from dataclasses import replace

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Sampling
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_triton
from support.block_drafters import ADAPTER, FOLDER, METHODS, NUM_GUESSES, PROMPTS, TARGET, recorded, sentence
from support.capturable_kernels import CapturableKernels
from support.environment import DEVICE
from support.triton_engine import Setup

slow = pytest.mark.slow


@pytest.fixture
def capturable(kernels):
    return kernels if DEVICE == "cuda" else CapturableKernels(torch.device("cpu"), 1)


def start(kernels, name):
    """Returns a setup, and the list to which it adds each call's items with their guesses."""
    setup = Setup(kernels, TARGET, FOLDER / name, METHODS[name], NUM_GUESSES)
    guesses = []
    propose = setup.workers.draft.propose

    def listing(batch):
        reply = propose(batch)
        guesses.extend((item, output) for item, output in zip(batch.items, reply.drafts, strict=True) if item.metadata)
        return reply

    setup.workers.draft.propose = listing
    return setup, guesses


@pytest.mark.parametrize(
    "name", ["speculators-dspark-rnn", *(pytest.param(name, marks=slow) for name in ("zlab-dflash2", "zlab-dflash"))]
)
def test_graphs_guess_what_eager_passes_do(capturable, name):
    cases = [
        (PROMPTS["base"], Sampling(), None),
        (PROMPTS["adapted"], Sampling(3.0, 1, top_p=0.9), ADAPTER),
        (PROMPTS["base"][:3], Sampling(2.0, 2), None),
    ]
    results = []
    for back_end in (capturable, Kernels(torch.device("cpu"), 1)):
        setup, guesses = start(back_end, name)
        setup.generate(*cases, length=6)
        setup.generate((PROMPTS["base"], Sampling(0.9, 3, repetition_penalty=1.5), None), length=4)
        assert bool(setup.workers.draft.graphs.num_captures) == back_end.is_capturable
        results.append([output for _, output in guesses])
    assert max(len(output.token_ids) for output in results[0]) == NUM_GUESSES
    for graphed, eager in zip(*results, strict=True):
        assert graphed.token_ids == eager.token_ids
        assert graphed.confidences == pytest.approx(eager.confidences, abs=0.01)


@slow
def test_tritons_kernels_guess_what_the_makers_code_does(kernels):
    name = "zlab-dflash2"
    if DEVICE == "cpu":  # The interpreter pays for every program.
        kernels = open_triton(kernels.device, torch.float16)
    setup, guesses = start(kernels, name)
    setup.generate((PROMPTS["base"], Sampling(), None), length=NUM_GUESSES + 2 if DEVICE == "cuda" else 4)
    expected = recorded(name)["base.logprobs"].argmax(2).tolist()
    assert guesses
    for item, output in guesses:
        assert list(output.token_ids) == expected[item.metadata.output_position - 1][: item.max_tokens]


@slow
def test_start_up_captures_the_graphs_for_any_number_of_blocks(capturable):
    setup, guesses = start(capturable, "zlab-dflash")
    setup.planned = replace(setup.planned, max_num_seqs=12)
    setup.workers.allocate_caches(setup.planned.pool_sizes, StepLimits(64, 12, NUM_GUESSES, True))
    num_captures = setup.workers.draft.graphs.num_captures
    guesses.clear()
    rng = random.Random(0)
    for count, sampling in ((1, Sampling()), (2, Sampling(1.0, top_k=5)), (5, Sampling(1.0)), (12, Sampling())):
        setup.generate(*[(sentence(3, rng), sampling, None) for _ in range(count)], length=3)
    setup.generate((sentence(3, rng), Sampling(1.0, repetition_penalty=1.2), None), length=3)
    assert len(guesses) == 21 and setup.workers.draft.graphs.num_captures == num_captures
