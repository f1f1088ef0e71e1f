"""A prompt's samples share its prefill in the whole engine, and get the text that they would get without sharing."""

from unittest import mock

import pytest

from outrider import SamplingParams
from outrider.scheduler.kv import BlockTable
from support import block_drafters
from support.local import drafted_by, inside
from support.mtp import Head
from support.speculators import save_eagle
from support.zoo import prompt_ids

slow = pytest.mark.slow
PROMPTS = [prompt_ids(length) for length in (7, 17, 39)]
NUM_ONCE = sum(len(prompt) + 7 for prompt in PROMPTS)  # Each further sample runs the last token, for its logits.


def sampled(**settings):
    return SamplingParams(**{"n": 8, "seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 1, **settings})


def answers(outputs):
    return [(sample.token_ids, sample.logprobs) for output in outputs for sample in output.outputs]


def unshared(llm, params):
    """Returns the outputs for which every sample has computed its whole prompt."""
    before = llm.stats().num_computed_prompt_tokens
    prompts = [{"prompt_token_ids": prompt, "cache_salt": "unshared"} for prompt in PROMPTS]
    with mock.patch.object(BlockTable, "_max_cached", return_value=0):
        outputs = llm.generate(prompts, params)
    assert llm.stats().num_computed_prompt_tokens - before == 8 * sum(map(len, PROMPTS))
    return outputs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"enable_prefix_caching": False}),
        ("qwen3.5", {}),
        pytest.param("llama", {"kv_cache_dtype": "fp8", "max_num_seqs": 3}, marks=slow),
        pytest.param("gemma4", {"tensor_parallel_size": 2, "max_num_batched_tokens": 24}, marks=slow),
    ],
    ids=str,
)
def test_eight_samples_compute_the_prompt_once_in_the_target_and_in_the_draft(engine, zoo, family, options):
    model = zoo.model(family)
    llm = engine(model, dtype="bfloat16", speculative_config=drafted_by(model, 2), **options)
    outputs = llm.generate(PROMPTS, sampled())
    stats = llm.stats()
    assert (stats.num_prompt_tokens, stats.num_computed_prompt_tokens) == (sum(map(len, PROMPTS)), NUM_ONCE)
    assert sum(bool(item.chunk.copies) for call in inside(llm).drafts for item, _ in call) == 2 * 7
    if not options.keys() & {"kv_cache_dtype", "tensor_parallel_size"}:  # These make the draft differ from the target.
        assert stats.speculation.acceptance_rate == 1
    assert answers(outputs) == answers(unshared(llm, sampled()))


def test_samples_share_a_prompt_that_is_scored_and_that_eagle_reads(engine, target, tmp_path):
    llm = engine(target, speculative_config=drafted_by(save_eagle(tmp_path, target), 2, method="eagle3"))
    params = sampled(prompt_logprobs=1, allowed_token_ids=[30, 201])
    outputs = llm.generate(PROMPTS, params)
    assert llm.stats().num_computed_prompt_tokens == NUM_ONCE
    expected = unshared(llm, params)
    assert answers(outputs) == answers(expected)
    for output, other in zip(outputs, expected, strict=True):
        assert output.prompt_logprobs == other.prompt_logprobs
        assert output.metrics.speculation == other.metrics.speculation and output.metrics.speculation.num_drafts


@slow
@pytest.mark.parametrize("drafter", ["mtp", "zlab-dflash2"])
def test_a_drafter_that_reads_states_guesses_the_same_from_a_copied_tail(engine, zoo, drafter):
    speculation = {"adaptive": False, "quantization": "none"}
    if drafter == "mtp":
        model = Head(zoo.model("qwen3.5")).save_with_target(zoo)
        speculation |= {"method": "mtp", "num_speculative_tokens": 2}
    else:
        model = block_drafters.TARGET
        speculation |= {"model": str(block_drafters.FOLDER / drafter)}
    llm = engine(model, speculative_config=speculation, block_size=4)
    prompt = block_drafters.PROMPTS["base"][:7]

    def guesses():
        inside(llm).drafts.clear()
        llm.generate([prompt], sampled())
        calls = (pair for call in inside(llm).drafts for pair in call)
        return sorted((item.metadata.sample_index, item.metadata.output_position, ids) for item, ids in calls if ids)

    shared = guesses()
    assert llm.stats().num_computed_prompt_tokens == len(prompt) + 7
    with mock.patch.object(BlockTable, "_max_cached", return_value=0):
        assert shared and guesses() == shared


def test_copies_of_a_prompt_in_one_call_share_its_whole_blocks(engine, target):
    outputs = engine(target).generate([PROMPTS[2]] * 4, sampled(n=1))
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 32, 32]
    assert answers(outputs) == answers(outputs[:1]) * 4
