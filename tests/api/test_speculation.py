"""A broken proposer still gives the right text, so these look at the proposals too."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from outrider import ConfigError, ModelError, SamplingParams
from support import reference
from support.local import drafted_by, greedy, inside, tokens
from support.zoo import load, prompt_ids, save_tokenizer


def test_a_request_that_outgrows_the_draft_goes_on_without_it(engine, zoo):
    model, draft = zoo.model(max_position_embeddings=128), zoo.model(max_position_embeddings=32)
    llm = engine(model, speculative_config=drafted_by(draft, 4))
    prompts = [prompt_ids(length) for length in (8, 28, 60)]
    outputs = llm.generate(prompts, greedy(20))
    assert tokens(outputs) == [reference.greedy(model, prompt, 20) for prompt in prompts]
    assert [output.metrics.speculation.num_draft_tokens for output in outputs] == [15, 3, 0]
    reach = [i.chunk.start + len(i.chunk.token_ids) + len(p) for call in inside(llm).drafts for i, p in call]
    assert max(reach) == 32


@pytest.mark.parametrize(("length", "limit"), [(33, "the draft's limit, 32"), (30, "the target's max_model_len, 24")])
def test_a_draft_length_above_either_limit_is_refused(engine, zoo, target, length, limit):
    config = drafted_by(zoo.model(max_position_embeddings=32), 4, max_model_len=length)
    with pytest.raises(ConfigError, match=f"max_model_len={length} is above {limit}"):
        engine(target, max_model_len=24 if length == 30 else 64, speculative_config=config)


@pytest.mark.parametrize("situation", ["cold", "cached", "preempted"])
def test_text_ends_exactly_at_the_context_limit(engine, target, situation):
    llm = engine(target, max_model_len=64, block_size=8, speculative_config=drafted_by(target, 4))
    scheduler = inside(llm).engine.scheduler
    preempted = set()

    async def preempt_once(_):
        for sequence in list(scheduler._running):
            if sequence.num_output and sequence not in preempted:
                preempted.add(sequence)
                scheduler.preempt(sequence)

    if situation == "preempted":
        inside(llm).before_verify = preempt_once
    for length in range(56, 64):
        for max_tokens in (None, 64 - length):
            prompt = {"prompt_token_ids": prompt_ids(length), "cache_salt": f"{length} {max_tokens}"}
            if situation == "cached":
                llm.generate(prompt, greedy(1))
            [output] = llm.generate(prompt, greedy(max_tokens))
            assert tokens([output]) == [reference.greedy(target, prompt_ids(length), 64 - length)]
            assert output.outputs[0].finish_reason == "length"
            assert output.num_cached_tokens == ((length - 1) // 8 * 8 if situation == "cached" else 0)
    assert llm.stats().speculation.acceptance_rate == 1
    assert llm.stats().num_preemptions == (14 if situation == "preempted" else 0)


@pytest.mark.parametrize(("draft_size", "target_size"), [(256, 288), (288, 256)])
def test_padded_tables_of_different_sizes(engine, zoo, tmp_path, draft_size, target_size):
    models = {288: zoo.model(vocab_size=288, tokenizer_size=250), 256: tmp_path}
    trimmed = load(models[288])
    trimmed.resize_token_embeddings(256)
    trimmed.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, 250)

    llm = engine(models[target_size], speculative_config=drafted_by(models[draft_size], 3))
    prompts = [prompt_ids(6, seed) for seed in range(4)]
    outputs = tokens(llm.generate(prompts, greedy(30, logit_bias={target_size - 1: 0.0})))
    assert outputs == [reference.greedy(models[target_size], prompt, 30) for prompt in prompts]
    assert (max(map(max, outputs)) >= 256) == (target_size == 288)  # The target is never restricted.
    assert max(token for call in inside(llm).drafts for _, proposal in call for token in proposal) < 256
    assert llm.stats().speculation.acceptance_rate > 0.1


def test_a_draft_with_another_tokenizer_is_refused(engine, zoo, target):
    draft = zoo.copy(target)
    save_tokenizer(draft, 256, swap=(10, 20))
    with pytest.raises(ModelError, match=r"another tokenizer.*10, which is 'w20' in the draft and 'w10'"):
        engine(target, speculative_config=drafted_by(draft, 3))


def test_a_perfect_draft_stays_perfect_from_the_prefix_cache(engine, target):
    llm = engine(target, speculative_config=drafted_by(target, 4))
    for cached in (0, 48):
        inside(llm).drafts.clear()
        [output] = llm.generate([prompt_ids(50)], greedy(100))
        assert output.num_cached_tokens == cached
        assert inside(llm).drafts[0][0][0].chunk.start == cached
        assert output.metrics.speculation.acceptance_rate == 1
        assert output.metrics.speculation.num_draft_tokens == 79


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 11, "block_size": 4}])
def test_each_proposal_is_what_a_fresh_draft_would_propose(engine, zoo, target, options):
    draft, prompt = zoo.blurred(target), prompt_ids(30)
    llm = engine(target, speculative_config=drafted_by(draft, 3), **options)
    [output] = tokens(llm.generate([prompt], greedy(100)))
    accepted = set()
    for [(item, verdict)] in inside(llm).steps:
        if item.num_proposed:
            text = (prompt + output)[: item.chunk.start + 1]
            assert list(item.chunk.token_ids[1:]) == reference.greedy(draft, text, item.num_proposed)
            accepted.add(len(verdict.token_ids) - 1)
    assert accepted == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("settings", "draft_method"),
    [
        ({}, "probabilistic"),
        pytest.param({"top_k": 3}, "probabilistic", marks=pytest.mark.slow),
        pytest.param({"top_p": 0.7}, "probabilistic", marks=pytest.mark.slow),
        pytest.param({}, "greedy", marks=pytest.mark.slow),
    ],
)
def test_a_drafted_position_follows_the_targets_distribution(engine, zoo, settings, draft_method):
    model, draft = zoo.model(vocab_size=8, initializer_range=0.12), zoo.small_draft(vocab_size=8)
    prompt, count = [3, 4, 5], 3000

    def distribution(folder, token_ids):
        probabilities = reference.logits(folder, token_ids)[-1].double().softmax(0)
        ordered, order = probabilities.sort(descending=True)
        dropped = (torch.arange(8) >= settings.get("top_k", 8)) | (
            ordered.cumsum(0) - ordered >= settings.get("top_p", 2)
        )
        probabilities[order[dropped]] = 0
        return probabilities / probabilities.sum()

    def second_token(folder):
        return sum(p * distribution(folder, [*prompt, first]) for first, p in enumerate(distribution(model, prompt)))

    expected = second_token(model)
    assert (expected - second_token(draft)).abs().sum() > 0.3

    llm = engine(model, max_num_seqs=128, speculative_config=drafted_by(draft, 1, draft_sample_method=draft_method))
    params = [SamplingParams(seed=seed, max_tokens=3, ignore_eos=True, **settings) for seed in range(count)]
    outputs = llm.generate([prompt] * count, params, use_tqdm=False)
    assert all(output.metrics.speculation.num_drafts == 1 for output in outputs)
    counts = Counter(token_ids[1] for token_ids in tokens(outputs))
    possible = expected.nonzero()[:, 0].tolist()
    assert set(counts) <= set(possible)
    assert chisquare([counts[token] for token in possible], expected[possible] * count).pvalue > 0.001


def test_an_adaptive_draft_stops_when_it_is_unsure(engine, zoo):
    model = zoo.model(initializer_range=0.5)
    llm = engine(model, speculative_config=drafted_by(model, 8, adaptive=True))
    llm.generate([prompt_ids(9)], greedy(100))
    lengths = inside(llm).proposal_lengths()
    assert len(set(lengths)) > 2 and max(lengths) <= 8
    assert llm.stats().speculation.acceptance_rate == 1


def test_an_adaptive_draft_does_not_guess_past_the_end(engine, zoo):
    model, prompt = zoo.model(initializer_range=0.5), prompt_ids(9)
    text = reference.greedy(model, prompt, 20)
    llm = engine(model, speculative_config=drafted_by(model, 8, adaptive=True))
    for stop in set(text[1:]):
        [output] = llm.generate([prompt], greedy(100, stop_token_ids=[stop]))
        assert tokens([output]) == [text[: text.index(stop) + 1]]
    assert llm.stats().speculation.system_efficiency == 1


def test_an_int8_draft_mostly_agrees_with_itself_unquantized(engine, target):
    llm = engine(target, speculative_config=drafted_by(target, 1, quantization="int8"))
    llm.generate([prompt_ids(9, seed) for seed in range(8)], greedy(60))
    assert 0.8 < llm.stats().speculation.acceptance_rate < 1


def test_ranks_that_disagree_obey_rank_0(engine, zoo, tmp_path):
    # Token 200, which rank 1 scores, ties exactly with token 100, which rank 0 scores.
    model = load(zoo.model())
    model.lm_head.weight.data[200] = model.lm_head.weight.data[100]
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, 256)
    llm = engine(tmp_path, tensor_parallel_size=2, speculative_config=drafted_by(tmp_path, 3))
    tied = {"allowed_token_ids": [100, 200], "logprobs": 0}
    params = [greedy(24, **tied), SamplingParams(seed=1, max_tokens=24, **tied)]
    assert set(tokens(llm.generate([prompt_ids(9)], params[0]))[0]) == {100}

    inside(llm).ranks.decoders[1]._final_norm._weights *= 1.001
    outputs = llm.generate([prompt_ids(9)] * 2, params)
    assert [len(token_ids) for token_ids in tokens(outputs)] == [24, 24]
    assert set(tokens(outputs)[0]) == {100, 200}  # Rank 1's changed norm did decide ties.
    assert 0 < outputs[0].metrics.speculation.acceptance_rate < 1
    assert tokens(outputs) == tokens([llm.generate([prompt_ids(9)], p)[0] for p in params])
