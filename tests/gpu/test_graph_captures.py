"""These tests check which graphs are captured at start-up, and that varied requests need no others."""

import random
from dataclasses import replace

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Chunk, Sampling
from outrider.core.requests import Request, Stopping
from outrider.model.kernels.reference import Kernels
from support.capturable_kernels import CapturableKernels
from support.environment import DEVICE
from support.speculators import save_eagle, save_mlp
from support.triton_engine import Setup
from support.zoo import ALL_LINEAR, prompt_ids

MAX_SEQUENCES = 64
STEP_TOKENS = 192
DRAFT_TOKENS = 3
NUM_SIZES = 6  # There are this many graph sizes up to STEP_TOKENS.
SAMPLINGS = [Sampling(), Sampling(0.8), Sampling(0.8, top_p=0.9), Sampling(1.0, top_k=20)]


@pytest.fixture
def capturable(kernels):
    return kernels if DEVICE == "cuda" else CapturableKernels(torch.device("cpu"), 1)


def random_batches(adapters, counts):
    """Yields batches of requests with mixed prompts, lengths, sampling settings, draft lengths and adapters."""
    rng = random.Random(0)
    for count in counts:
        samplings = rng.sample(SAMPLINGS, rng.randint(1, 3))
        if count == 5:  # A penalty makes the draft synchronize at each token.
            samplings = [Sampling(0.8, repetition_penalty=1.2)]
        yield [
            Request(
                number,
                tuple(prompt_ids(rng.randint(1, 24), number)),
                rng.choice(samplings).replace(seed=number),
                Stopping(rng.randint(4, 9)),
                adapter=rng.choice([None, *adapters]),
                max_proposal=rng.choice([None, None, 0, 1, 2]),
            )
            for number in range(count)
        ]


def start(kernels, model, draft, method, **options):
    setup = Setup(kernels, model, draft, method, draft_tokens=DRAFT_TOKENS, **options)
    setup.planned = replace(
        setup.planned, num_blocks=256, max_num_seqs=MAX_SEQUENCES, max_num_batched_tokens=STEP_TOKENS
    )
    limits = StepLimits(STEP_TOKENS, MAX_SEQUENCES, DRAFT_TOKENS, setup.config.draft_spec.reads_states)
    setup.workers.allocate_caches(setup.planned.pool_sizes, limits)
    return setup


@pytest.mark.parametrize(
    ("method", "modules", "num_new_sets"),
    [
        ("draft_model", [ALL_LINEAR, ("q_proj", "v_proj")], 1),
        pytest.param("eagle3", [("up_proj",), ("q_proj", "v_proj")], 2, marks=pytest.mark.slow),
        pytest.param("mlp_speculator", [ALL_LINEAR, ALL_LINEAR], 0, marks=pytest.mark.slow),
    ],
)
def test_varied_requests_capture_only_for_new_sets_of_modules(capturable, zoo, tmp_path, method, modules, num_new_sets):
    model = zoo.model(num_hidden_layers=4 if method == "eagle3" else 1)
    save = {"draft_model": lambda *_: zoo.blurred(model), "mlp_speculator": save_mlp, "eagle3": save_eagle}[method]
    draft = save(tmp_path, model)
    setup = start(capturable, model, draft, method)
    eager = start(
        capturable if DEVICE == "cuda" else Kernels(capturable.device, 1), model, draft, method, enforce_eager=True
    )
    adapters = [setup.adapter(zoo.adapter(model, seed, 4, targets)) for seed, targets in enumerate(modules)]
    target_graphs, draft_graphs = setup.workers.target.graphs, setup.workers.draft.graphs
    assert target_graphs.num_captures == 2 * NUM_SIZES  # The base model and the usual adapter have a set each.
    draft_captures = draft_graphs.num_captures
    lengths = set()

    def serve(batches):
        for requests in batches:
            answers = setup.workers.generate(setup.planned, requests)
            # The comparison includes the draft statistics.
            assert answers == eager.workers.generate(eager.planned, requests)
            lengths.update(len(answer.speculation.num_accepted_tokens_per_pos) for answer in answers)

    serve(random_batches([], [1, 64, 3]))
    assert target_graphs.num_captures == 2 * NUM_SIZES
    serve(random_batches(adapters, [1, 2, 5, 9, 17, 33, 64, 1, 3]))
    new_keys = {key for key, *_ in target_graphs._graphs}
    assert len(new_keys) == num_new_sets
    assert target_graphs.num_captures - 2 * NUM_SIZES == len(target_graphs._graphs) <= num_new_sets * NUM_SIZES
    assert draft_graphs.num_captures == draft_captures
    assert lengths == {0, 1, 2, 3}


def test_the_graphs_from_start_up_are_never_evicted(capturable, zoo, monkeypatch):
    monkeypatch.setattr("outrider.model.graphs.MAX_GRAPHS", 1)
    model = zoo.model(num_hidden_layers=1)
    setup = start(capturable, model, model, "draft_model")
    setup.generate((prompt_ids(20), Sampling(), zoo.adapter(model, 1, 4, ("v_proj",))), length=3)
    assert setup.workers.target.graphs.num_captures == 2 * NUM_SIZES + 2
    setup.generate((prompt_ids(20), Sampling(), None), length=3)
    assert setup.workers.target.graphs.num_captures == 2 * NUM_SIZES + 2


@torch.inference_mode()
def test_a_mix_of_adapters_leaves_no_graph_that_lacks_another_adapters_modules(capturable, zoo):
    """An adapter's own speculator can tap layers for which start-up has captured nothing."""
    model = zoo.model(num_hidden_layers=1)
    setup = start(capturable, model, model, "draft_model")
    runner = setup.workers.target
    tapped_layers = (0,)

    def load(slot, modules):
        runner.decoder.load_adapter(slot, setup.adapter(zoo.adapter(model, slot, 4, modules)).weights)

    batch = runner.graphs.flatten([Chunk((5, 6), 0, (0,)), Chunk((7, 8), 0, (1,))], [0, 1])
    load(0, ("v_proj",))
    load(1, ("up_proj",))
    runner._forward(batch, tapped_layers)
    load(0, ALL_LINEAR)
    hidden = runner._forward(batch, tapped_layers)[0]
    assert torch.equal(hidden[:4], runner.decoder.forward(batch)[:4])
