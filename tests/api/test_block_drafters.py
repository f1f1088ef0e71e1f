"""DFlash, DFlash2 and DSpark through the engine, against what their makers' code guessed with the same checkpoints."""

import random

import pytest
import torch
from safetensors.torch import load_file

from outrider import LLM, ConfigError, LoRARequest, ModelError, SamplingParams
from outrider.core.messages import SHARED_DRAFT
from outrider.model import draft_chain
from support import block_drafters, compressed, reference
from support.block_drafters import (
    ADAPTER,
    ANSWER_LENGTH,
    FOLDER,
    METHODS,
    NUM_GUESSES,
    PROMPTS,
    TARGET,
    edited,
    in_deepspec_layout,
    recorded,
    sentence,
)
from support.local import greedy, inside, tokens
from support.twins import edit_tensors
from support.zoo import edit_json

slow = pytest.mark.slow
LORAS = {"base": None, "adapted": LoRARequest("adapted", 1, str(ADAPTER))}
SENTENCES = [sentence(length, random.Random(length)) for length in range(7, 13)]


def speculating(folder, **settings):
    return {"model": str(folder), "adaptive": False, "quantization": "none", **settings}


@pytest.fixture
def slots(monkeypatch):
    """Lists each slot that the draft samples, as its item, its depth, its logits and its chain."""
    seen = []
    choose = draft_chain.choose

    def listing(chains, logits, kernels):
        seen.extend((c.item, len(c.token_ids), row.clone(), c) for c, row in zip(chains, logits, strict=True))
        return choose(chains, logits, kernels)

    monkeypatch.setattr(draft_chain, "choose", listing)
    return seen


def place_of(item):
    """Returns an item's prompt, which its length shows, and the index of its anchor in the answer."""
    position = item.metadata.output_position
    length = item.chunk.start + len(item.chunk.token_ids) + 1 - position
    [case] = [case for case, prompt in PROMPTS.items() if len(prompt) == length]
    return case, position - 1


def assert_makers_logits(slots, name):
    for item, depth, logits, _ in slots:
        case, anchor = place_of(item)
        wanted = recorded(name)[f"{case}.logprobs"][anchor, depth]
        torch.testing.assert_close(logits.log_softmax(0), wanted, atol=2e-3, rtol=0)


def check_against_maker(llm, slots, name, cases=tuple(PROMPTS), **settings):
    """Generates, and compares the draft's distribution at every slot of every block with the maker's."""
    expected = recorded(name)
    if "adapted" in cases:  # The requests start in the same step only if the adapter is in its slot already.
        llm.generate([[3]], greedy(1), lora_request=LORAS["adapted"])
    slots.clear()
    params = greedy(ANSWER_LENGTH, **settings)
    outputs = llm.generate([PROMPTS[case] for case in cases], params, lora_request=[LORAS[case] for case in cases])
    assert tokens(outputs) == [expected[f"{case}.answer"].tolist() for case in cases]
    assert_makers_logits(slots, name)
    assert {place_of(item)[0] for item, *_ in slots} == set(cases)
    return outputs


def acceptance_by_depth(llm, params):
    """Returns, for each depth, the share of whole proposals that were accepted that far."""
    inside(llm).steps.clear()
    llm.generate(SENTENCES, params)
    verified = [pair for step in inside(llm).steps for pair in step if pair[0].num_proposed == NUM_GUESSES]
    accepted = [len(verdict.token_ids) - 1 for _, verdict in verified]
    return [sum(count > depth for count in accepted) / len(accepted) for depth in range(NUM_GUESSES)]


