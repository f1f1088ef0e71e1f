"""These tests count a step's passes over the head and its sorts, at the vocabulary of an 8B model.

The Triton kernels are not run, so most rows of logits are never written and take no memory.
"""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from outrider.api.engine.resolve import resolve
from outrider.core.messages import Chunk, PromptScoring, Sampling, SamplingMetadata, VerifyItem
from outrider.core.options import EngineOptions
from outrider.doctor.models import LLAMA_8B
from outrider.model.batch import NO_ADAPTERS
from outrider.model.decoder import Decoder
from outrider.model.parallel import Group
from outrider.model.step_sampler import SampledStep
from support.environment import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="it needs no GPU, whose time is better spent")

VOCAB = LLAMA_8B.vocab_size


class Sorts(TorchDispatchMode):
    """Lists how many values of a row each torch operation puts in order."""

    def __init__(self):
        super().__init__()
        self.lengths = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if any(name in operation.__name__ for name in ("sort", "topk", "kthvalue", "unique")):
            self.lengths.append(result[0].shape[-1])
        return result


@pytest.fixture(scope="module")
def decoder(zoo, kernels):
    model = zoo.model(num_hidden_layers=1, vocab_size=VOCAB, tie_word_embeddings=True)
    options = EngineOptions(model=model, dtype="float32")
    return Decoder(resolve(options).config.target, kernels, Group(kernels))


@pytest.fixture
def head_passes(kernels, monkeypatch):
    """Returns a list that gets the number of rows of each matmul with the head."""
    passes = []
    linear = kernels.linear

    def counted(x, weight, *rest, **options):
        if weight.out_features == VOCAB:
            passes.append(len(x))
        return linear(x, weight, *rest, **options)

    monkeypatch.setattr(kernels, "linear", counted)
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    argmax = kernels.argmax
    monkeypatch.setattr(kernels, "argmax", lambda scores, keys: [result.zero_() for result in argmax(scores, keys)])
    return passes


def item(sampling, num_proposed=3, **fields):
    metadata = SamplingMetadata(sampling, 0, 1, (5, 6), (7,))
    return VerifyItem(Chunk((9,) * (1 + num_proposed), 0, (0,)), num_proposed, metadata, **fields)


def sorted_lengths(decoder, items):
    ends = torch.tensor([len(own.chunk.token_ids) for own in items]).cumsum(0).tolist()
    with Sorts() as sorts:
        SampledStep(decoder, items, ends, torch.zeros(ends[-1], decoder.config.spec.hidden_size), NO_ADAPTERS)
    return set(sorts.lengths)


def test_512_sampled_rows_make_one_pass_over_the_head_and_no_sort(decoder, head_passes):
    cuts = [{}, {"top_p": 0.9}, {"top_k": VOCAB - 1}, {"min_p": 0.1}, {"top_k": 20, "top_p": 0.8}]
    items = [item(Sampling(0.8, **settings)) for settings in cuts] * 25
    items.append(item(Sampling(), masks=(b"\x01" * (VOCAB // 8),) * 4))
    items.append(item(Sampling(repetition_penalty=1.2, logit_bias=((3, 1.0),))))
    items.append(item(Sampling(1.0, top_p=0.9, logprobs=20)))
    assert sorted_lengths(decoder, items) == {20}
    assert head_passes == [512]


def test_prompt_rows_do_not_split_the_pass_of_the_sampled_rows(decoder, head_passes):
    scored = VerifyItem(Chunk((9, 9), 0, (0,)), scoring=PromptScoring(0, (9, 9), 5))
    with mock.patch.object(decoder.kernels, "argmax", wraps=decoder.kernels.argmax) as argmax:
        assert sorted_lengths(decoder, [scored, item(Sampling(), 511)]) == {5}
    assert head_passes == [512, 2] and argmax.call_count == 1


def test_a_request_for_all_logprobs_sorts_the_vocabulary(decoder, head_passes):
    assert sorted_lengths(decoder, [item(Sampling(logprobs=-1), 0)]) == {VOCAB}
