"""This test generates in a 16-bit dtype. On a GPU that is bf16 on the tensor cores, at a real width and length."""

from dataclasses import replace

import pytest
import torch

from outrider.core.messages import Sampling
from outrider.model import host
from outrider.model.kernels.select import open_triton
from support import reference
from support.environment import DEVICE
from support.triton_engine import LENGTH, Setup
from support.zoo import prompt_ids

REAL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
REAL |= {"initializer_range": 0.02, "max_position_embeddings": 8192}
# The interpreter runs the same test on a tiny model, in float16.
SHAPES, PROMPT, CHUNK = (REAL, 4500, 2048) if DEVICE == "cuda" else ({"num_hidden_layers": 1}, 70, 66)


@pytest.mark.slow
def test_speculation_and_batching_keep_the_bits_and_transformers_agrees(device, zoo):
    if not host.device_facts(device).has_bfloat16:
        pytest.skip("this card gives up batch invariance")
    dtype = "bfloat16" if DEVICE == "cuda" else "float16"
    kernels = open_triton(device, getattr(torch, dtype))
    model = zoo.model(**SHAPES)
    adapter = zoo.adapter(model, modules=("v_proj", "down_proj"))
    cases = [(prompt_ids(PROMPT), Sampling(logprobs=0), None), (prompt_ids(9), Sampling(0.8, 1, logprobs=0), adapter)]
    alone = Setup(kernels, model, dtype=dtype, enforce_eager=True)
    batched = Setup(kernels, model, model, dtype=dtype)
    sizes = {"num_blocks": PROMPT // 8 + 8, "max_model_len": PROMPT + LENGTH + 1, "enable_prefix_caching": False}
    alone.planned = replace(alone.planned, **sizes, max_num_seqs=1, max_num_batched_tokens=48)
    batched.planned = replace(batched.planned, **sizes, max_num_batched_tokens=CHUNK)

    expected = alone.generate(*cases)
    answers = batched.generate(*cases)
    assert [(a.token_ids, a.logprobs) for a in answers] == [(a.token_ids, a.logprobs) for a in expected]
    assert answers[0].speculation.acceptance_rate == 1
    for (prompt, _, folder), answer in zip(cases, answers, strict=True):
        logprobs = reference.logits(model, prompt + answer.token_ids, folder)[len(prompt) - 1 : -1].log_softmax(1)
        errors = logprobs[range(LENGTH), answer.token_ids] - torch.tensor([entry.logprob for entry in answer.logprobs])
        assert errors.abs().mean() < 0.05  # Rounding to bf16 costs about 0.01, and a wrong index about 1.
