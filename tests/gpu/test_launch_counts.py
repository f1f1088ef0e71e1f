"""These tests count what a layer launches at Llama-3.1-8B's shapes, as the graph recorder lists it.

The tensors are on torch's meta device and no kernel runs, so a step of any size costs nothing.
"""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outrider.core.cache_layout import PoolSizes
from outrider.core.config import RunnerConfig
from outrider.core.messages import Chunk
from outrider.core.model_spec import ModelSource
from outrider.doctor.models import LLAMA_8B, random_adapter
from outrider.model.batch import flatten
from outrider.model.collectives import Collectives
from outrider.model.decoder import Decoder
from outrider.model.kernels.gpu.back_end import TritonKernels
from outrider.model.kernels.gpu.tiles import read_tiles
from outrider.model.layout import Layout
from outrider.model.parallel import Group
from support.environment import DEVICE
from support.strict_graphs import Tracer, launch

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the recorder lists the interpreter's launches")

META = torch.device("meta")
# A step is a number of sequences, and the rows of each.
STEPS = [(1, 1), (8, 5), (64, 1), (65, 1), (256, 1), (1, 512), (1, 1001), (1, 2048)]


class MetaKernels(TritonKernels):
    def upload(self, values, dtype="int64"):
        return torch.from_numpy(np.asarray(values, dtype)).to(META)


class ListedProcessGroup:
    """Stands in for NCCL. Each collective is one launch."""

    def __getattr__(self, collective):
        return lambda *_: launch(lambda: collective) or SimpleNamespace(wait=lambda: None)


def last_rank(kernels, size):
    """Returns the rank whose share of a step's rows may be short."""
    group = Group(kernels)
    group.rank = size - 1
    group.size = size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("outrider.model.collectives._join", lambda *_: ListedProcessGroup())
        group._collectives = Collectives(META, "", group.rank, size)
    return group


@cache
def decoder_of(num_layers, num_ranks, quantization):
    spec = replace(LLAMA_8B, layers=LLAMA_8B.layers[:num_layers])
    source = ModelSource("8B", is_dummy=True)
    config = RunnerConfig(source, spec, "bfloat16", 2048, 16, max_loras=2, max_lora_rank=1, quantization=quantization)
    kernels = MetaKernels(META, replace(read_tiles((9, 0), torch.bfloat16).with_trials(), multiprocessors=132))
    decoder = Decoder(config, kernels, last_rank(kernels, num_ranks))
    decoder.allocate_cache(PoolSizes.uniform(128))
    in_layers = [name for name in Layout(spec).projections() if ".layers." in name]
    decoder.load_adapter(0, random_adapter(spec, in_layers, 1).weights)
    return decoder


def is_launch(step):
    """False for an allocation and for a view, which are the only torch operations that launch nothing."""
    operation = step.args[0] if isinstance(step, partial) else None
    if not isinstance(operation, torch._ops.OpOverload):
        return True
    return not (operation.is_view or "empty" in operation.__name__)


def launches_in_a_layer(num_ranks, step, slot=None, quantization="none"):
    """Returns what a second layer adds to a model of one."""
    num_sequences, length = step
    counts = []
    for num_layers in (1, 2):
        decoder = decoder_of(num_layers, num_ranks, quantization)
        chunks = [Chunk((0,) * length, 0, tuple(range(-(-length // 16))))] * num_sequences
        batch = flatten(chunks, decoder.kernels, [slot] * num_sequences)
        with Tracer(is_capturing=True).tracing() as tracer:
            decoder.forward(batch)
        counts.append(sum(map(is_launch, tracer.steps)))
    return counts[1] - counts[0]


@pytest.mark.parametrize(("num_ranks", "most"), [(1, 9), (8, 13)])
def test_a_layer_makes_few_launches_in_a_step_of_any_size(num_ranks, most):
    for step in STEPS:
        assert 7 <= launches_in_a_layer(num_ranks, step) <= most, step


@pytest.mark.parametrize("num_ranks", [1, 8])
def test_lora_on_every_projection_adds_at_most_eight(num_ranks):
    for step in (STEPS[0], STEPS[-1]):
        assert 0 < launches_in_a_layer(num_ranks, step, slot=0) - launches_in_a_layer(num_ranks, step) <= 8, step


def test_quantized_weights_add_no_launch():
    for step in (STEPS[0], STEPS[-1]):
        assert launches_in_a_layer(1, step, quantization="fp8") == launches_in_a_layer(1, step), step
