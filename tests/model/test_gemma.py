"""What is particular to Gemma: its configs, its adapters, its embedding tables, and what speculators get from it."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from outrider import ConfigError, ModelError
from outrider.api.engine.resolve import resolve
from outrider.cli.main import main
from outrider.core.messages import Chunk
from outrider.core.options import EngineOptions
from outrider.model.batch import NO_ADAPTERS, flatten
from outrider.model.drafts.mlp import MlpSpec
from outrider.model.hf_config import spec_of
from outrider.train.corpus import Corpus
from outrider.train.job import _tables
from outrider.train.network import Network
from support import reference, speculators
from support.local import Ranks, drafted_by, greedy, inside, tokens
from support.logprobs import PROMPT, assert_matches_reference, generate
from support.tuned import WEIGHTS, save_adapter, save_full_adapter
from support.zoo import FAMILIES, VOCAB, edit_json, prompt_ids, words

slow = pytest.mark.slow
TABLES = ["embed_tokens", "embed_tokens_per_layer", "lm_head"]
NORMS = ["post_feedforward_layernorm", "post_attention_layernorm", "q_norm", "k_norm", "norm"]
PER_LAYER_PROJECTIONS = ["per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"]
PER_LAYER_NORMS = ["per_layer_projection_norm", "post_per_layer_input_norm"]
EXPERTS_NORMS = ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
ON_QUERIES = {"target_modules": ["q_proj"]}


def config_of(model, **options):
    return resolve(EngineOptions(model=model, **{"dtype": "float32", **options})).config.target


def decoder_of(model, **options):
    return Ranks(config_of(model, **options), size=1, num_blocks=1).decoders[0]


def check_adapters(engine, model, folder, features, size=1):
    """Runs the base model and an adapter for each set of options in one batch, and returns the adapters' answers."""
    adapters = [save_adapter(model, folder / str(index), **options) for index, options in enumerate(features)]
    llm = engine(model, tensor_parallel_size=size, enable_lora=True, max_loras=len(adapters))
    completions = generate(llm, [None, *adapters])
    for adapter, completion in zip([None, *adapters], completions, strict=True):
        assert_matches_reference(completion, model, adapter)
    return completions[1:]


@slow
def test_adapters_on_a_scaled_and_tied_embedding_and_on_norms_with_an_offset(engine, zoo, tmp_path):
    features = [
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True},
        {**ON_QUERIES, "modules_to_save": [*NORMS, "embed_tokens"]},
        {**ON_QUERIES, "trainable_token_indices": PROMPT[:3]},
    ]
    check_adapters(engine, zoo.model("gemma3", tie_word_embeddings=True), tmp_path, features)


def test_adapters_on_the_per_layer_inputs(engine, zoo, tmp_path):
    features = [
        {"target_modules": [*TABLES, *PER_LAYER_PROJECTIONS], "use_dora": True},
        {**ON_QUERIES, "modules_to_save": [*TABLES, *NORMS, *PER_LAYER_NORMS]},
        {**ON_QUERIES, "trainable_token_indices": {"embed_tokens_per_layer": PROMPT[:3]}},
    ]
    check_adapters(engine, zoo.model("gemma4"), tmp_path, features, size=2)


@slow
@pytest.mark.parametrize("size", [1, 2])
def test_an_added_token_gets_its_saved_per_layer_row_or_else_the_mean_row(engine, zoo, tmp_path, size):
    features = [
        {**ON_QUERIES, "vocab_size": VOCAB + 16},
        {**ON_QUERIES, "vocab_size": VOCAB + 16, "modules_to_save": TABLES},
        {"target_modules": TABLES, "vocab_size": VOCAB + 16},
    ]
    for completion in check_adapters(engine, zoo.model("gemma4"), tmp_path, features, size):
        assert max(completion.token_ids[:-1]) >= VOCAB


@slow
def test_a_per_layer_table_may_be_longer_than_the_vocabulary(engine, zoo, tmp_path):
    model = zoo.model("gemma4", vocab_size_per_layer_input=VOCAB + 9, tie_word_embeddings=True)
    features = [{"target_modules": TABLES, "use_dora": True}, {**ON_QUERIES, "modules_to_save": TABLES}]
    check_adapters(engine, model, tmp_path, features, size=2)


