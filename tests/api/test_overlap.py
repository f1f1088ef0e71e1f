"""Drafting during verification changes no text."""

import pytest

from outrider import LoRARequest, SamplingParams
from support import reference
from support.local import drafted_by, greedy, inside, tokens
from support.speculators import save_eagle, save_mlp
from support.zoo import prompt_ids

PROMPT = prompt_ids(21)


def test_a_lone_request_spares_the_drafts_call_when_all_was_accepted(engine, target):
    llm = engine(target, speculative_config=drafted_by(target, 3, overlap=True))
    [output] = llm.generate([PROMPT], greedy(25))
    assert tokens([output]) == [reference.greedy(target, PROMPT, 25)]
    assert inside(llm).proposal_lengths() == [3] * 6 and output.metrics.speculation.acceptance_rate == 1
    # The first call read the prompt, and only the second held a step up. The rest guessed a bonus token too.
    assert [len(guesses) for [(_, guesses)] in inside(llm).drafts] == [0, 3, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(
    "params", [greedy(60), SamplingParams(seed=3, max_tokens=60, ignore_eos=True, presence_penalty=1)]
)
def test_an_async_draft_changes_neither_the_text_nor_the_proposals(engine, zoo, target, params):
    llms = [engine(target, speculative_config=drafted_by(zoo.blurred(target), 2, overlap=o)) for o in (True, False)]
    overlapped, serial = (llm.generate([PROMPT], params) for llm in llms)
    assert tokens(overlapped) == tokens(serial)
    overlapped, serial = ([item.chunk.token_ids for [(item, _)] in inside(llm).steps] for llm in llms)
    assert overlapped == serial
    num_before_a_step = sum(item.max_tokens == 2 for [(item, _)] in inside(llms[0]).drafts)
    assert 3 < num_before_a_step < len(serial) - 3  # Some async drafts applied, and some did not.


def test_the_adaptive_policy_gives_an_async_draft_an_early_exit(engine, zoo, target):
    llm = engine(target, speculative_config={"model": str(zoo.blurred(target, 0.003)), "overlap": True})
    assert tokens(llm.generate([PROMPT], greedy(60))) == [reference.greedy(target, PROMPT, 60)]
    drafted = [guesses for [(item, guesses)] in inside(llm).drafts if item.early_exit and item.early_exit.num_skipped]
    assert len(drafted) > 5 and min(map(len, drafted)) >= 2
    assert llm.stats().speculation.of_source("draft_model").num_accepted_tokens > 15


@pytest.mark.parametrize("method", ["draft_model", "mlp_speculator", "eagle3"])
def test_microbatches_keep_the_text_through_chunks_adapters_and_preemption(engine, zoo, target, tmp_path, method):
    draft = {"draft_model": lambda *_: zoo.blurred(target), "mlp_speculator": save_mlp, "eagle3": save_eagle}[method]
    options = {"enable_lora": True, "num_gpu_blocks_override": 14, "max_model_len": 96, "max_num_batched_tokens": 32}
    prompts = [prompt_ids(5 + 7 * number) for number in range(6)]
    loras = [None, LoRARequest("a", 1, zoo.adapter(target))] * 3
    params = SamplingParams(temperature=0.5, seed=1, max_tokens=40, ignore_eos=True, allowed_token_ids=[10, 11, 12])
    llm = engine(
        target, speculative_config=drafted_by(draft(tmp_path, target), 2, method=method, overlap=True), **options
    )
    plain = engine(target, speculative_config={"method": "none"}, **options)
    assert tokens(llm.generate(prompts, params, lora_request=loras)) == tokens(
        plain.generate(prompts, params, lora_request=loras)
    )
    stats = llm.stats()
    assert stats.num_preemptions > 0 and stats.speculation.num_accepted_tokens > 10
    widest, plain_widest = (max(map(len, inside(own).steps)) for own in (llm, plain))
    assert widest < plain_widest
