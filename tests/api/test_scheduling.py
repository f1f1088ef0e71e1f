"""Small pools, preemption and the prefix cache, on real models."""

import pytest

from outrider import ConfigError
from support import reference
from support.local import drafted_by, greedy, inside, tokens
from support.zoo import prompt_ids


def test_a_pool_smaller_than_the_stated_context_is_refused(engine, target):
    with pytest.raises(ConfigError, match="4 blocks hold 64 tokens, but max_model_len is 128"):
        engine(target, max_model_len=128, num_gpu_blocks_override=4)


def test_otherwise_the_context_is_what_the_pool_holds(engine, target, caplog):
    llm = engine(target, num_gpu_blocks_override=4, speculative_config=drafted_by(target, 8))
    assert llm.info.max_model_len == 64 and "max_model_len is 64" in caplog.text
    prompts = [prompt_ids(length) for length in (80, 5, 60, 58)]
    too_long, short, cut, tight = llm.generate(prompts, [greedy(n) for n in (4, 4, 20, 6)])
    assert "80 tokens" in too_long.error and "max_model_len=64" in too_long.error
    assert tokens([short, cut, tight]) == [
        reference.greedy(target, p, n) for p, n in zip(prompts[1:], (4, 4, 6), strict=True)
    ]
    assert cut.outputs[0].finish_reason == "length"
    assert tight.metrics.speculation.num_draft_tokens == 4


def test_both_pools_come_from_one_budget(engine, zoo, target):
    # The factors are keys and values, layers, heads, head size and bytes.
    per_token = {"target": 2 * 2 * 2 * 16 * 4, "draft": 2 * 1 * 2 * 8 * 4}
    budget = 96 * sum(per_token.values())
    llm = engine(target, kv_cache_memory_bytes=budget, speculative_config=drafted_by(zoo.small_draft(), 2))
    decoders = [*inside(llm).ranks.decoders, inside(llm).draft.model.decoder]
    assert sum(cache.nbytes for decoder in decoders for cache in decoder.caches) == budget
    assert llm.info.max_model_len == 96


def test_preemption_loses_and_doubles_nothing(engine, zoo, target):
    llm = engine(target, block_size=8, num_gpu_blocks_override=9, speculative_config=drafted_by(zoo.blurred(target), 3))
    scheduler, outstanding = inside(llm).engine.scheduler, []

    async def preempt_with_a_proposal_outstanding(batch):
        if len(inside(llm).drafts) % 9 == 0 and any(item.max_tokens for item in batch.items):
            outstanding.append(
                next(s for s in scheduler._running if s.in_flight is not None and s.is_decoding and s.max_proposal)
            )
            scheduler.preempt(outstanding[-1])

    def frequency(logits, output):
        for token in output:
            logits[token] -= 1.0

    inside(llm).after_propose = preempt_with_a_proposal_outstanding
    prompts = [prompt_ids(9, seed) for seed in range(4)]
    outputs = llm.generate(prompts, [greedy(40)] * 3 + [greedy(40, frequency_penalty=1.0)])
    adjustments = [None, None, None, frequency]
    assert tokens(outputs) == [
        reference.greedy(target, p, 40, adjust=a) for p, a in zip(prompts, adjustments, strict=True)
    ]
    stats = llm.stats()
    assert outstanding and stats.num_preemptions >= len(outstanding) + 3
    assert (stats.num_prompt_tokens, stats.num_generation_tokens, stats.kv_cache_usage) == (36, 160, 0)


def test_a_later_turn_reuses_prompt_and_answer_but_not_across_salts(engine, target):
    llm, prompt = engine(target, speculative_config=drafted_by(target, 3)), prompt_ids(20)
    [answer] = tokens(llm.generate({"prompt_token_ids": prompt, "cache_salt": "mine"}, greedy(30)))
    longer = prompt + answer + prompt_ids(4)
    for salt, cached in (("mine", 48), ("theirs", 0), (None, 0)):
        inside(llm).drafts.clear()
        [output] = llm.generate({"prompt_token_ids": longer, "cache_salt": salt}, greedy(8))
        assert tokens([output]) == [reference.greedy(target, longer, 8)]
        assert output.num_cached_tokens == cached
        # The draft never reads the last tokens of an answer, so its own hit is a block shorter.
        assert inside(llm).drafts[0][0][0].chunk.start == max(0, cached - 16)
    assert llm.stats().prefix_cache_hits == 48


def test_a_long_prompt_is_chunked_while_others_decode(engine, target):
    llm = engine(target, max_num_batched_tokens=16, speculative_config=drafted_by(target, 3))
    llm.generate([prompt_ids(4), prompt_ids(100)], greedy(40))
    steps = [[item for item, _ in step] for step in inside(llm).steps]
    assert max(sum(len(item.chunk.token_ids) for item in step) for step in steps) == 16
    assert sum(len(step) == 2 and step[0].num_proposed == 3 and step[1].metadata is None for step in steps) >= 5


def test_a_lower_priority_number_goes_first(engine, target):
    llm, prompts = engine(target, max_num_seqs=1), [prompt_ids(length) for length in (4, 5, 6)]
    llm.generate(prompts, greedy(1), priority=[1, 2, -1])
    assert [len(step[0][0].chunk.token_ids) for step in inside(llm).steps] == [6, 4, 5]
