"""For given weights, prompt, sampling settings and seed, nothing else changes the tokens."""

import pytest

from outrider import LoRARequest, SamplingParams
from support.local import drafted_by, greedy, inside, ngram, tokens
from support.zoo import prompt_ids

PROMPTS = [prompt_ids(5 + 6 * i, i) for i in range(6)]
PENALISED = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.8, "min_p": 0.02}


def sampled(seed, **settings):
    return SamplingParams(**{"seed": seed, "max_tokens": 40, "ignore_eos": True, "temperature": 0.9, **settings})


@pytest.mark.parametrize(
    ("dtype", "family"),
    [
        ("bfloat16", "llama"),
        pytest.param("float32", "llama", marks=pytest.mark.slow),
        pytest.param("float16", "mixtral", marks=pytest.mark.slow),
    ],
)
def test_seeded_penalised_text_is_the_same_under_every_schedule(engine, zoo, dtype, family):
    model = zoo.model(family)
    adapter = LoRARequest("a", 1, zoo.adapter(model, modules=("q_proj", "o_proj")))
    loras = [None, adapter] * 3
    params = [sampled(i, top_p=0.95, top_k=40, logprobs=1, **PENALISED) for i in range(6)]

    def run(**options):
        llm = engine(model, dtype=dtype, enable_lora=True, **{"speculative_config": {"method": "none"}, **options})
        outputs = [o.outputs[0] for o in llm.generate(PROMPTS, params, lora_request=loras)]
        return llm, [(output.token_ids, output.text, output.logprobs) for output in outputs]

    _, expected = run(max_num_seqs=1, enable_prefix_caching=False)
    draft = zoo.blurred(model)
    small_pool = {"block_size": 4, "num_gpu_blocks_override": 24}
    for options in [
        {},
        {"max_num_batched_tokens": 7},
        small_pool,
        {"speculative_config": ngram(6)},
        {"speculative_config": drafted_by(draft, 1)},
        {"speculative_config": drafted_by(draft, 7), "max_num_batched_tokens": 19, "block_size": 5},
        {"speculative_config": drafted_by(draft, 4), **small_pool},
        {"speculative_config": drafted_by(draft, 3, draft_sample_method="greedy")},
        {"speculative_config": drafted_by(zoo.small_draft(), 2)},
        {"speculative_config": {"model": str(draft), "quantization": "int8"}, "max_num_seqs": 2},
    ]:
        llm, results = run(**options)
        assert results == expected, options
        stats = llm.stats()
        assert (stats.speculation.num_drafts > 0) == ("speculative_config" in options)
        assert (stats.num_preemptions > 0) == ("num_gpu_blocks_override" in options)
        again = llm.generate(PROMPTS, params, lora_request=loras)  # This run hits the prefix cache.
        assert tokens(again) == [token_ids for token_ids, _, _ in expected]


@pytest.mark.parametrize("caching", [True, False])
def test_the_samples_of_one_request_differ_and_are_reproducible(engine, zoo, target, caching):
    llm = engine(target, enable_prefix_caching=caching, speculative_config=drafted_by(zoo.blurred(target), 3))
    [many] = llm.generate([PROMPTS[5]], sampled(3, n=4))
    samples = [sample.token_ids for sample in many.outputs]
    assert [sample.index for sample in many.outputs] == [0, 1, 2, 3]
    assert len(set(map(tuple, samples))) == 4
    prefilled = sum(
        len(item.chunk.token_ids) for step in inside(llm).steps for item, _ in step if item.chunk.start == 0
    )
    assert prefilled == len(PROMPTS[5])

    [fewer] = engine(target).generate([PROMPTS[5]], sampled(3, n=2))
    assert [sample.token_ids for sample in fewer.outputs] == samples[:2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("params", [greedy(41), sampled(1, max_tokens=41, top_p=0.8, **PENALISED)])
def test_the_target_as_its_own_draft_is_always_right(engine, target, params, dtype):
    llm = engine(target, dtype=dtype, speculative_config=drafted_by(target, 4))
    llm.generate(PROMPTS, params)
    assert inside(llm).proposal_lengths() == [4] * 8 * len(PROMPTS)
    speculation = llm.stats().speculation
    assert speculation.num_accepted_tokens_per_pos == (48, 48, 48, 48)
    assert (speculation.num_drafts, speculation.num_draft_tokens, speculation.num_emitted_tokens) == (48, 192, 240)
    assert speculation.acceptance_rate == speculation.system_efficiency == 1


def test_a_seed_gives_the_same_text_beside_any_other_requests(engine, zoo, target):
    llm = engine(target, speculative_config=drafted_by(zoo.blurred(target), 3))
    [alone] = llm.generate([PROMPTS[0]], sampled(7, temperature=1))
    for count in (1, 3, 7):
        others = [prompt_ids(9, i) for i in range(count)]
        beside = llm.generate([*others, PROMPTS[0]], [sampled(None)] * count + [sampled(7, temperature=1)])[-1]
        assert tokens([beside]) == tokens([alone])
        assert beside.metrics.speculation == alone.metrics.speculation  # So the draft proposed the same tokens too.
    assert tokens(llm.generate([PROMPTS[0]], sampled(8, temperature=1))) != tokens([alone])


def test_requests_without_a_seed_differ_unless_the_engine_is_seeded(engine, target):
    def two_texts(**options):
        return tokens(engine(target, **options).generate([PROMPTS[0]] * 2, [sampled(None), sampled(-1)]))

    first = two_texts(seed=1)
    assert first[0] != first[1]
    assert first == two_texts(seed=1)
    assert two_texts() != two_texts()