@pytest.mark.parametrize("name", METHODS)
def test_a_trained_drafter_has_its_makers_logits_and_is_accepted_at_every_depth(engine, slots, name):
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name, method=METHODS[name]), enable_lora=True)
    check_against_maker(llm, slots, name)
    assert {depth for _, depth, *_ in slots} == set(range(NUM_GUESSES))
    # Chance is 1 in 30, and no word follows itself, so a guess for a shifted position is never right.
    assert min(acceptance_by_depth(llm, greedy(12))) > 0.8
    assert set(llm.stats().speculation.by_source) == {METHODS[name]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zlab-dflash-sliding", {"tensor_parallel_size": 2}),
        ("zlab-dflash2", {"max_num_batched_tokens": 7, "max_num_seqs": 2, "block_size": 2}),
        pytest.param("speculators-dflash", {"tensor_parallel_size": 2, "block_size": 4}, marks=slow),
        pytest.param("speculators-dspark-rnn", {"tensor_parallel_size": 4, "block_size": 1}, marks=slow),
    ],
)
def test_the_logits_hold_over_ranks_chunks_and_prefix_hits(engine, slots, name, options):
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name), enable_lora=True, **{"block_size": 4} | options)
    assert [output.num_cached_tokens for output in check_against_maker(llm, slots, name)] == [0, 0]
    assert min(output.num_cached_tokens for output in check_against_maker(llm, slots, name)) >= 8


@pytest.mark.parametrize("name", ["zlab-dflash2", pytest.param("speculators-dspark-rnn", marks=slow)])
def test_the_logits_have_the_same_bits_alone_in_a_batch_and_for_fewer_guesses(engine, slots, name):
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name), enable_lora=True)

    def bits(*cases, **settings):
        check_against_maker(llm, slots, name, cases, **settings)
        return {(*place_of(item), depth): logits for item, depth, logits, _ in slots}

    together = bits("base", "adapted")
    alone = bits("base") | bits("adapted")
    assert together.keys() == alone.keys()
    fewer = bits("base", num_speculative_tokens=1)
    assert {depth for *_, depth in fewer} == {0}
    for other in (alone, fewer):
        shared = together.keys() & other.keys()
        assert shared and all(torch.equal(together[place], other[place]) for place in shared)


def test_a_full_pool_costs_guesses_but_never_changes_them(engine, slots):
    name = "speculators-dspark"
    options = {"block_size": 2, "num_gpu_blocks_override": 18, "max_model_len": 28, "enable_lora": True}
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name), **options)
    check_against_maker(llm, slots, name)
    assert llm.stats().num_preemptions > 0
    for item, *_ in slots:  # The whole block lies in the sequence's own cache blocks, and within the context.
        assert item.chunk.start + len(item.chunk.token_ids) + 4 <= min(28, 2 * len(item.chunk.block_table))


@pytest.mark.parametrize("name", ["speculators-dspark-rnn", pytest.param("speculators-dspark-gated", marks=slow)])
def test_deepspecs_layout_gives_the_logits_of_the_same_weights_in_the_speculators_layout(engine, slots, tmp_path, name):
    folder = in_deepspec_layout(name, tmp_path, **({"dspark_bonus_anchor": True} if "gated" in name else {}))
    llm = engine(TARGET, speculative_config=speculating(folder, method="dspark"), enable_lora=True)
    check_against_maker(llm, slots, name)


@slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_text"])
def test_deepspecs_layers_are_qwen3s_whichever_targets_config_it_copied(engine, slots, tmp_path, model_type):
    name = "speculators-dspark-rnn"
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]}
    folder = in_deepspec_layout(name, tmp_path, model_type=model_type, rope_parameters=rope, partial_rotary_factor=0.5)
    check_against_maker(engine(TARGET, speculative_config=speculating(folder)), slots, name, ["base"])


@slow
@pytest.mark.parametrize("adaptive", [False, True])
def test_the_blocks_size_as_the_length_asks_for_all_its_guesses(engine, adaptive):
    name = "zlab-dflash"
    config = speculating(FOLDER / name, method="dflash", num_speculative_tokens=NUM_GUESSES + 1, adaptive=adaptive)
    llm = engine(TARGET, speculative_config=config)
    assert tokens(llm.generate(SENTENCES[:1], greedy(16))) == [reference.greedy(TARGET, SENTENCES[0], 16)]
    assert max(inside(llm).proposal_lengths()) == NUM_GUESSES