@slow
def test_adapters_on_the_experts_the_router_and_the_norms_around_them(engine, zoo, tmp_path):
    model = zoo.model("gemma4-moe", hidden_size_per_layer_input=12, vocab_size_per_layer_input=VOCAB)
    features = [
        {"target_modules": ["proj", "up_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        {**ON_QUERIES, "modules_to_save": EXPERTS_NORMS},
    ]
    check_adapters(engine, model, tmp_path, features, size=2)


def test_keys_and_values_that_files_hold_for_a_layer_that_shares_a_cache_have_no_effect(engine, zoo, tmp_path):
    model = zoo.model("gemma4")
    adapter = save_full_adapter(model, tmp_path)
    copies = [zoo.copy(model), zoo.copy(adapter)]
    for path in (copies[0] / "model.safetensors", copies[1] / WEIGHTS):
        tensors = load_file(path)
        owned = [name for name in tensors if re.search(r"layers\.0\.self_attn\.[kv]_", name)]
        save_file(tensors | {name.replace(".0.", ".3."): tensors[name] + 1 for name in owned}, path)
        assert len(load_file(path)) >= len(tensors) + 3
    [completion] = generate(engine(copies[0], enable_lora=True), [copies[1]])
    assert_matches_reference(completion, model, adapter)


@pytest.mark.parametrize("family", ["gemma4", *(pytest.param(name, marks=slow) for name in ("gemma3", "gemma4-moe"))])
def test_gemma_drafts_in_int8(engine, zoo, family):
    model = zoo.model(family)
    llm = engine(model, speculative_config=drafted_by(model, 3, quantization="int8"))
    assert tokens(llm.generate([PROMPT], greedy(24))) == [reference.greedy(model, PROMPT, 24)]
    assert inside(llm).draft.model.decoder.embedding.weight.data.dtype is torch.int8
    assert llm.stats().speculation.acceptance_rate > 0.5


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4-moe"])
def test_the_taps_are_the_states_that_transformers_reports_also_in_a_replay(zoo, family):
    model = zoo.model(family)
    decoder = decoder_of(model)
    layers = range(decoder.config.spec.num_layers)
    for prompt in (PROMPT, prompt_ids(len(PROMPT), seed=1)):
        hidden, taps = decoder.forward_tapped(flatten([Chunk(tuple(prompt), 0, (0,))], decoder.kernels), layers)
        expected = speculators.target_states(model, prompt)
        torch.testing.assert_close(torch.stack([*taps, hidden]), expected, atol=2e-4, rtol=0)


@slow
def test_eagle_shares_the_embedding_without_its_scale(engine, zoo, tmp_path):
    model = zoo.model("gemma4")
    folder = speculators.save_eagle(tmp_path, model, embed_tokens=False)
    config = json.loads((folder / "config.json").read_text())
    # The draft normalizes the embedding, so only a large eps shows the scale.
    edit_json(
        folder / "config.json", transformer_layer_config=config["transformer_layer_config"] | {"rms_norm_eps": 0.5}
    )
    llm = engine(model, speculative_config=drafted_by(folder, 2, method="eagle3", draft_sample_method="greedy"))
    [answer] = tokens(llm.generate([PROMPT], greedy(8)))
    items = [item for step in inside(llm).steps for item, _ in step if item.num_proposed]
    assert len(items) > 2
    for item in items:
        text = PROMPT + answer[: item.metadata.output_position]
        assert list(item.chunk.token_ids[1:]) == speculators.propose(folder, model, text, item.num_proposed)


def test_training_learns_from_the_capped_logits(zoo):
    model = zoo.model("gemma3")
    target = config_of(model)
    states = speculators.target_states(model, PROMPT)[-1].clone()
    spec = MlpSpec(VOCAB, target.spec.hidden_size, 8, 2, is_tied=True, scales_input=True)
    corpus = Corpus(torch.tensor(PROMPT), states, torch.arange(len(PROMPT)).flip(0))
    network = Network(spec, *_tables(target), corpus, target.spec.logit_cap)
    logits = network.target_logits(states, torch.arange(VOCAB))
    torch.testing.assert_close(logits, reference.logits(model, PROMPT), atol=1e-4, rtol=0)


def test_gemma_3_never_runs_in_float16_and_gemma_4_may(zoo, caplog):
    model = zoo.copy(zoo.model("gemma3"))
    edit_json(model / "config.json", dtype="float16")
    assert config_of(model, dtype="auto").dtype == "bfloat16" and "It runs in bfloat16" in caplog.text
    assert config_of(zoo.model("gemma4"), dtype="half").dtype == "float16"
    for target, options in ((model, {}), (zoo.model("gemma4"), {"speculative_model": model})):
        with pytest.raises(ConfigError, match="gemma3_text overflow float16; set dtype to bfloat16 or float32"):
            config_of(target, dtype="half", **options)


@slow
@pytest.mark.usefixtures("in_process")
def test_the_train_command_gives_a_speculator_that_the_engine_runs(engine, zoo, tmp_path):
    model = zoo.model("gemma4", wrapped=True, tie_word_embeddings=True, initializer_range=0.1, eos_token_id=None)
    prompts = [prompt_ids(5, seed) for seed in range(12)]
    (tmp_path / "prompts").write_text("\n".join(json.dumps({"prompt": words(prompt)}) for prompt in prompts))
    files = f"--model {model} --prompts {tmp_path}/prompts --output {tmp_path}/out"
    sizes = "--max-tokens 12 --inner-size 32 --num-stages 2 --epochs 30 --learning-rate 0.01"
    assert main(["train", *files.split(), *sizes.split()]) == 0
    llm = engine(model, speculative_config=drafted_by(tmp_path / "out", 2, method="mlp_speculator"))
    chats = [[4, *prompt, 5] for prompt in prompts[:4]]
    assert tokens(llm.generate(chats, greedy(12))) == [reference.greedy(model, chat, 12) for chat in chats]
    assert llm.stats().speculation.acceptance_rate > 0.3


def test_the_embeddings_scales_are_rounded_to_the_dtype_as_in_transformers(zoo):
    model = zoo.model("gemma4", hidden_size=48)  # In bfloat16, sqrt(48) is 6.9375 and not 6.928.
    token_ids = torch.tensor(PROMPT)
    text_model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).model
    expected = [text_model.embed_tokens(token_ids), text_model.embed_tokens_per_layer(token_ids)]
    embedded = decoder_of(model, dtype="bfloat16").embedding(token_ids, NO_ADAPTERS)
    for rows, own in zip(embedded, expected, strict=True):  # A table in fixed point rounds its smallest entries.
        is_large = own.abs() > own.abs().max() / 20
        assert is_large.float().mean() > 0.7 and torch.equal(rows.bfloat16()[is_large], own[is_large])


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True is not supported"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation 'gelu' is not supported"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be a positive number"),
        ("gemma3", {"final_logit_softcapping": 0.0}, "final_logit_softcapping must be a positive number"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all' is not supported"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4 leaves no full_attention layer"),
        ("gemma4", {"num_kv_shared_layers": 5}, "num_kv_shared_layers must be from 0 to 4, not 5"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input=100 does not cover its 256"),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "layer 2 differs"),
        ("gemma4-moe", {"top_k_experts": None}, "top_k_experts must be a positive number, not None"),
    ],
)
def test_a_config_that_the_decoder_cannot_run_is_refused_by_name(family, changes, cause):
    model_type, settings = FAMILIES[family]
    with pytest.raises(ModelError, match=cause):
        spec_of({"model_type": model_type, "num_hidden_layers": 2, "vocab_size": VOCAB, **settings, **changes}, "gemma")


def test_gemma_3s_older_keys_give_each_type_of_layer_its_own_rope():
    older = {"sliding_window_pattern": 3, "rope_theta": 5e5, "rope_local_base_freq": 2e4, "sliding_window": 1024}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    spec = spec_of({"model_type": "gemma3", "text_config": {"num_hidden_layers": 3, **older}}, "gemma")
    mixers = [(layer.mixer.window, layer.mixer.rope.theta, layer.mixer.rope.factor) for layer in spec.layers]
    assert mixers == [(1024, 2e4, 1), (1024, 2e4, 1), (0, 5e5, 8)]
    assert spec.max_positions == 131_072  # Unlike Llama's, the config states the length after the scaling.
