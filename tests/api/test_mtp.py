"""Qwen's MTP head as a drafter. A broken drafter still gives the right text, so its logits and guesses are checked."""

import json
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save, save_file

from outrider import LLM, LoRARequest, ModelError, SamplingParams
from outrider.api.engine.resolve import resolve
from outrider.cluster.in_process import cpu_kernels
from outrider.core.cache_layout import PoolSizes
from outrider.core.messages import Chunk
from outrider.core.options import EngineOptions
from outrider.model.checkpoint import Checkpoint
from outrider.model.draft_runner import DraftRunner
from outrider.model.drafts.own import read_draft
from outrider.model.hub import fetch_weights
from support.local import greedy, inside, tokens
from support.mtp import Head
from support.remote_stores import files_in, running_hub
from support.twins import WEIGHTS, edit_tensors, restack, save_twins
from support.zoo import edit_json, prompt_ids

slow = pytest.mark.slow
K = 3
PAIR = [30, 201]  # With only two tokens allowed, a random head often agrees with the target.
INDEX = "model.safetensors.index.json"
PLAIN = {"method": "none"}


def mtp(k=K, **settings):
    return {"method": "mtp", "num_speculative_tokens": k, "adaptive": False, "quantization": "none", **settings}


def configured(model, speculative_config=None, **options):
    return resolve(EngineOptions(model=model, speculative_config=speculative_config or mtp(), **options)).config


@pytest.fixture(scope="module")
def head(zoo):
    return Head(zoo.model("qwen3.5"))


@pytest.fixture(scope="module")
def model(zoo, head):
    return head.save_with_target(zoo)


def assert_same_logits(llm, head, tolerance=2e-4):
    return assert_runner_has_same_logits(inside(llm).draft, head, tolerance)


@torch.no_grad()
def assert_runner_has_same_logits(runner, head, tolerance=2e-4):
    """Compares the logits after each token of a text, and returns their largest difference."""
    text = prompt_ids(20)
    states = head.target_states([text])[:, :-1]
    expected = head.logits(head(states, torch.tensor([text[1:]])))[0]
    batch = runner.graphs.flatten([Chunk(tuple(text[1:]), 0, (0, 1), 0)])
    with torch.inference_mode():
        logits = runner.model.logits(runner.model.forward(batch, states[0], 0), 0)
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    return (logits - expected).abs().max()


def checked_run(llm, head, prompts, count, allowed=None, loras=None):
    """Generates greedily, and compares each proposal with the reference's. Returns the outputs and the accepted counts.

    Only the length of its prompt shows an item's request, so those must differ.
    """
    inside(llm).steps.clear()
    loras = loras or [None] * len(prompts)
    outputs = llm.generate(prompts, greedy(count, allowed_token_ids=allowed), lora_request=loras)
    requests = {}
    for prompt, answer, lora in zip(prompts, tokens(outputs), loras, strict=True):
        states = head.target_states([prompt + answer], lora and lora.lora_path)
        choices = torch.tensor(allowed or range(256))
        assert choices[head.logits(states)[0, len(prompt) - 1 : -1, choices].argmax(1)].tolist() == answer
        requests[len(prompt)] = (prompt + answer, states)
    accepted = []
    for item, verdict in (pair for step in inside(llm).steps for pair in step if pair[0].num_proposed):
        length = item.chunk.start + len(item.chunk.token_ids) - item.num_proposed
        text, states = requests[length - item.metadata.output_position]
        expected = head.propose(text[:length], states, item.num_proposed, allowed)
        assert list(item.chunk.token_ids[-item.num_proposed :]) == expected
        accepted.append(len(verdict.token_ids) - 1)
    assert accepted
    return outputs, accepted


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3.5", {}),
        ("qwen3.5-moe", {"wrapped": True}),
        pytest.param("qwen3.5", {"wrapped": True, "tie_word_embeddings": True}, marks=slow),
        pytest.param("qwen3.5-moe", {}, marks=slow),
        pytest.param("qwen3-next", {}, marks=slow),
    ],
)
def test_the_logits_are_those_of_the_layer_in_plain_torch(engine, zoo, caplog, family, changes):
    head = Head(zoo.model(family, **changes))
    folder = head.save_with_target(zoo)
    assert_same_logits(engine(folder, speculative_config=mtp()), head)
    if family != "qwen3.5":  # Some releases stack the head's experts, and others store them singly.
        assert_same_logits(engine(restack(folder, stacked=False), speculative_config=mtp()), head)
    assert "Ignoring tensors" not in caplog.text


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=slow)])
def test_each_proposal_follows_from_the_states_of_its_own_adapter(engine, zoo, head, model, size):
    llm = engine(model, speculative_config=mtp(), enable_lora=True, tensor_parallel_size=size)
    loras = [None, LoRARequest("a", 1, zoo.adapter(head.target, 1))]
    checked_run(llm, head, [prompt_ids(9), prompt_ids(12)], 7, loras=loras)
    assert set(llm.stats().speculation.by_source) == {"mtp"}
    assert any(len({item.adapter_slot for item, _ in step if item.num_proposed}) == 2 for step in inside(llm).steps)


