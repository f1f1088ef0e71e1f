"""Graphs of models with sliding or recurrent layers give the eager text, whenever they are captured."""

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Sampling
from outrider.model.kernels.reference import Kernels
from support.capturable_kernels import CapturableKernels
from support.environment import DEVICE
from support.triton_engine import Setup
from support.zoo import prompt_ids


@pytest.mark.parametrize(
    ("family", "captures_at_start"),
    [("qwen3.5", False), *(pytest.param(family, True, marks=pytest.mark.slow) for family in ("qwen3.5", "qwen2"))],
)
def test_a_capture_leaves_the_caches_of_the_target_and_the_draft_as_they_were(kernels, zoo, family, captures_at_start):
    model = zoo.model(family)
    draft = zoo.blurred(model)
    cpu = torch.device("cpu")
    graphed = Setup(kernels if DEVICE == "cuda" else CapturableKernels(cpu, 1), model, draft)
    eager = Setup(kernels if DEVICE == "cuda" else Kernels(cpu, 1), model, draft, enforce_eager=True)
    if captures_at_start:
        graphed.workers.allocate_caches(graphed.planned.pool_sizes, StepLimits(64, 4, 2, False))
    cases = [(prompt_ids(length), Sampling(0.8, seed=length, logprobs=0), None) for length in (5, 20)]
    answers = graphed.generate(*cases, length=7)
    assert answers == eager.generate(*cases, length=7)  # The comparison includes the draft statistics.
    assert any(answer.speculation.num_accepted_tokens for answer in answers)
    assert graphed.workers.target.graphs.num_captures and graphed.workers.draft.graphs.num_captures


@pytest.mark.slow
def test_a_graph_starts_an_activated_lora_at_its_invocation(kernels, zoo, target):
    prompt = prompt_ids(12)
    adapter = zoo.adapter(target, alora_invocation_tokens=tuple(prompt[7:9]), task_type="CAUSAL_LM")
    cpu = torch.device("cpu")
    graphed = Setup(kernels if DEVICE == "cuda" else CapturableKernels(cpu, 1), target)
    eager = Setup(kernels if DEVICE == "cuda" else Kernels(cpu, 1), target, enforce_eager=True)
    cases = [(text, Sampling(logprobs=0), adapter) for text in (prompt, prompt[:8])]
    assert graphed.generate(*cases, length=3) == eager.generate(*cases, length=3)
    assert graphed.workers.target.graphs.num_captures