def test_deepspecs_dflash_uses_its_own_head_and_guesses_from_the_anchor(engine, tmp_path):
    name = "speculators-dspark-rnn"
    heads = {key: None for key in load_file(FOLDER / name / "model.safetensors") if "_head." in key}
    only_word = torch.zeros(block_drafters.VOCAB, 32)
    only_word[10] = 1
    only_word[12] = -1
    keys = {"markov_rank": 0, "enable_confidence_head": False, "tensors": heads | {"lm_head.weight": only_word}}
    llm = engine(TARGET, speculative_config=speculating(in_deepspec_layout(name, tmp_path, **keys), method="dflash"))
    llm.generate(SENTENCES[:1], greedy(8))
    assert {token for call in inside(llm).drafts for _, guesses in call for token in guesses} <= {10, 12}
    assert max(inside(llm).proposal_lengths()) == 4


def test_dflash2s_published_names_for_its_codebooks_load_too(engine, slots, tmp_path):
    name = "zlab-dflash2"
    books = {key: value for key, value in load_file(FOLDER / name / "model.safetensors").items() if "codebook" in key}
    renamed = dict.fromkeys(books) | {key.removesuffix(".weight"): value for key, value in books.items()}
    llm = engine(TARGET, speculative_config=speculating(edited(name, tmp_path, renamed), method="dflash2"))
    check_against_maker(llm, slots, name, ["base"])


@pytest.mark.parametrize("name", ["speculators-dspark", pytest.param("zlab-dflash2", marks=slow)])
def test_samples_use_the_shared_noise_and_keep_the_text(engine, name):
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name))
    noiseless = engine(TARGET, speculative_config=speculating(FOLDER / name, draft_sample_method="greedy"))
    # At this temperature the noise decides, so the draft agrees with the target only by sharing it.
    allowed = block_drafters.WORDS if name == "speculators-dspark" else None
    params = SamplingParams(temperature=100, seed=3, max_tokens=24, ignore_eos=True, allowed_token_ids=allowed)
    assert tokens(llm.generate(SENTENCES, params)) == tokens(noiseless.generate(SENTENCES, params))
    rates = [own.stats().speculation.acceptance_rate for own in (llm, noiseless)]
    assert rates[0] > 2 * rates[1]


@pytest.mark.parametrize("name", ["speculators-dspark", pytest.param("speculators-dspark-gated", marks=slow)])
def test_the_confidence_head_scores_samples_and_the_logits_score_greedy_guesses(engine, slots, name):
    llm = engine(TARGET, speculative_config=speculating(FOLDER / name))
    expected = recorded(name)
    for temperature, top_k in ((0, 0), (1, 1)):  # With top_k=1, a sample follows the greedy chain.
        check_against_maker(llm, slots, name, ["base"], temperature=temperature, top_k=top_k)
        for item, depth, logits, chain in slots:
            wanted = expected["base.acceptance"][place_of(item)[1], depth] if temperature else logits.softmax(0).max()
            assert chain.confidences[depth] == pytest.approx(float(wanted), abs=0.01 if not temperature else 1e-3)


@slow
def test_the_head_of_a_quantized_or_tied_target_is_borrowed_as_the_target_reads_it(engine, zoo, slots):
    def first_logits(target):
        slots.clear()
        engine(target, speculative_config=speculating(FOLDER / "zlab-dflash")).generate(SENTENCES[:1], greedy(4))
        return slots[0][2]

    twins = compressed.compress_model(zoo, TARGET, compressed.scheme("W8A8"), ignore=())
    assert load_file(twins.quantized / "model.safetensors").keys() & {"lm_head.weight_scale"}
    torch.testing.assert_close(first_logits(twins.quantized), first_logits(twins.dequantized), atol=2e-3, rtol=0)

    copied = zoo.copy(TARGET)
    tied = zoo.copy(TARGET)
    edit_tensors(copied, {"lm_head.weight": load_file(TARGET / "model.safetensors")["model.embed_tokens.weight"]})
    edit_tensors(tied, {"lm_head.weight": None})
    edit_json(tied / "config.json", tie_word_embeddings=True)
    assert torch.equal(first_logits(tied), first_logits(copied))