@slow
def test_proposals_are_right_after_any_verdict_in_chunks_and_from_the_prefix_cache(engine, head, model):
    llm = engine(model, speculative_config=mtp(), block_size=4, max_num_batched_tokens=13, max_num_seqs=3)
    prompts = [prompt_ids(14), prompt_ids(21)]
    outputs, accepted = checked_run(llm, head, prompts, 40, PAIR)
    assert {0, K} < set(accepted)
    later_turn = prompts[0] + outputs[0].outputs[0].token_ids + prompt_ids(3)
    again, _ = checked_run(llm, head, [prompts[1], later_turn], 8)
    assert all(output.num_cached_tokens > 0 for output in again)


@slow
def test_proposals_are_right_after_preemption(engine, head, model):
    llm = engine(model, speculative_config=mtp(), block_size=4, num_gpu_blocks_override=16)
    checked_run(llm, head, [prompt_ids(9), prompt_ids(14), prompt_ids(21)], 24, PAIR)
    assert llm.stats().num_preemptions > 0


def test_sampled_guesses_share_the_targets_noise_and_leave_the_text_unchanged(engine, model):
    # At this temperature the noise decides most tokens. Without it, one guess in a hundred would be right.
    params = SamplingParams(temperature=20, seed=1, max_tokens=24, ignore_eos=True)
    llm = engine(model, speculative_config=mtp())
    plain = engine(model, speculative_config=PLAIN)
    assert tokens(llm.generate([prompt_ids(9)], params)) == tokens(plain.generate([prompt_ids(9)], params))
    assert llm.stats().speculation.acceptance_rate > 0.5


