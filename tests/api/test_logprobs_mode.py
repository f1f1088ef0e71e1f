"""`logprobs_mode` and `return_sampling_mask`, against transformers' logits processors."""

import math

import pytest
import torch
import transformers

from outrider import ConfigError, RequestError, SamplingParams
from outrider.core.options import EngineOptions
from support import reference
from support.local import drafted_by, inside
from support.zoo import VOCAB, prompt_ids

PROMPT = prompt_ids(9)
SETTINGS = {"temperature": 0.7, "repetition_penalty": 1.3, "logit_bias": {7: 2.5}, "min_p": 0.01, "top_k": 12}
SETTINGS |= {"top_p": 0.9, "seed": 3, "max_tokens": 12, "ignore_eos": True}
PROCESSORS = transformers.LogitsProcessorList(
    [
        transformers.SequenceBiasLogitsProcessor([[[7], 2.5]]),
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.MinPLogitsWarper(0.01),
        transformers.TopKLogitsWarper(12),
        transformers.TopPLogitsWarper(0.9),
    ]
)
WITH_MASKS = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}


def generate(llm, **settings):
    [output] = llm.generate([PROMPT], SamplingParams(**SETTINGS | settings), use_tqdm=False)
    return output


def as_tensor(tables):
    return torch.tensor([[table[token_id].logprob for token_id in range(VOCAB)] for table in tables])


def processed_logits(target, output_ids):
    text = PROMPT + output_ids
    logits = reference.logits(target, text).clone()
    ends = range(len(PROMPT), len(text))
    return torch.cat([PROCESSORS(torch.tensor([text[:end]]), logits[end - 1 : end]) for end in ends])


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"])
def test_each_mode_equals_transformers(engine, target, mode):
    output = generate(engine(target, logprobs_mode=mode), logprobs=-1, prompt_logprobs=-1)
    sample = output.outputs[0]
    raw = reference.logits(target, PROMPT + sample.token_ids)
    of_prompt = raw[: len(PROMPT) - 1]
    of_output = raw[len(PROMPT) - 1 : -1] if mode.startswith("raw") else processed_logits(target, sample.token_ids)
    if mode.endswith("logprobs"):
        of_prompt = of_prompt.log_softmax(1)
        of_output = of_output.log_softmax(1)
    torch.testing.assert_close(as_tensor(sample.logprobs), of_output, atol=5e-4, rtol=0)
    torch.testing.assert_close(as_tensor(output.prompt_logprobs[1:]), of_prompt, atol=5e-4, rtol=0)
    ranks = [int((row > row[token_id]).sum()) + 1 for row, token_id in zip(of_output, sample.token_ids, strict=True)]
    assert [table[token_id].rank for table, token_id in zip(sample.logprobs, sample.token_ids, strict=True)] == ranks


def test_processed_values_and_masks_are_the_same_under_speculation_and_in_a_batch(engine, zoo, target):
    alone = generate(engine(target, speculative_config={"method": "none"}, **WITH_MASKS), logprobs=16).outputs[0]
    llm = engine(target, speculative_config=drafted_by(zoo.blurred(target), 3), **WITH_MASKS)
    params = [SamplingParams(seed=1, logprobs=16), SamplingParams(**SETTINGS, logprobs=16), SamplingParams(top_k=3)]
    uncut, batched, _ = llm.generate([prompt_ids(20), PROMPT, prompt_ids(4)], params, use_tqdm=False)
    assert 3 in inside(llm).proposal_lengths() and batched.metrics.speculation.num_accepted_tokens > 0
    assert batched.outputs[0] == alone
    assert uncut.outputs[0].sampling_mask is None


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_mask_holds_the_ids_that_truncation_leaves(engine, target, size):
    llm = engine(target, tensor_parallel_size=size, **WITH_MASKS)
    sample = generate(llm).outputs[0]
    expected = [row.isfinite().nonzero().flatten().tolist() for row in processed_logits(target, sample.token_ids)]
    assert sample.sampling_mask.token_ids == expected and len(set(map(len, expected))) > 1
    assert sample.logprobs is None

    [table] = generate(llm, allowed_token_ids=[1, 90], temperature=0, logprobs=5, max_tokens=1).outputs[0].logprobs
    assert [token_id for token_id, entry in table.items() if entry.logprob == -math.inf] == [0, 2, 3]

    with pytest.raises(RequestError, match="top_p and min_p need a top_k"):
        generate(llm, top_k=0)
    with pytest.raises(RequestError, match="lower top_k, max_tokens or n"):
        generate(llm, top_k=VOCAB, n=1000, max_tokens=200)


def test_a_mode_that_does_not_fit_is_refused():
    with pytest.raises(ConfigError, match="return_sampling_mask needs logprobs_mode='processed_logprobs'"):
        EngineOptions(model="model", return_sampling_mask=True)
    with pytest.raises(ConfigError, match="logprobs_mode='processed'"):
        EngineOptions(model="model", logprobs_mode="processed")
