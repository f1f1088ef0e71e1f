"""These tests run the families with experts against transformers and peft, with adapters on those experts."""

import json
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import AdapterError, ModelError
from outrider.api.engine.resolve import resolve
from outrider.core.messages import Chunk
from outrider.core.options import EngineOptions
from outrider.model import host
from outrider.model.adapters.reader import read_adapter
from outrider.model.batch import flatten
from outrider.model.kernels.native import NativeKernels
from outrider.model.layers.moe import Moe
from support.local import Ranks, drafted_by, inside
from support.logprobs import PROMPT, assert_matches_reference, generate
from support.tuned import WEIGHTS, save_adapter
from support.zoo import ATTENTION, edit_json

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(("family", "size"), [("gpt-oss", 1), slow("gpt-oss", 2), slow("qwen3-moe", 2)])
def test_adapters_on_experts_match_peft_while_they_take_turns_in_the_slots(engine, zoo, tmp_path, family, size):
    model = zoo.model(family)
    router = "mlp.router" if family == "gpt-oss" else "mlp.gate"
    adapters = [
        {"target_modules": ATTENTION, "target_parameters": STACKS},
        {"target_modules": ["q_proj"], "modules_to_save": ["0.mlp.experts", router]},
        {"target_modules": [], "target_parameters": [STACKS[1], f"{router}.weight"], "r": 7},
        {"target_modules": ["v_proj"], "bias": "all"},
    ]
    folders = [save_adapter(model, tmp_path / str(seed), seed, **options) for seed, options in enumerate(adapters)]
    options = {"enable_lora": True, "max_loras": 2, "enable_prefix_caching": False}
    llm = engine(model, tensor_parallel_size=size, speculative_config=drafted_by(model, 2), **options)
    together = generate(llm, [None, *folders])
    for completion, folder in zip(together, [None, *folders], strict=True):
        assert_matches_reference(completion, model, folder)
        assert generate(llm, [folder]) == [completion]
    assert any(len(verdict.token_ids) - 1 for step in inside(llm).steps for _, verdict in step)


@pytest.mark.parametrize("size", [slow(1), 2])
def test_dora_on_single_experts_matches_the_merged_model(engine, zoo, tmp_path, size):
    """This is how transformers 4 let peft adapt experts. Some are left out, and one has a rank of its own."""
    model = zoo.model("qwen3-moe")
    merged = zoo.copy(model)
    weights = load_file(model / "model.safetensors")
    modules = [f"model.layers.2.mlp.experts.{e}.{name}_proj" for e in range(1, 12) for name in ("up", "down")]
    tensors = {}
    torch.manual_seed(0)
    for module in modules:
        weight = weights[f"{module}.weight"]
        lora_rank = 5 if ".4." in module else 2
        a = 0.2 * torch.randn(lora_rank, weight.shape[1])
        b = 0.2 * torch.randn(len(weight), lora_rank)
        magnitude = 1 + torch.rand(len(weight))
        parts = {"lora_A.weight": a, "lora_B.weight": b, "lora_magnitude_vector": magnitude}
        tensors |= {f"base_model.model.{module}.{part}": tensor for part, tensor in parts.items()}
        direction = torch.nn.functional.normalize(weight + 3 / lora_rank * b @ a)
        weights[f"{module}.weight"] = magnitude[:, None] * direction
    save_file(weights, merged / "model.safetensors")
    save_file(tensors, tmp_path / WEIGHTS)
    ranks = {"r": 2, "rank_pattern": {r"4\.up_proj": 5, r"4\.down_proj": 5}}
    config = {"peft_type": "LORA", "lora_alpha": 3, "target_modules": modules, "use_dora": True, **ranks}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    [completion] = generate(engine(model, enable_lora=True, tensor_parallel_size=size), [tmp_path])
    assert_matches_reference(completion, merged, None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3-moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 3, "use_sliding_window": True, "sliding_window": 5},
        ),
        slow("qwen3-moe", {"num_experts": 128, "num_experts_per_tok": 8, "attention_bias": True}),
        slow("qwen3-moe", {"num_experts": 0}),
        slow("gpt-oss", {"attention_bias": False, "tie_word_embeddings": True, "intermediate_size": 64}),
        slow("gpt-oss", {"intermediate_size": 70}),  # Its matrices are transposed in more than one band.
    ],
)
def test_a_configs_options_match_transformers(engine, zoo, family, changes):
    model = zoo.model(family, **changes)
    assert_matches_reference(generate(engine(model), [None])[0], model, None)