@slow
def test_a_briefly_trained_head_gets_its_first_and_second_guesses_accepted(engine, zoo):
    """The answers have only eight different tokens, so the newest one says little and the head must read the state."""
    head = Head(zoo.model("qwen3.5"))
    allowed = list(range(10, 18))
    prompts = [prompt_ids(6, seed) for seed in range(6)]
    params = greedy(30, allowed_token_ids=allowed)
    answers = tokens(engine(head.target, speculative_config=PLAIN).generate(prompts, params))
    texts = torch.tensor([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    states = head.target_states(texts.tolist())
    optimizer = torch.optim.Adam(head.parameters(), lr=5e-3)
    for _ in range(60):
        first, second = head.two_depths(states, texts)
        optimizer.zero_grad()
        (F.cross_entropy(first.mT, texts[:, 2:-1]) + F.cross_entropy(second.mT, texts[:, 3:])).backward()
        optimizer.step()
    for shift in (-1, 1):  # With the state of a neighbouring position, the same head would miss most tokens.
        first, _ = head.two_depths(states.roll(shift, 1), texts)
        assert (first.argmax(2) == texts[:, 2:-1]).float().mean() < 0.5

    llm = engine(head.save_with_target(zoo), speculative_config=mtp(2))
    assert tokens(llm.generate(prompts, params)) == answers
    counts = llm.stats().speculation
    first, second = counts.num_accepted_tokens_per_pos
    assert first > 0.9 * counts.num_drafts and second > 0.8 * counts.num_drafts


@slow
@pytest.mark.starts_ray
def test_it_drafts_on_ray_as_in_one_process(engine, model, ray_cluster):
    options = {"speculative_config": mtp(), "dtype": "float32", "max_num_seqs": 4}
    params = greedy(24, allowed_token_ids=PAIR)
    [expected] = engine(model, **options).generate([prompt_ids(9)], params)
    with LLM(model, **options) as llm:
        [output] = llm.generate([prompt_ids(9)], params)
    assert tokens([output]) == tokens([expected]) and output.metrics.speculation == expected.metrics.speculation
    assert output.metrics.speculation.num_accepted_tokens > 0


@pytest.mark.parametrize("method", ["qwen3_5_mtp", "qwen3_next_mtp"])
def test_the_older_method_names_mean_the_same(model, method):
    assert configured(model, mtp(method=method)).draft == configured(model).draft


def test_a_model_that_ships_a_head_is_a_draft_model_unless_the_method_is_named(model):
    assert configured(model, {"model": model}).draft.spec.method == "draft_model"
    assert configured(model, mtp(model=model)).draft == configured(model).draft


def test_a_fine_tune_without_a_head_can_name_its_base_model_and_keeps_its_own_embedding(engine, zoo, model):
    tuned = zoo.blurred(zoo.model("qwen3.5"))
    assert_same_logits(engine(tuned, speculative_config=mtp(model=model)), Head(tuned))


@pytest.mark.parametrize("family", ["qwen3.5", *(pytest.param(name, marks=slow) for name in ("qwen3.5-moe", "qwen3"))])
def test_a_folder_in_the_speculators_layout_gives_its_method_and_its_length(engine, zoo, tmp_path, family):
    head = Head(zoo.model(family))
    folder = head.save_alone(tmp_path, speculative_tokens=2)
    llm = engine(head.target, speculative_config={"model": folder, "adaptive": False, "quantization": "none"})
    assert_same_logits(llm, head)
    llm.generate([prompt_ids(9)], greedy(6))
    assert set(llm.stats().speculation.by_source) == {"mtp"} and max(inside(llm).proposal_lengths()) == 2


@slow
@pytest.mark.parametrize("is_alone", [True, False])
def test_as_a_fine_tunes_own_draft_it_brings_only_the_heads_tensors(zoo, head, model, tmp_path, is_alone):
    tuned = Head(head.target, seed=1)
    own = read_draft(tuned.save_alone(tmp_path) if is_alone else tuned.save_with_target(zoo), "own", configured(model))
    assert len(own.tensors) == len(tuned.tensors())
    config = replace(own.config, source=replace(own.config.source, tensors=own.tensors))
    runner = DraftRunner(config, cpu_kernels(config))
    runner.allocate_cache(PoolSizes.uniform(2))
    assert_runner_has_same_logits(runner, tuned)


@slow
def test_a_head_in_a_file_beside_the_models_single_one_is_found_through_their_index(engine, zoo, head):
    folder = zoo.copy(head.target)
    tensors = head.tensors("model.language_model.mtp.")
    save_file(tensors, folder / "head.safetensors")
    weight_map = dict.fromkeys(load_file(folder / WEIGHTS), WEIGHTS) | dict.fromkeys(tensors, "head.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert_same_logits(engine(folder, speculative_config=mtp()), head)


@slow
def test_the_targets_overrides_apply_to_its_head(engine, zoo):
    rope = {"rope_theta": 7.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    head = Head(zoo.build("qwen3.5", rope_parameters=rope))
    folder = head.save_with_target(zoo)
    edit_json(folder / "config.json", rope_parameters=rope | {"rope_theta": 100.0})
    assert_same_logits(engine(folder, speculative_config=mtp(), hf_overrides={"rope_parameters": rope}), head)


@slow
@pytest.mark.parametrize("quantizes_head", [False, True])
def test_a_quantized_checkpoint_may_or_may_not_quantize_its_head(engine, zoo, quantizes_head):
    def to_fp8(name, weight):
        is_linear = name.endswith(("_proj.weight", "fc.weight", "lm_head.weight"))
        if not is_linear or (name.startswith("mtp.") and not quantizes_head):
            return None
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale": scale}, codes.float() * scale

    shipped = Head(zoo.model("qwen3.5")).save_with_target(zoo)
    twins = save_twins(zoo, shipped, {"quant_method": "fp8", "activation_scheme": "dynamic"}, to_fp8)
    head = Head(twins.dequantized)
    tensors = load_file(twins.dequantized / WEIGHTS)
    head.load_state_dict({name: tensors[f"mtp.{name}"] for name in head.state_dict()})
    assert_same_logits(engine(twins.quantized, speculative_config=mtp()), head)


@slow
def test_the_head_can_be_rounded_on_load(engine, head, model):
    llm = engine(model, speculative_config=mtp(quantization="int8_per_channel_weight_only"))
    assert assert_same_logits(llm, head, tolerance=0.3) > 1e-3


def test_dummy_weights_need_no_head_in_the_files(engine, head):
    llm = engine(head.target, speculative_config=mtp(), load_format="dummy")
    llm.generate([prompt_ids(9)], SamplingParams(temperature=20, seed=1, max_tokens=12, ignore_eos=True))
    assert llm.stats().speculation.acceptance_rate > 0.5


def test_the_draft_reads_and_counts_only_the_head_the_embedding_and_the_lm_head(engine, model, monkeypatch):
    read = defaultdict(set)
    original = Checkpoint.read

    def recording_read(checkpoint, name, *index):
        read[checkpoint].add(checkpoint.file_name(name))
        return original(checkpoint, name, *index)

    monkeypatch.setattr(Checkpoint, "read", recording_read)
    config = inside(engine(model, speculative_config=mtp())).draft.config
    tensors = load_file(model / WEIGHTS)
    own = {name for name in tensors if name.startswith(("mtp.", "lm_head.", "model.embed_tokens."))}
    by_target, *by_draft = read.values()
    assert set().union(*by_draft) == own and not any(name.startswith("mtp.") for name in by_target)
    assert config.model_bytes(1) == sum(tensors[name].nbytes for name in own)
    assert config.cache_layout().full_bytes == 2 * 2 * 32 * 4  # Two heads have a key and a value of 32 floats each.


def test_on_the_hub_it_takes_the_targets_revision_and_fetches_only_its_own_shards(head, monkeypatch, tmp_path):
    tensors = load_file(head.target / WEIGHTS)
    layers = {name: tensors.pop(name) for name in list(tensors) if ".layers." in name}

    def repository(**shards):
        weight_map = {name: f"{shard}.safetensors" for shard, held in shards.items() for name in held}
        small = {name: content for name, content in files_in(head.target).items() if name != WEIGHTS}
        weights = {f"{shard}.safetensors": save(held) for shard, held in shards.items()}
        return small | weights | {INDEX: json.dumps({"weight_map": weight_map}).encode()}

    with running_hub(monkeypatch, tmp_path) as hub:
        commit = hub.push("org/model", repository(ends=tensors, layers=layers, head=head.tensors()))
        hub.push("org/model", repository(ends=tensors, layers=layers))
        with pytest.raises(ModelError, match="org/model has no MTP head"):
            configured("org/model")
        source = configured("org/model", revision=commit).draft.source
        assert source.hub.commit == commit and not list(tmp_path.glob("*/snapshots/*/*.safetensors"))
        fetch_weights(source)
    assert {path.stem for path in tmp_path.glob("*/snapshots/*/*.safetensors")} == {"ends", "head"}


def test_a_target_without_a_head_or_of_another_family_is_refused_before_any_worker_starts(head, target):
    with pytest.raises(ModelError, match=r"has no MTP head: its weights have no tensor under mtp\.\*.* base model"):
        configured(head.target)
    with pytest.raises(ModelError, match=r"needs a target .* qwen3_5_text.* is a llama model"):
        configured(target)


def test_a_head_for_another_target_is_refused(head, model, target, tmp_path):
    with pytest.raises(ModelError, match="made for a llama model, but the target is a qwen3_5_text model"):
        configured(model, mtp(model=target))
    folder = head.save_alone(tmp_path)
    layer_config = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    edit_json(folder / "config.json", transformer_layer_config=layer_config | {"vocab_size": 288})
    with pytest.raises(ModelError, match=r"vocabulary size of 288.* 256"):
        configured(model, mtp(model=folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mtp_num_hidden_layers": 0}, "has no MTP head: its config gives the head 0 layers"),
        ({"num_nextn_predict_layers": "one"}, "bad config key num_nextn_predict_layers='one'"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings=True is not supported"),
        ({"layer_types": ["linear_attention"] * 3}, "full_attention layer, and its config has none"),
    ],
)
def test_a_config_whose_head_cannot_run_is_refused(zoo, model, changes, cause):
    folder = zoo.copy(model)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        configured(folder)


def test_faulty_tensors_are_refused_under_their_names_in_the_file(engine, zoo, model):
    folder = zoo.copy(model)
    edit_tensors(folder, {"mtp.layers.0.mlp.up_proj.weight": None, "mtp.norm.weight": torch.ones(3)})
    with pytest.raises(ModelError, match=r"missing tensors: mtp\.layers\.0\.mlp\.up_proj.*mtp\.norm\.weight is \[3\]"):
        engine(folder, speculative_config=mtp())


@slow
def test_weights_that_show_only_on_the_worker_that_they_have_no_head_are_refused_there(engine, zoo, head):
    folder = zoo.copy(head.target)
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    with pytest.raises(ModelError, match="has no MTP head"):
        engine(folder, speculative_config=mtp())


@slow
def test_of_several_layers_the_first_makes_every_guess_and_a_warning_says_so(engine, zoo, head, model, caplog):
    folder = zoo.copy(model)
    edit_tensors(folder, {f"mtp.layers.1.{name}": -tensor for name, tensor in head.layers[0].state_dict().items()})
    edit_json(folder / "config.json", mtp_num_hidden_layers=2)
    checked_run(engine(folder, speculative_config=mtp()), head, [prompt_ids(9)], 6)
    assert "has 2 layers. The first makes every guess" in caplog.text