@slow
@pytest.mark.parametrize("family", ["gemma4", "granite", "qwen3.5"])
def test_a_target_with_scales_or_recurrent_layers_gives_the_drafter_transformers_states(engine, zoo, tmp_path, family):
    target = zoo.model(family)
    model = reference._model(target, None)
    depth = model.config.num_hidden_layers
    folder = block_drafters.resized_for(model.config, tmp_path, target_layer_ids=[-1, 0, depth - 1])
    llm = engine(target, speculative_config=speculating(folder))
    prompt = SENTENCES[0]
    assert tokens(llm.generate([prompt], greedy(8))) == [reference.greedy(target, prompt, 8)]
    [(item, guesses)] = inside(llm).drafts[0]
    [part] = item.states
    with torch.inference_mode():  # An earlier test may have loaded the cached model in that mode.
        states = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[layer][0] for layer in (0, 1, depth)], dim=1)
    torch.testing.assert_close(
        torch.tensor(part.states[part.rows.start : part.rows.stop]), expected, atol=1e-3, rtol=1e-3
    )
    assert len(guesses) == NUM_GUESSES


@slow
@pytest.mark.parametrize(
    ("name", "quantization"), [("zlab-dflash2", "auto"), ("speculators-dspark-rnn", "int8"), ("zlab-dflash", "int4")]
)
def test_a_quantized_drafter_is_still_accepted(engine, name, quantization):
    llm = engine(TARGET, dtype="bfloat16", speculative_config=speculating(FOLDER / name, quantization=quantization))
    assert min(acceptance_by_depth(llm, greedy(12))) > 0.5


@pytest.mark.parametrize("has_shared", [True, pytest.param(False, marks=slow)])
def test_a_fine_tunes_own_block_drafter_has_its_makers_logits(engine, slots, tmp_path, has_shared):
    name = "speculators-dspark"
    shared = speculating(edited(name, tmp_path, {"norm.weight": torch.ones(32)}))
    llm = engine(
        TARGET, speculative_config=shared if has_shared else {"quantization": "none"}, enable_lora=True, max_drafts=1
    )
    lora = LoRARequest("own", 2, str(ADAPTER), draft_path=str(FOLDER / name))
    for _ in range(200):  # The draft loads in the background.
        slots.clear()
        llm.generate([PROMPTS["adapted"]], greedy(ANSWER_LENGTH), lora_request=lora, use_tqdm=False)
        # The calls that time a first draft have output position 0.
        if own := [slot for slot in slots if slot[0].draft_id != SHARED_DRAFT and slot[0].metadata.output_position]:
            break
    assert own
    assert_makers_logits(own, name)


@slow
@pytest.mark.parametrize("name", ["zlab-dflash2", "speculators-dspark"])
def test_dummy_weights_need_only_the_configs(engine, tmp_path, name):
    folder = edited(name, tmp_path)
    (folder / "model.safetensors").unlink()
    llm = engine(TARGET, load_format="dummy", speculative_config=speculating(folder))
    llm.generate(SENTENCES[:1], greedy(8))
    assert max(inside(llm).proposal_lengths()) == NUM_GUESSES


def test_the_policy_runs_a_drafter_whose_block_is_cheap_beside_the_target(engine):
    llm = engine(TARGET, speculative_config={"model": str(FOLDER / "zlab-dflash")})
    llm.generate(SENTENCES[:1], greedy(16))
    assert llm.stats().speculation.by_source["dflash"].num_accepted_tokens >= 8


@slow
@pytest.mark.starts_ray
def test_a_block_drafter_runs_on_ray_under_an_adapter(ray_cluster):
    name = "speculators-dspark"
    with LLM(str(TARGET), dtype="float32", enable_lora=True, speculative_config=speculating(FOLDER / name)) as llm:
        outputs = llm.generate([PROMPTS["adapted"]], greedy(ANSWER_LENGTH), lora_request=LORAS["adapted"])
        assert tokens(outputs) == [recorded(name)["adapted.answer"].tolist()]
        llm.generate(SENTENCES, greedy(16))
        assert llm.stats().speculation.acceptance_rate > 0.6