def test_a_draft_with_int8_experts_guesses_its_own_model(engine, zoo):
    model = zoo.model("gpt-oss")
    llm = engine(model, speculative_config=drafted_by(model, 3, quantization="int8"))
    assert_matches_reference(generate(llm, [None], 24)[0], model, None)
    accepted = sum(len(verdict.token_ids) - 1 for step in inside(llm).steps for _, verdict in step)
    assert accepted > 0.6 * sum(inside(llm).proposal_lengths()) > 0


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt-oss", {"swiglu_limit": -1.0}, "swiglu_limit must be a positive number"),
        ("gpt-oss", {"num_experts_per_tok": 7}, "routes each token to 7 of its 6 experts"),
        ("mixtral", {"num_experts_per_tok": 0}, "routes each token to 0 of its 4 experts"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive number"),
        ("qwen3-moe", {"hidden_act": "relu"}, "hidden_act 'relu' is not supported"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_cause(engine, zoo, family, changes, cause):
    folder = zoo.copy(zoo.model(family))
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        engine(folder)


def runner_config(model):
    return resolve(EngineOptions(model=model, dtype="float32", enable_lora=True, max_lora_rank=64)).config.target


def test_slots_on_experts_take_memory_only_for_an_adapter_that_changes_them(zoo, tmp_path):
    model = zoo.model("qwen3-moe")
    config = runner_config(model)
    layers = tuple(replace(layer, ffn=replace(layer.ffn, intermediate_size=1)) for layer in config.spec.layers[:1])
    narrow = replace(config.spec, layers=layers + config.spec.layers[1:])
    assert narrow.unit_lora_bytes("float32") == config.spec.unit_lora_bytes("float32")

    [decoder] = Ranks(config, size=1, num_blocks=1).decoders
    slots = decoder._layers[0].ffn._down_proj._slots
    on_experts = save_adapter(model, tmp_path / "experts", target_modules=[], target_parameters=STACKS, r=3)
    decoder.load_adapter(0, read_adapter(on_experts, config))
    assert {slot: lora.a.shape for slot, lora in slots._loras.by_slot.items()} == {0: (12, 1, 3, 22)}
    held = weakref.ref(slots._loras.by_slot[0].a)
    decoder.load_adapter(0, read_adapter(zoo.adapter(model, modules=ATTENTION), config))
    assert held() is None


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [], "target_parameters": STACKS[1:], "r": 3},
        slow({"target_modules": ["q_proj"], "modules_to_save": ["0.mlp.experts"]}),
    ],
)
def test_an_adapter_on_experts_is_refused_unless_it_leaves_the_steps_their_memory(zoo, tmp_path, monkeypatch, options):
    model = zoo.model("qwen3-moe")
    config = runner_config(model)
    folder = save_adapter(model, tmp_path, **options)
    needed = sum(tensor.nbytes for name, tensor in load_file(folder / WEIGHTS).items() if ".experts." in name)
    adapter = read_adapter(folder, config)
    [decoder] = Ranks(config, size=1, num_blocks=1).decoders
    decoder.working_bytes = 1000

    def load(adapter, unused_bytes):
        monkeypatch.setattr(host, "unused_bytes", lambda device: unused_bytes)
        decoder.load_adapter(0, adapter)

    with pytest.raises(AdapterError, match=r"matrices on the experts need .* GiB more on each rank"):
        load(adapter, needed + 999)
    load(adapter, needed + 1000)
    load(adapter, 0)  # It takes the place of one as large.
    load(read_adapter(zoo.adapter(model, modules=ATTENTION), config), 0)


def test_a_replayed_step_follows_new_tokens_and_a_new_adapter(zoo, tmp_path, monkeypatch):
    model = zoo.model("gpt-oss")
    config = runner_config(model)
    recorded, fresh = (Ranks(config, size=1, num_blocks=1).decoders[0] for _ in range(2))
    if not isinstance(recorded.kernels, NativeKernels):
        pytest.skip("only the C++ back ends replay")

    def step(decoder, lora_rank):
        folder = save_adapter(
            model, tmp_path / str(lora_rank), target_modules=[], target_parameters=STACKS, r=lora_rank
        )
        decoder.load_adapter(0, read_adapter(folder, config))
        return decoder.forward(flatten([Chunk(tuple(PROMPT[lora_rank:][:4]), 0, (0,))], decoder.kernels, [0]))

    step(recorded, 2)
    expected = step(fresh, 5)
    monkeypatch.delattr(Moe, "__call__")
    assert torch.equal(step(recorded, 5), expected)
