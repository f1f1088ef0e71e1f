"""Greedy float32 tokens equal transformers' and peft's, however the engine is set up."""

import pytest

from outrider import LoRARequest
from support import reference
from support.local import drafted_by, greedy, inside, ngram, tokens
from support.zoo import ALL_LINEAR, ATTENTION, FAMILIES, prompt_ids

PROMPTS = [prompt_ids(3 + 7 * i % 40, i) for i in range(32)]


@pytest.mark.parametrize("kernels", ["", "reference"])
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_a_draft_and_an_adapter(engine, zoo, monkeypatch, family, size, kernels):
    if kernels:
        monkeypatch.setenv("OUTRIDER_KERNELS", kernels)
    model = zoo.model(family)
    adapter = zoo.adapter(model, modules=ATTENTION if family == "mixtral" else ALL_LINEAR)
    prompts, adapters = [PROMPTS[0], PROMPTS[5], PROMPTS[5]], [None, None, adapter]
    expected = [reference.greedy(model, p, 20, a) for p, a in zip(prompts, adapters, strict=True)]
    assert expected[1] != expected[2]

    llm = engine(
        model,
        tensor_parallel_size=size,
        enable_lora=True,
        max_num_batched_tokens=24,
        speculative_config=drafted_by(zoo.blurred(model), 3),
    )
    loras = [a and LoRARequest("a", 1, a) for a in adapters]
    assert tokens(llm.generate(prompts, greedy(20), lora_request=loras)) == expected
    assert 0.1 < llm.stats().speculation.acceptance_rate < 1
    assert not kernels or llm.info.kernels == kernels


@pytest.mark.parametrize("block_size", [8, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("k", [1, 3, 5, 63])
def test_batches_of_1_to_32(engine, zoo, target, k, block_size):
    llm = engine(
        target,
        block_size=block_size,
        max_num_batched_tokens=4096,
        enable_prefix_caching=False,
        speculative_config=drafted_by(zoo.blurred(target), k),
    )
    length = 66 if k == 63 else 16
    for batch_size in (1, 2, 7, 32):
        inside(llm).steps.clear()
        prompts = PROMPTS[:batch_size]
        assert tokens(llm.generate(prompts, greedy(length))) == [reference.greedy(target, p, length) for p in prompts]
        assert [item.num_proposed for item, _ in inside(llm).steps[1]] == [k] * batch_size
    assert llm.stats().speculation.num_accepted_tokens > 0


@pytest.mark.parametrize(("block_size", "size"), [(8, 1), (32, 1), (8, 2)])
@pytest.mark.parametrize("k", [1, 3, 5, 63])
def test_forced_preemption(engine, zoo, target, k, block_size, size):
    llm = engine(
        target,
        tensor_parallel_size=size,
        block_size=block_size,
        num_gpu_blocks_override=128 // block_size,
        speculative_config=drafted_by(zoo.blurred(target), k),
    )
    assert tokens(llm.generate(PROMPTS[:5], greedy(66))) == [reference.greedy(target, p, 66) for p in PROMPTS[:5]]
    stats = llm.stats()
    assert stats.num_preemptions > 0 and stats.speculation.num_accepted_tokens > 0


@pytest.mark.parametrize(
    ("settings", "drafted"),
    [
        ({"max_model_len": 24}, [True, True, True, False, False, False]),
        ({"speculative_max_model_len": 2}, [False] * 6),
        ({"disable_by_batch_size": 1}, [False] * 6),
    ],
)
def test_speculation_skipped_for_some_or_all(engine, zoo, target, settings, drafted):
    llm = engine(target, speculative_config=drafted_by(zoo.blurred(target), 3, **settings))
    outputs = llm.generate(PROMPTS[:6], greedy(16))
    assert tokens(outputs) == [reference.greedy(target, p, 16) for p in PROMPTS[:6]]
    assert [output.metrics.speculation.num_drafts > 0 for output in outputs] == drafted


def test_speculation_resumes_when_the_batch_shrinks(engine, target):
    llm = engine(target, speculative_config=drafted_by(target, 3, disable_by_batch_size=2))
    short, long = llm.generate(PROMPTS[:2], [greedy(16), greedy(66)])
    assert tokens([long]) == [reference.greedy(target, PROMPTS[1], 66)]
    assert short.metrics.speculation.num_drafts == 0
    assert long.metrics.speculation.acceptance_rate == 1


@pytest.mark.parametrize("config", [ngram(4), {"method": "ngram", "prompt_lookup_max": 1}, {"method": "none"}, None])
def test_lookup_and_no_speculation(engine, target, config):
    llm = engine(target, speculative_config=config, max_num_seqs=2)  # under load, the policy would propose nothing
    assert tokens(llm.generate(PROMPTS[:6], greedy(66))) == [reference.greedy(target, p, 66) for p in PROMPTS[:6]]
    assert bool(inside(llm).proposal_lengths()) == (config != {"method": "none"})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_the_reference(engine, target, dtype):
    prompt = PROMPTS[5]
    [output] = engine(target, dtype=dtype).generate([prompt], greedy(1, prompt_logprobs=0))
    got = [table[token].logprob for token, table in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
    expected = reference.logits(target, prompt).log_softmax(-1)[range(len(got)), prompt[1:]]
    assert got == pytest.approx(expected.tolist(), abs=0.3 if dtype == "bfloat16" else 0.04)
