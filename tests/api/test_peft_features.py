"""Each of PEFT's features matches peft itself: alone, mixed in a batch, and combined at random."""

import dataclasses
import json
import random
from functools import cache

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import LLM, AdapterError, LoRARequest
from outrider.model.adapters.config import HARMLESS, REFUSED, PeftConfig
from support.local import drafted_by, inside, start
from support.logprobs import PROMPT, assert_matches_reference, generate
from support.tuned import WEIGHTS, save_adapter
from support.zoo import ALL_LINEAR, ATTENTION, edit_json

TABLES = ["embed_tokens", "lm_head"]
LINEAR = list(ALL_LINEAR)
SOME = ["q_proj", "down_proj"]
TOKENS = [PROMPT[3], 250, PROMPT[-1], 7]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

_DENSE = {
    "rslora": {"target_modules": LINEAR, "use_rslora": True},
    "patterns": {
        "target_modules": LINEAR,
        "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 9},
        "alpha_pattern": {"^v_proj": 1, "o_proj": 3.5},
    },
    "layers": {"target_modules": LINEAR, "layers_to_transform": [1], "init_lora_weights": "gaussian"},
    "excluded": {"target_modules": "all-linear", "exclude_modules": ".*0.mlp.*", "lora_dropout": 0.3},
    "dora": {"target_modules": LINEAR, "use_dora": True},
    "dora-tables": {"target_modules": TABLES, "use_dora": True},
    "lora-bias": {"target_modules": [*LINEAR, "lm_head"], "lora_bias": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "tables": {"target_modules": [*SOME, *TABLES]},
    "saved-head": {"target_modules": SOME, "modules_to_save": ["lm_head"]},
    "saved-embedding": {"target_modules": SOME, "modules_to_save": ["embed_tokens"]},
    "saved-norms": {"target_modules": SOME, "modules_to_save": ["norm", "post_attention_layernorm"]},
    "saved-layers": {"target_modules": ["q_proj"], "modules_to_save": ["layers.0.mlp", "k_proj", "o_proj"]},
    "tokens": {"target_modules": SOME, "trainable_token_indices": TOKENS},
    "tokens-apart": {"target_modules": SOME, "trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [9, 200]}},
    "parameters": {"target_modules": [], "target_parameters": ["v_proj.weight"], "rank_pattern": {"weight": 2}},
    "smaller-vocabulary": {"target_modules": [*SOME, *TABLES], "vocab_size": 250},
}
_SAME_WHEN_TIED = ("rslora", "patterns", "layers", "excluded")
_DENSE_ON_TIED = {name: options for name, options in _DENSE.items() if name not in _SAME_WHEN_TIED}
FEATURES = {
    "llama": _DENSE,
    "llama-tied-biased": {
        **_DENSE_ON_TIED,
        "all-biases": {"target_modules": SOME, "bias": "all"},
        "own-biases": {"target_modules": SOME, "bias": "lora_only", "lora_bias": True},
        "dora-biases": {"target_modules": LINEAR, "bias": "all", "use_dora": True},
        "tied-loras": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "tied-copies": {"target_modules": SOME, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    },
    "qwen3": {"saved-head-norms": {"target_modules": SOME, "modules_to_save": ["k_norm"]}, "dora": _DENSE["dora"]},
    "mixtral": {
        "fused": {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
        "gate-up": {"target_modules": [], "target_parameters": EXPERTS[:1], "rank_pattern": {"gate_up_proj": 5}},
        "down": {"target_modules": [], "target_parameters": EXPERTS[1:], "use_rslora": True},
        "old-names": {"target_modules": ["w1", "w2", "w3", "gate", "v_proj"]},
        "saved-router": {"target_modules": list(ATTENTION), "modules_to_save": ["gate"]},
        "saved-experts": {"target_modules": ["q_proj"], "modules_to_save": ["1.mlp.experts"]},
    },
}


@pytest.fixture(scope="module")
def adapter_with(zoo, tmp_path_factory):
    """Returns a function that gives the adapter with one feature. Each is saved once, when it is first needed."""

    @cache
    def save(family, feature):
        seed = list(FEATURES[family]).index(feature)
        folder = tmp_path_factory.mktemp(feature)
        return save_adapter(zoo.model(family), folder, seed, **FEATURES[family][feature])

    return save


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), *list(FEATURES)[1:]])
def test_each_feature_matches_peft_alone_and_in_one_batch(engine, zoo, adapter_with, family, size):
    model = zoo.model(family)
    folders = [None, *(adapter_with(family, feature) for feature in FEATURES[family])]
    options = {"enable_lora": True, "max_loras": len(folders), "enable_prefix_caching": False}
    llm = engine(model, tensor_parallel_size=size, speculative_config=drafted_by(model, 3), **options)
    alone = [generate(llm, [folder])[0] for folder in folders]
    for sample, folder in zip(alone, folders, strict=True):
        assert_matches_reference(sample, model, folder)
        assert folder is None or sample.token_ids != alone[0].token_ids, folder

    inside(llm).steps.clear()
    assert generate(llm, folders) == alone
    drafted = [{item.adapter_slot for item, _ in step if item.num_proposed} for step in inside(llm).steps]
    assert max(map(len, drafted)) == len(folders)


def test_the_options_that_choose_modules_and_scales_match_peft(engine, target, adapter_with):
    folders = [adapter_with("llama", feature) for feature in _SAME_WHEN_TIED]
    for sample, folder in zip(generate(engine(target, enable_lora=True), folders, 2), folders, strict=True):
        assert_matches_reference(sample, target, folder)


def test_a_reused_slot_keeps_nothing_of_the_previous_adapter(engine, zoo, adapter_with):
    model = zoo.model("llama-tied-biased")
    folders = [adapter_with("llama-tied-biased", feature) for feature in FEATURES["llama-tied-biased"]]
    random.Random(0).shuffle(folders)
    llm = engine(model, enable_lora=True)
    for folder in folders:
        assert_matches_reference(generate(llm, [folder], 4)[0], model, folder)


def random_options(rng, is_tied):
    def some(names, chance=0.4):
        return [name for name in names if rng.random() < chance]

    modules = [*(some(ALL_LINEAR) or ["v_proj"]), *some(TABLES, 0.3)]
    kept = [name for name in [*TABLES, "norm", "input_layernorm", "k_proj", "down_proj"] if name not in modules]
    options = {"r": rng.randint(1, 6), "lora_alpha": rng.uniform(1, 8), "use_rslora": rng.random() < 0.3}
    options |= {"target_modules": modules, "modules_to_save": some(kept, 0.2) or None}
    options |= {"rank_pattern": {name: rng.randint(1, 8) for name in some(modules, 0.2)}}
    options |= {"alpha_pattern": {name: rng.uniform(1, 8) for name in some(modules, 0.2)}}
    options |= rng.choice([{}, {"use_dora": True}, {"lora_bias": "embed_tokens" not in modules}])
    options["bias"] = rng.choice(["none", "all", "lora_only"])
    adapted_tables = {*modules, *(options["modules_to_save"] or ())} & {*TABLES}
    if not adapted_tables:
        options |= rng.choice([{}, {"layers_to_transform": [rng.randrange(2)]}])
        options |= rng.choice([{}, {"trainable_token_indices": rng.sample(PROMPT, 3)}])
    if not adapted_tables & {*modules} or {*TABLES} <= {*modules} or is_tied:  # In these cases peft saves both tables.
        options["vocab_size"] = rng.choice([None, None, 252, 259])
    return options


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_random_combinations_of_options_match_peft(engine, zoo, tmp_path, seed):
    rng = random.Random(seed)
    is_tied = seed % 2
    model = zoo.model("llama-tied-biased" if is_tied else "llama")
    folders = [save_adapter(model, tmp_path / str(i), i, **random_options(rng, is_tied)) for i in range(10)]
    options = {"enable_lora": True, "max_loras": 4, "speculative_config": drafted_by(zoo.small_draft(), 2)}
    llm = engine(model, tensor_parallel_size=rng.choice([1, 2, 4]), **options)
    for sample, folder in zip(generate(llm, folders, 5), folders, strict=True):
        assert_matches_reference(sample, model, folder)


def test_an_adapter_on_each_expert_matches_peft(engine, zoo, tmp_path):
    """Only transformers 4 had a module for each expert, so this peft can read that layout but not write it."""
    model = zoo.model("mixtral")
    tensors = {}
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        for half, shape in (("A", (2, weight.shape[-1])), ("B", (len(weight), 2))) if "_moe." in name else ():
            tensors[f"base_model.model.{name[:-7]}.lora_{half}.weight"] = 0.2 * torch.randn(shape, generator=generator)
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["w1", "w2", "w3", "gate"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    base, adapted = generate(engine(model, enable_lora=True, tensor_parallel_size=2), [None, tmp_path])
    assert_matches_reference(adapted, model, tmp_path)
    assert adapted.token_ids != base.token_ids


@pytest.mark.parametrize(("inner", "version"), [(98, "0.18.1"), (64, "0.19.0"), (32, None)])
def test_stacked_experts_from_a_peft_that_transposed_them_match(engine, zoo, tmp_path, inner, version):
    """At the sizes 64 and 32 one of the two parameters is square, so only the version shows the layout."""
    model = zoo.model("mixtral", intermediate_size=inner)
    new = save_adapter(model, tmp_path / "new", target_modules=[], target_parameters=EXPERTS)
    old = zoo.copy(new)
    tensors = load_file(new / WEIGHTS)
    for key_a in [key for key in tensors if "lora_A" in key]:
        key_b = key_a.replace("lora_A", "lora_B")
        a = tensors[key_a].view(4, 3, -1)  # [num_experts, lora_rank, in_features]
        b = tensors[key_b].view(-1, 3, 4)  # [out_features, lora_rank, num_experts]
        tensors[key_a] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[key_b] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, old / WEIGHTS)
    edit_json(old / "adapter_config.json", peft_version=version)
    for sample in generate(engine(model, enable_lora=True), [new, old]):
        assert_matches_reference(sample, model, new)


def test_every_option_of_the_installed_peft_is_classified_and_documented(request):
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert options - {*PeftConfig.model_fields, *HARMLESS, *REFUSED} == set()
    table = [line for line in (request.config.rootpath / "docs/adapters.md").read_text().splitlines() if "|" in line]
    assert {name for name in options if not any(f"`{name}`" in line for line in table)} == set()


@pytest.mark.parametrize(
    ("feature", "changes", "cause"),
    [
        ("rslora", {"use_dora": True}, "use_dora=True, but the tensor .*lora_magnitude_vector is missing"),
        ("dora", {"use_dora": False}, "use_dora=False, but the tensor .* is present"),
        ("lora-bias", {"lora_bias": False}, "lora_bias=False, but"),
        ("rslora", {"modules_to_save": ["lm_head"]}, r"modules_to_save=\['lm_head'\], but it lacks lm_head.weight"),
        ("rslora", {"trainable_token_indices": [3]}, "has no rows for them"),
        ("tokens", {"trainable_token_indices": None}, "does not say which tokens"),
        ("tokens", {"trainable_token_indices": [1, 1, 2, 3]}, "must be distinct"),
        ("tokens", {"trainable_token_indices": [1, 2, 3, 256]}, "lacks rows of lm_head"),
        ("tokens", {"trainable_token_indices": [1, 2, 3, 10**12]}, "lacks rows of model.embed_tokens"),
        ("rslora", {"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        *(("rslora", {name: [1]}, f"{name}=") for name in REFUSED),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_its_option(refusing, zoo, adapter_with, feature, changes, cause):
    folder = zoo.copy(adapter_with("llama", feature))
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(AdapterError, match=cause):
        refusing.add_lora(LoRARequest("x", 1, folder))


@pytest.mark.parametrize("feature", ["dora", "lora-bias", "tables", "saved-head", "saved-norms", "tokens"])
def test_any_tensor_that_is_not_finite_or_is_misshapen_is_refused(refusing, zoo, adapter_with, feature):
    folder = zoo.copy(adapter_with("llama", feature))
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    for key in [key for key in tensors if "layers.1" not in key]:
        poisoned = tensors[key].clone()
        poisoned.view(-1)[-1] = torch.inf
        for changed, cause in ((poisoned, "not finite"), (tensors[key][..., :-1].contiguous(), "has shape")):
            save_file(tensors | {key: changed}, folder / WEIGHTS)
            with pytest.raises(AdapterError, match=cause):
                refusing.add_lora(LoRARequest("x", 1, folder))


@pytest.fixture(scope="module")
def refusing(target):
    """Yields a shared engine, and checks afterwards that no refused adapter stayed registered in it."""
    with start(LLM, target, enable_lora=True) as llm:
        yield llm
        assert llm.list_loras() == {}
