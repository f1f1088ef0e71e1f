"""Predictions, the memory across requests, and proposers together."""

import pytest

from outrider import LoRARequest, RequestError, SamplingParams
from support import reference
from support.local import drafted_by, greedy, inside, ngram, tokens
from support.speculators import save_eagle, save_mlp
from support.zoo import prompt_ids, words

PROMPT = prompt_ids(9)
WORDS_ONLY = {"logit_bias": {0: -100, 1: -100, 2: -100}}
NO_MATCH = ngram(8, 100, 100)  # This never matches, so the prediction is the only source.
SUFFIX = {"method": "suffix", "adaptive": False, "num_speculative_tokens": 4}


def answer(llm, count, prompt=PROMPT, lora=None, **settings):
    [output] = llm.generate([prompt], greedy(count, **WORDS_ONLY, **settings), lora_request=lora, use_tqdm=False)
    return output.outputs[0].token_ids, output.metrics.speculation


@pytest.mark.parametrize(
    ("edit", "lost"),
    [
        (lambda text: text, 0),
        (lambda text: [*text[:40], 7, 7, 7, *text[43:]], 6),
        (lambda text: [*text[:40], *prompt_ids(30), *text[40:]], 3),
        (lambda text: text[:40] + text[50:], 13),
        (lambda text: text[60:] + text[:60], 6),
        (lambda text: text[5:], 8),
    ],
    ids=["right", "replaced", "longer", "shorter", "swapped", "late"],
)
def test_a_prediction_finds_its_place_again_after_an_edit(engine, target, edit, lost):
    llm = engine(target, speculative_config=NO_MATCH)
    text, _ = answer(llm, 100)
    again, speculation = answer(llm, 100, prediction=words(edit(text)))
    assert again == text
    # Of the 99 tokens after the first, the target adds one in nine itself.
    assert 88 - lost <= speculation.of_source("prediction").num_accepted_tokens == speculation.num_accepted_tokens <= 88


@pytest.mark.parametrize(
    "prediction",
    ["", "w7 " * 10**6, "unknown \ud800", {"type": "content", "content": []}],
    ids=["empty", "huge", "wrong", "no parts"],
)
def test_an_empty_huge_or_wrong_prediction_changes_no_text(engine, target, prediction):
    [output] = engine(target).generate([PROMPT], greedy(20, prediction=prediction))
    assert tokens([output]) == [reference.greedy(target, PROMPT, 20)]


@pytest.mark.parametrize("prediction", [5, {"content": "w5"}, {"type": "content", "content": [{"type": "image"}]}])
def test_a_prediction_of_another_shape_is_refused(prediction):
    with pytest.raises(RequestError, match="prediction must be a string, or"):
        SamplingParams(prediction=prediction)


def test_a_stop_ends_the_count_of_predicted_tokens_and_the_method_none_ignores_them(engine, target):
    llm = engine(target, speculative_config=NO_MATCH)
    text, _ = answer(llm, 20)
    cut, speculation = answer(llm, 20, prediction=words(text), stop=[words(text[2:4])])
    assert cut == text[:4] and speculation.of_source("prediction").num_accepted_tokens == 3
    plain = engine(target, speculative_config={"method": "none", "suffix_memory": True})
    assert [answer(plain, 20, prediction=words(text))[1].num_drafts for _ in range(2)] == [0, 0]


def test_the_memory_is_kept_apart_by_salt_and_by_adapter_weights(engine, zoo, target):
    llm = engine(target, enable_lora=True, speculative_config=SUFFIX)
    first, renamed = (LoRARequest(name, 1, zoo.adapter(target)) for name in ("first", "renamed"))
    replaced = LoRARequest("first", 1, zoo.adapter(target, seed=1))

    def accepted(salt=None, lora=None):
        _, speculation = answer(llm, 31, {"prompt_token_ids": PROMPT, "cache_salt": salt}, lora)
        return speculation.of_source("suffix").num_accepted_tokens if speculation.num_drafts else None

    owners = [(None, None), ("a", None), ("b", None), (None, first), ("a", first)]
    assert [accepted(*owner) for owner in owners] == [None] * 5
    assert [accepted(*owner) for owner in owners] == [24] * 5
    assert (accepted(lora=renamed), accepted(lora=replaced)) == (24, None)
    assert llm.stats().speculation_by_adapter.keys() == {"", "first", "renamed"}


