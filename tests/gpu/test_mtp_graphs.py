"""An MTP head guesses the same tokens in graphs as eagerly."""

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Sampling
from outrider.model.kernels.reference import Kernels
from support.capturable_kernels import CapturableKernels
from support.environment import DEVICE
from support.mtp import Head
from support.triton_engine import Setup
from support.zoo import prompt_ids


@pytest.mark.slow
@pytest.mark.parametrize(("family", "captures_at_start"), [("qwen3.5", True), ("qwen3.5-moe", False)])
def test_graphs_give_the_eager_guesses_with_and_without_an_adapter(kernels, zoo, family, captures_at_start):
    base = zoo.model(family)
    model = Head(base).save_with_target(zoo)
    cpu = torch.device("cpu")
    graphed = Setup(kernels if DEVICE == "cuda" else CapturableKernels(cpu, 1), model, model, "mtp")
    eager = Setup(kernels if DEVICE == "cuda" else Kernels(cpu, 1), model, model, "mtp", enforce_eager=True)
    if captures_at_start:
        graphed.workers.allocate_caches(graphed.planned.pool_sizes, StepLimits(64, 4, 2, True))
    # At this temperature, the shared noise makes a random head right about half of the time.
    adapter = zoo.adapter(base, 1, modules=("q_proj", "o_proj"))
    cases = [(prompt_ids(5), Sampling(2.0, seed=1), None), (prompt_ids(20), Sampling(2.0, seed=2), adapter)]
    answers = graphed.generate(*cases, length=14)
    assert answers == eager.generate(*cases, length=14)  # The comparison includes the draft statistics.
    assert all(0 < answer.speculation.acceptance_rate < 1 for answer in answers)
    assert graphed.workers.draft.graphs.num_captures
