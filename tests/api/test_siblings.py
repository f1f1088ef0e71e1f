"""Siblings are second guesses beside a proposal's tokens. They save steps, and change no bit of any result."""

from unittest import mock

import pytest
import torch

from outrider import LoRARequest, SamplingParams, StructuredOutputsParams
from outrider.core.siblings import MAX_SIBLINGS
from support.clock import Clock
from support.letters import save_letters
from support.local import greedy, inside, tokens
from support.zoo import load, prompt_ids

slow = pytest.mark.slow
LENGTH = 50
BLUR = 0.02


@pytest.fixture
def drafting(engine, zoo):
    """Starts an engine whose draft is often wrong, and whose rows cost little."""

    def start(model, draft=None, **options):
        speculation = {"model": draft or zoo.blurred(model, BLUR), "method": "draft_model", "quantization": "none"}
        with mock.patch("support.local.Clock", lambda: Clock(row_s=0.002, draft_pass_s=0.001, draft_row_s=0.0001)):
            llm = engine(model, speculative_config=speculation, block_size=4, **options)
        if llm.info.kernels == "reference":
            pytest.skip("only the native kernels verify siblings")
        return llm

    return start


def accepted_siblings(llm):
    """Returns the index of each sibling that the target has accepted."""
    return [
        sibling.index
        for step in inside(llm).steps
        for item, verdict in step
        for sibling in item.siblings
        if verdict.token_ids[sibling.index : -1] == (sibling.token_id,)
    ]


def results(llm, prompts, params, lora):
    outputs = llm.generate(prompts, params, lora_request=lora)
    return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("llama", {"dtype": "bfloat16", "quantization": "int8"}, marks=slow),
        pytest.param("gemma3", {}, marks=slow),
        pytest.param("gpt-oss", {}, marks=slow),
        pytest.param("mistral", {}, marks=slow),
    ],
)
def test_tokens_and_log_probabilities_are_those_of_plain_decoding(engine, drafting, zoo, family, options):
    model = zoo.model(family)
    options = {"enable_lora": True, **options}
    plain = engine(model, speculative_config={"method": "none"}, block_size=4, **options)
    llm = drafting(model, **options)
    lora = LoRARequest("tuned", 1, zoo.adapter(model, modules=("q_proj", "v_proj")))
    sampled = SamplingParams(seed=1, max_tokens=LENGTH, ignore_eos=True, repetition_penalty=1.2, logprobs=2)
    for prompts, params, adapter in [
        ([prompt_ids(9)], greedy(LENGTH), None),
        ([prompt_ids(6, 1)], sampled, lora),
        (
            [prompt_ids(5, 2), prompt_ids(11, 3)],
            [greedy(LENGTH, logprobs=1), SamplingParams(seed=2, max_tokens=LENGTH)],
            None,
        ),
    ]:
        assert results(llm, prompts, params, adapter) == results(plain, prompts, params, adapter)
    indices = accepted_siblings(llm)
    assert len(indices) >= 5 and 0 in indices and max(indices) > 0


def test_runners_up_are_the_drafts_next_choices_and_a_position_is_counted_once(drafting, zoo, target):
    llm = drafting(target)
    prompt = prompt_ids(9)
    propose = inside(llm).workers.propose
    calls = []

    async def recording(batch):
        calls.append((batch, reply := await propose(batch)))
        return reply

    inside(llm).workers.propose = recording
    [text] = tokens(llm.generate([prompt], greedy(LENGTH)))
    draft = load(zoo.blurred(target, BLUR))
    guessed = [(batch.items[0], reply.drafts[0]) for batch, reply in calls if reply.drafts[0].runners_up]
    assert len(guessed) > 5
    for item, output in guessed:
        known = [*prompt, *text[: item.metadata.output_position], *output.token_ids[:-1]]
        best = draft(torch.tensor([known])).logits[0, -len(output.token_ids) :].softmax(1).topk(3)
        for index in {runner_up.index for runner_up in output.runners_up}:
            own = [runner_up for runner_up in output.runners_up if runner_up.index == index]
            assert [runner_up.token_id for runner_up in own] == best.indices[index, 1 : 1 + len(own)].tolist()
            shares = best.values[index, 1 : 1 + len(own)] / (1 - best.values[index, 0])
            assert [runner_up.share for runner_up in own] == pytest.approx(shares.tolist(), rel=0.02)

    verified = [pair for step in inside(llm).steps for pair in step]
    stats = llm.stats().speculation
    assert stats.num_draft_tokens == sum(item.num_proposed for item, _ in verified)
    assert stats.num_accepted_tokens == sum(len(verdict.token_ids[1:]) for _, verdict in verified)
    assert accepted_siblings(llm)


def test_siblings_stay_within_a_requests_limit_and_one_tile(drafting, target):
    llm = drafting(target)
    llm.generate([prompt_ids(9)], greedy(LENGTH, num_speculative_tokens=2))
    assert max(item.num_proposed + len(item.siblings) for step in inside(llm).steps for item, _ in step) == 2
    llm.generate([prompt_ids(9, seed) for seed in range(2)], greedy(LENGTH))
    steps = [[item for item, _ in step] for step in inside(llm).steps if any(item.siblings for item, _ in step)]
    tile = 6 if llm.info.kernels == "avx2" else 12
    assert max(sum(len(item.chunk.token_ids) + len(item.siblings) for item in step) for step in steps) == tile
    assert max(sum(len(item.siblings) for item in step) for step in steps) <= MAX_SIBLINGS


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=slow) for name in ("qwen3.5", "gemma4"))])
def test_a_grammar_a_recurrent_state_or_a_shared_cache_rules_siblings_out(drafting, zoo, family):
    save_letters(model := zoo.copy(zoo.model(family)))
    llm = drafting(model, draft=model)
    grammar = StructuredOutputsParams(regex="[a-z]{30}") if family == "llama" else None
    llm.generate([prompt_ids(9)], greedy(20, structured_outputs=grammar, ignore_eos=not grammar))
    items = [item for step in inside(llm).steps for item, _ in step]
    assert any(item.num_proposed for item in items) and not any(item.siblings for item in items)
