"""Hints spare a draft model passes, and never change its guesses."""

import pytest

from outrider import ModelError, SamplingParams
from outrider.core.messages import Chunk, DraftBatch, DraftItem, Sampling, SamplingMetadata, StepTag
from outrider.model.drafts.hints import CONFIG_KEY, Hinter, common_phrases
from support import reference
from support.local import drafted_by, greedy, inside, tokens
from support.zoo import edit_json, prompt_ids

LENGTH = 8


def with_phrases(zoo, folder, phrases, version=1):
    copy = zoo.copy(folder)
    edit_json(copy / "config.json", **{CONFIG_KEY: {"version": version, "phrases": phrases}})
    return copy


def phrases_of(text):
    return [list(text[start : start + 3]) for start in range(len(text) - 2)]


def propose(llm, prompts, sampling, has_hints):
    items = []
    for index, prompt in enumerate(map(tuple, prompts)):
        chunk = Chunk(prompt, 0, (2 * index, 2 * index + 1))
        metadata = SamplingMetadata(sampling, 0, 0, prompt)
        items.append(DraftItem(chunk, LENGTH, metadata=metadata, recent_ids=prompt if has_hints else ()))
    return inside(llm).draft.propose(DraftBatch(StepTag(0, 0), tuple(items)))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.0, seed=3, repetition_penalty=1.5)])
def test_right_and_wrong_hints_leave_the_guesses_and_their_confidences_as_they_are(engine, zoo, target, sampling):
    prompts = [prompt_ids(9, seed) for seed in (1, 2)]
    plain = propose(engine(target, speculative_config=drafted_by(target, LENGTH)), prompts, sampling, False)
    texts = [[*prompt[-2:], *output.token_ids] for prompt, output in zip(prompts, plain.drafts, strict=True)]
    phrases = phrases_of(texts[0]) + phrases_of(texts[1])
    phrases[LENGTH + 1][-1] ^= 1  # The second text's second hint is wrong.
    llm = engine(target, speculative_config=drafted_by(with_phrases(zoo, target, phrases), LENGTH))

    alone = propose(llm, prompts[:1], sampling, True)
    assert alone.drafts == plain.drafts[:1] and alone.num_spared_passes == LENGTH - 2
    together = propose(llm, prompts, sampling, True)
    assert together.drafts == plain.drafts and 0 < together.num_spared_passes < alone.num_spared_passes
    assert plain.num_spared_passes == 0


@pytest.mark.parametrize("family", ["llama", *(pytest.param(f, marks=pytest.mark.slow) for f in ("gemma3", "qwen3.5"))])
def test_the_policy_gives_hints_and_the_drafts_cache_stays_right(engine, zoo, family):
    model = zoo.model(family)
    prompt = prompt_ids(9)
    expected = reference.greedy(model, prompt, 60)
    phrases = phrases_of(expected)
    for phrase in phrases[::3]:
        phrase[-1] = 7
    speculation = {"model": with_phrases(zoo, model, phrases), "method": "draft_model", "quantization": "none"}
    llm = engine(model, speculative_config=speculation, block_size=4)
    assert tokens(llm.generate([prompt], greedy(60))) == [expected]
    stats = llm.stats().speculation
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 10  # The draft is the target itself.
    has_hints = any(item.recent_ids for call in inside(llm).drafts for item, _ in call)
    assert has_hints == (family != "qwen3.5")


def test_a_large_batch_gets_no_hints(engine, target):
    llm = engine(target, speculative_config={"model": target, "method": "draft_model"})
    inside(llm).clock.row_s = 0.0
    llm.generate([prompt_ids(9, seed) for seed in range(6)], SamplingParams(max_tokens=40, ignore_eos=True))
    large = [call for call in inside(llm).drafts if sum(item.max_tokens > 1 for item, _ in call) > 4]
    assert large and not any(item.recent_ids for call in large for item, _ in call)


def test_the_longest_match_gives_the_hint_and_the_texts_own_wins_a_tie():
    hinter = Hinter(((1, 2, 3), (2, 9), (3, 4)))
    assert hinter.worth_reading(hinter.hints([2, 5, 1, 2], 4)) == (3, 4)
    assert hinter.worth_reading(hinter.hints([2, 5, 6, 2], 3)) == (5, 6, 2)
    assert hinter.worth_reading(hinter.hints([6, 2], 4)) == (9,)
    assert hinter.hints([1, 2], 0) == ()


def test_a_kind_of_hint_that_is_seldom_right_is_not_read_until_it_is_right_again():
    hinter = Hinter(())
    short = hinter.hints([2, 5, 6, 2], 1)
    long = hinter.hints([1, 2, 5, 1, 2], 1)
    for _ in range(50):
        hinter.record(short, [7])
    assert hinter.worth_reading(short) == () and hinter.worth_reading(long) == (5,)
    for _ in range(5):
        hinter.record(short, [5])
    assert hinter.worth_reading(short) == (5,)


def test_only_phrases_of_several_answers_are_kept():
    answers = [[1, 2, 3]] * 3 + [[1, 2, 4]] * 2 + [[8, 9] * 10]
    assert sorted(common_phrases(answers).phrases) == [[1, 2], [1, 2, 3], [2, 3]]


@pytest.mark.parametrize(("phrases", "version"), [([[1, -2]], 1), ([[1]], 1), ([], 2)])
def test_unreadable_phrases_are_refused(engine, zoo, target, phrases, version):
    with pytest.raises(ModelError, match=CONFIG_KEY):
        engine(target, speculative_config={"model": with_phrases(zoo, target, phrases, version)})