ZLAB = "zlab-dflash"
NESTED = "speculators-dspark"
REFUSALS = [
    (ZLAB, {"vocab_size": 80}, "vocabulary size of 80.* 64"),
    (ZLAB, {"hidden_size": 48}, "hidden size of 48.* 32"),
    (ZLAB, {"num_target_layers": 36}, "36 layers.* 4 layers"),
    (ZLAB, {"dflash_config": {"target_layer_ids": [4]}}, r"\[4\] \(target_layer_ids\).* 4 layers"),
    (ZLAB, {"target_layer_ids": [0, 1]}, r"fc\.weight is \[32, 32\] instead of \[32, 64\]"),
    (ZLAB, {"mask_token_id": None}, "mask_token_id is required"),
    (ZLAB, {"mask_token_id": 64}, "mask_token_id=64"),
    (ZLAB, {"block_size": 1}, "block_size=1"),
    (ZLAB, {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    (ZLAB, {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
    (ZLAB, {"dflash_config": {"attention_value_scale": 0.5}}, "attention_value_scale=0.5"),
    (ZLAB, {"dflash_config": {"use_swa": True}}, "swa_window_size"),
    (ZLAB, {"architectures": ["Gemma4DSparkModel"]}, "'Gemma4DSparkModel' is not supported"),
    (NESTED, {"aux_hidden_state_layer_ids": [1, 5]}, r"\[1, 5\] \(aux_hidden_state_layer_ids\).* 4 layers"),
    (NESTED, {"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids is required"),
    (NESTED, {"markov_head_type": "lstm"}, "markov_head_type='lstm'"),
    (NESTED, {"markov_rank": 0}, "confidence_head_with_markov"),
    (NESTED, {"tensors": {"d2t": None}}, "missing.*d2t"),
    ("speculators-dflash2", {"conv_group_size": 5}, "conv_group_size=5"),
    ("speculators-dflash2", {"selector_top_k": 65}, "selector_top_k=65"),
    ("speculators-dflash2", {"draft_vocab_size": 30}, "draft_vocab_size=30"),
]


@pytest.mark.parametrize(("name", "keys", "message"), REFUSALS)
def test_a_checkpoint_that_cannot_run_is_refused_with_the_cause(engine, tmp_path, name, keys, message):
    with pytest.raises(ModelError, match=message):
        engine(TARGET, speculative_config=speculating(edited(name, tmp_path, **keys)))


@pytest.mark.parametrize(
    ("name", "settings", "error", "message"),
    [
        (ZLAB, {"method": "dspark"}, ModelError, "method is dspark.* method dflash"),
        (NESTED, {"method": "dflash"}, ModelError, "method is dflash.* method dspark"),
        (ZLAB, {"num_speculative_tokens": 6}, ConfigError, r"num_speculative_tokens=6\b.*block size.*\b5\b"),
        (ZLAB, {"max_model_len": 5}, ModelError, "max_model_len of 5.* block of 5"),
    ],
)
def test_settings_that_do_not_fit_the_checkpoint_are_refused(engine, name, settings, error, message):
    with pytest.raises(error, match=message):
        engine(TARGET, speculative_config=speculating(FOLDER / name, **settings))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param("zlab-dflash2", {"is_causal": None, "causal": False}, marks=slow),
        pytest.param("zlab-dflash2", {"is_causal": None, "causal_head": False}, marks=slow),
        pytest.param("zlab-dflash-sliding", {"sliding_window": 99, "swa_window_size": 6}, marks=slow),
        pytest.param("speculators-dspark-gated", {"sample_from_anchor": None}, marks=slow),
        pytest.param("speculators-dspark-rnn", {"sample_from_anchor": None}, marks=slow),
        pytest.param("speculators-dflash2", {"sliding_window_non_causal": None}, marks=slow),
    ],
)
def test_other_spellings_and_defaults_of_a_key_give_the_same_logits(engine, slots, tmp_path, name, keys):
    llm = engine(TARGET, speculative_config=speculating(edited(name, tmp_path, **keys)))
    check_against_maker(llm, slots, name, ["base"])