def test_a_failed_request_does_not_take_an_answers_place_in_the_memory(engine, target):
    llm = engine(target, speculative_config=SUFFIX | {"suffix_decoding_max_cached_requests": 1})
    answer(llm, 31)
    with pytest.raises(RequestError, match="no token can be chosen"):
        llm.generate([PROMPT], greedy(4, allowed_token_ids=[7], bad_words=["w7"]))
    assert llm.stats().num_prompt_tokens == 2 * len(PROMPT)  # It did reach the target.
    assert answer(llm, 31)[1].of_source("suffix").num_accepted_tokens == 24


@pytest.mark.parametrize(
    ("config", "sources"),
    [
        (None, {"ngram"}),
        ({"suffix_memory": True}, {"ngram", "suffix"}),
        ({"method": "suffix"}, {"suffix"}),
        ({"model": True}, {"ngram", "draft_model"}),
        ({"model": True, "method": "draft_model"}, {"draft_model"}),
        ({"model": True, "adaptive": False}, {"draft_model"}),
        ({"model": True, "method": "draft_model", "suffix_memory": True}, {"draft_model", "suffix"}),
    ],
)
def test_a_named_method_runs_alone_and_memory_is_opt_in(engine, zoo, target, config, sources):
    draft = {"model": str(zoo.blurred(target))} if config and "model" in config else {}
    llm = engine(target, speculative_config=config and config | draft)
    for _ in range(2):
        llm.generate([PROMPT], greedy(60, allowed_token_ids=list(range(10, 30))))
    by_source = llm.stats().speculation.by_source
    assert by_source.keys() == sources and all(own.num_accepted_tokens for own in by_source.values())


def test_seeded_text_is_the_same_under_every_mix_of_proposers(engine, zoo, target, tmp_path):
    prompts = [prompt_ids(5 + 6 * i, i) for i in range(6)]
    loras = [None, LoRARequest("a", 1, zoo.adapter(target)), LoRARequest("b", 2, zoo.adapter(target, seed=1))] * 2
    # Only four tokens are allowed, so that random speculators and lookups are often right.
    shared = {"max_tokens": 40, "allowed_token_ids": [10, 11, 12, 13], "frequency_penalty": 0.2, "logprobs": 1}

    def run(llm, predictions):
        params = [
            SamplingParams(seed=i, prediction=prediction, num_speculative_tokens=[None, 0, 2][i // 2 % 3], **shared)
            for i, prediction in enumerate(predictions)
        ]
        outputs = [output.outputs[0] for output in llm.generate(prompts, params, lora_request=loras, use_tqdm=False)]
        return [(output.text, output.logprobs) for output in outputs]

    options = {"enable_lora": True, "max_loras": 2}
    expected = run(engine(target, speculative_config={"method": "none"}, **options), [None] * 6)
    predictions = [text[:40] + text[60:] if i % 2 else None for i, (text, _) in enumerate(expected)]
    drafts = {
        "draft_model": zoo.blurred(target),
        "mlp_speculator": save_mlp(tmp_path / "mlp", target),
        "eagle3": save_eagle(tmp_path / "eagle", target),
    }
    tight = {"block_size": 4, "num_gpu_blocks_override": 30, "max_num_batched_tokens": 24}
    for method, folder in drafts.items():
        fixed = drafted_by(folder, 3, method=method, suffix_memory=True)
        for config, limits in [({"model": str(folder), "suffix_memory": True}, {}), (fixed, tight)]:
            llm = engine(target, speculative_config=config, **options, **limits)
            inside(llm).clock.row_s = inside(llm).clock.draft_row_s = 0.0002  # Rows are cheap, as on a GPU.
            assert run(llm, predictions) == run(llm, [None] * 6) == expected, config
            stats = llm.stats()
            assert all(stats.speculation.of_source(s).num_accepted_tokens for s in (method, "suffix", "prediction"))
            assert bool(stats.num_preemptions) == bool(limits)
