"""Each of PEFT's features against peft itself: alone, mixed in a batch, and combined at random."""

import dataclasses
import json
import random

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import LLM, AdapterError, LoRARequest
from outrider.model.adapters.config import HARMLESS, REFUSED, PeftConfig
from support import reference
from support.local import drafted_by, greedy, inside, start
from support.tuned import WEIGHTS, save_adapter
from support.zoo import ALL_LINEAR, ATTENTION, edit_json, prompt_ids

PROMPT = prompt_ids(11)
TABLES = ["embed_tokens", "lm_head"]
LINEAR, SOME = list(ALL_LINEAR), ["q_proj", "down_proj"]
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
FEATURES = {
    "llama": _DENSE,
    "llama-tied-biased": {
        **{name: own for name, own in _DENSE.items() if name not in ("rslora", "patterns", "layers", "excluded")},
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
def adapters(zoo, tmp_path_factory):
    saved = {}

    def of(family):
        if family not in saved:
            root, features = tmp_path_factory.mktemp(family), enumerate(FEATURES[family].items())
            saved[family] = {
                name: save_adapter(zoo.model(family), root / name, i, **own) for i, (name, own) in features
            }
        return saved[family]

    return of


def generate(llm, folders, count=8):
    loras = [folder and LoRARequest(folder.name, 1, folder) for folder in folders]
    outputs = llm.generate([PROMPT] * len(loras), greedy(count, logprobs=-1), lora_request=loras, use_tqdm=False)
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [output.outputs[0] for output in outputs]


def assert_matches_peft(sample, model, folder):
    rows = reference.logits(model, PROMPT + sample.token_ids, folder).log_softmax(-1)[len(PROMPT) - 1 : -1]
    assert {len(table) for table in sample.logprobs} == {rows.shape[1]}, folder
    got = torch.tensor([[table[token].logprob for token in range(rows.shape[1])] for table in sample.logprobs])
    torch.testing.assert_close(got, rows, atol=5e-4, rtol=0, msg=lambda text: f"{folder}: {text}")
    assert sample.token_ids == rows.argmax(1).tolist(), folder


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", FEATURES)
def test_each_feature_matches_peft_alone_and_in_one_batch(engine, zoo, adapters, family, size):
    model, folders = zoo.model(family), [None, *adapters(family).values()]
    options = {"enable_lora": True, "max_loras": len(folders), "enable_prefix_caching": False}
    llm = engine(model, tensor_parallel_size=size, speculative_config=drafted_by(model, 3), **options)
    alone = [generate(llm, [folder])[0] for folder in folders]
    for sample, folder in zip(alone, folders, strict=True):
        assert_matches_peft(sample, model, folder)
        assert folder is None or sample.token_ids != alone[0].token_ids, folder

    inside(llm).steps.clear()
    assert generate(llm, folders) == alone
    drafted = [{item.adapter_slot for item, _ in step if item.num_proposed} for step in inside(llm).steps]
    assert max(map(len, drafted)) == len(folders)


def test_one_slot_keeps_nothing_of_the_adapter_before(engine, zoo, adapters):
    model, folders = zoo.model("llama-tied-biased"), list(adapters("llama-tied-biased").values())
    random.Random(0).shuffle(folders)
    llm = engine(model, enable_lora=True)
    for folder in folders:
        assert_matches_peft(generate(llm, [folder], 4)[0], model, folder)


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
    own_tables = {*modules, *(options["modules_to_save"] or ())} & {*TABLES}
    if not own_tables:
        options |= rng.choice([{}, {"layers_to_transform": [rng.randrange(2)]}])
        options |= rng.choice([{}, {"trainable_token_indices": rng.sample(PROMPT, 3)}])
    if not own_tables & {*modules} or {*TABLES} <= {*modules} or is_tied:  # peft saves both tables
        options["vocab_size"] = rng.choice([None, None, 252, 259])
    return options


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_random_combinations_of_options_match_peft(engine, zoo, tmp_path, seed):
    rng, is_tied = random.Random(seed), seed % 2
    model = zoo.model("llama-tied-biased" if is_tied else "llama")
    folders = [save_adapter(model, tmp_path / str(i), i, **random_options(rng, is_tied)) for i in range(10)]
    options = {"enable_lora": True, "max_loras": 4, "speculative_config": drafted_by(zoo.small_draft(), 2)}
    llm = engine(model, tensor_parallel_size=rng.choice([1, 2, 4]), **options)
    for sample, folder in zip(generate(llm, folders, 5), folders, strict=True):
        assert_matches_peft(sample, model, folder)


def test_an_adapter_on_each_expert_matches_peft(engine, zoo, tmp_path):
    """Only transformers 4 had a module for each expert, so this peft can read that layout but not write it."""
    model, tensors, generator = zoo.model("mixtral"), {}, torch.Generator().manual_seed(0)
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        for half, shape in (("A", (2, weight.shape[-1])), ("B", (len(weight), 2))) if "_moe." in name else ():
            tensors[f"base_model.model.{name[:-7]}.lora_{half}.weight"] = 0.2 * torch.randn(shape, generator=generator)
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["w1", "w2", "w3", "gate"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    base, adapted = generate(engine(model, enable_lora=True, tensor_parallel_size=2), [None, tmp_path])
    assert_matches_peft(adapted, model, tmp_path)
    assert adapted.token_ids != base.token_ids


@pytest.mark.parametrize(("inner", "version"), [(98, "0.18.1"), (64, "0.19.0"), (32, None)])
def test_fused_experts_from_a_peft_that_transposed_them(engine, zoo, tmp_path, inner, version):
    """At the sizes 64 and 32 one of the two parameters is square, and only the version tells."""
    model = zoo.model("mixtral", intermediate_size=inner)
    new = save_adapter(model, tmp_path / "new", target_modules=[], target_parameters=EXPERTS)
    old, tensors = zoo.copy(new), load_file(new / WEIGHTS)
    for key in [key for key in tensors if "lora_A" in key]:
        a, b = tensors[key].view(4, 3, -1), tensors[other := key.replace("lora_A", "lora_B")].view(-1, 3, 4)
        tensors[key], tensors[other] = (
            x.contiguous() for x in (b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1))
        )
    save_file(tensors, old / WEIGHTS)
    edit_json(old / "adapter_config.json", peft_version=version)
    for sample in generate(engine(model, enable_lora=True), [new, old]):
        assert_matches_peft(sample, model, new)


def test_every_option_of_the_installed_peft_is_classed_and_documented(request):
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
def test_a_config_that_does_not_fit_is_refused_by_its_option(refusing, zoo, adapters, feature, changes, cause):
    folder = zoo.copy(adapters("llama")[feature])
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(AdapterError, match=cause):
        refusing.add_lora(LoRARequest("x", 1, folder))


@pytest.mark.parametrize("feature", ["dora", "lora-bias", "tables", "saved-head", "saved-norms", "tokens"])
def test_any_tensor_that_is_not_finite_or_is_misshapen_is_refused(refusing, zoo, adapters, feature):
    folder = zoo.copy(adapters("llama")[feature])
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
    with start(LLM, target, enable_lora=True) as llm:
        yield llm
        assert llm.list_loras() == {}
