"""Adapters that a trainer hands over as tensors: what they compute, and how long each version lives."""

import asyncio
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch

from outrider import LLM, AdapterError, AsyncLLM, LoRARequest
from outrider.api.adapters import tensors as tensor_reader
from outrider.api.base import frontend_of
from support.fine_tunes import exact_draft
from support.local import check_idle, drafted_by, greedy, inside, last, start
from support.logprobs import LONG_PROMPT, PROMPT
from support.policies import Policy
from support.serving import eventually

PARAMS = greedy(6, logprobs=0)
SOME = ["q_proj", "down_proj"]
KEY = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_llm(target):
    with start(LLM, target, enable_lora=True, max_loras=2, max_cpu_loras=2) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    check_idle(shared_llm)
    for name in shared_llm.list_loras():
        shared_llm.remove_lora(name)


@pytest.fixture
def policy(target):
    return Policy(target)


def run(llm, request, prompt=PROMPT):
    return llm.generate(prompt, PARAMS, lora_request=request, use_tqdm=False)[0]


def text(llm, request):
    return run(llm, request).outputs[0].token_ids


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"o_proj": 3}},
        ),
        (
            "llama",
            {"target_modules": SOME, "modules_to_save": ["lm_head", "norm"], "trainable_token_indices": PROMPT[:2]},
        ),
        ("llama", {"target_modules": [*SOME, "embed_tokens", "lm_head"], "vocab_size": 259}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["v_proj"], "lora_bias": True}),
        ("llama", {"alora_invocation_tokens": PROMPT[5:7], "task_type": "CAUSAL_LM"}),
        ("mixtral", {"target_modules": SOME[:1], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        pytest.param(
            "llama-tied-biased", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, marks=slow
        ),
        pytest.param("llama-tied-biased", {"target_modules": SOME, "bias": "all"}, marks=slow),
    ],
)
def test_each_kind_of_adapter_matches_peft(llm, engine, zoo, family, options):
    model = zoo.model(family)
    if family != "llama":
        llm = engine(model, enable_lora=True, tensor_parallel_size=2, speculative_config=drafted_by(model, 2))
    policy = Policy(model, **options)
    for _ in range(2):
        policy.assert_wrote(run(llm, policy.step()).outputs[0])


def test_the_config_may_be_an_object_a_dict_or_a_models_mapping(llm, policy):
    policy.step()
    config = policy.model.peft_config["default"]
    by_hand = {"r": 3, "lora_alpha": 5, "target_modules": config.target_modules}
    for given in (config, config.to_dict(), policy.model.peft_config, {"default": config.to_dict()}, by_hand):
        policy.assert_wrote(run(llm, policy.request("policy", 1, peft_config=given)).outputs[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
def test_tensors_may_have_any_float_type_need_grad_and_be_views(llm, policy, dtype):
    policy.step()
    given = {}
    for key, tensor in policy.tensors().items():
        tensor.copy_(tensor.to(dtype))
        given[key] = tensor.T.repeat(2, 1).to(dtype).requires_grad_()[: tensor.shape[1]].T
    policy.assert_wrote(run(llm, policy.request("policy", 1, tensors=given)).outputs[0])


def test_a_request_keeps_the_values_that_it_was_made_from(llm, policy):
    first = policy.step()
    second = policy.step()
    policy.model.peft_config["default"].lora_alpha = 50
    assert text(llm, first) != text(llm, second)
    policy.assert_wrote(run(llm, second).outputs[0])
    policy.num_steps = 0
    policy.step()
    policy.assert_wrote(run(llm, first).outputs[0])


def test_no_cached_prefix_crosses_versions(llm, policy):
    first = policy.step()
    remade = policy.request("policy", 1)
    renumbered = policy.request("policy", 7)
    rescaled = policy.request("policy", 7, peft_config=first.peft_config | {"lora_alpha": 9})
    policy.step()
    reusing_the_id = policy.request("policy", 7)
    requests = (first, first, remade, renumbered, rescaled, renumbered, reusing_the_id)
    outputs = [run(llm, request, LONG_PROMPT) for request in requests]
    assert [output.num_cached_tokens > 0 for output in outputs] == [False, True, True, False, False, True, False]
    policy.assert_wrote(outputs[-1].outputs[0], LONG_PROMPT)


def test_one_call_runs_more_versions_than_the_slots_and_the_cache_hold(llm, policy):
    versions = []
    expected = []
    for number in (1, 2, 2, 3, 3):
        policy.step()
        versions.append(policy.request("policy", number))
        policy.assert_wrote(sample := run(llm, versions[-1]).outputs[0])
        expected.append(sample)
    outputs = llm.generate([PROMPT] * 10, PARAMS, lora_request=versions * 2, use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [sample.token_ids for sample in expected] * 2
    assert [output.lora_request.lora_int_id for output in outputs] == [1, 2, 2, 3, 3] * 2


def test_a_name_keeps_its_version_through_eviction_until_it_is_removed(llm, policy):
    llm.add_lora(policy.step())
    expected = text(llm, LoRARequest("policy", 1))
    [digest] = (cached := frontend_of(llm).adapters.cache.adapters)
    for name in "abc":
        run(llm, policy.step(name))
    assert digest not in cached
    assert text(llm, LoRARequest("policy", 1, load_inplace=True)) == expected
    assert llm.list_loras()["policy"] == ""
    llm.remove_lora("policy")
    with pytest.raises(AdapterError, match="is not loaded"):
        run(llm, LoRARequest("policy", 1))


@slow
def test_a_new_name_for_each_update_keeps_only_the_newest_versions_and_those_of_add_lora(llm, policy, monkeypatch):
    monkeypatch.setattr(tensor_reader, "_SPARE_NAMES", 1)
    llm.add_lora(policy.step("added"))
    added_text = text(llm, policy.step("added"))
    first = policy.step("first")
    first_text = text(llm, first)
    copies = []
    for name in "abcde":
        run(llm, version := policy.step(name))
        copies.append(weakref.ref(version.tensors))
    assert [*llm.list_loras()] == ["added", "c", "d", "e"]
    eventually(lambda: [copy() is None for copy in copies] == [True, True, False, False, False], 5)
    with pytest.raises(AdapterError, match="'first' has been unloaded to make room"):
        run(llm, LoRARequest("first", 3))
    llm.remove_lora("a")
    assert text(llm, LoRARequest("added", 2)) == added_text
    assert text(llm, first) == text(llm, LoRARequest("first", 3)) == first_text


def test_an_earlier_id_takes_the_name_back_only_through_add_lora(llm, policy):
    first = policy.step()
    texts = [text(llm, first), text(llm, policy.step())]
    assert [text(llm, first), text(llm, LoRARequest("policy", 2))] == texts
    with pytest.raises(AdapterError, match="holds the tensors of lora_int_id=2, not of 1"):
        run(llm, LoRARequest("policy", 1))
    llm.add_lora(first)
    assert text(llm, LoRARequest("policy", 1)) == texts[0] != texts[1]


@pytest.mark.parametrize("level", [1, 2])
def test_a_version_may_be_added_during_sleep_and_earlier_ones_outlast_it(llm, policy, level):
    first = policy.step()
    expected = text(llm, first)
    llm.sleep(level)
    llm.add_lora(policy.step())
    llm.wake_up()
    assert text(llm, first) == expected
    policy.assert_wrote(run(llm, LoRARequest("policy", 2)).outputs[0])


def test_a_name_may_pass_between_a_folder_and_tensors(llm, zoo, target, policy):
    on_disk = LoRARequest("policy", 1, zoo.adapter(target))
    expected = text(llm, on_disk)
    policy.assert_wrote(run(llm, policy.step()).outputs[0])
    assert text(llm, on_disk) == text(llm, LoRARequest("policy", 9)) == expected


def test_a_pickled_request_is_the_same_version_and_is_not_read_again(llm, policy, monkeypatch):
    monkeypatch.setattr(tensor_reader, "read_adapter", read := mock.Mock(wraps=tensor_reader.read_adapter))
    sent = pickle.dumps(policy.step())
    for _ in range(3):
        output = run(llm, pickle.loads(sent))
        policy.assert_wrote(output.outputs[0])
    assert read.call_count == 1
    assert len(pickle.dumps(output)) < len(sent) / 10


def test_running_requests_end_on_their_version(engine, target, policy):
    llm = engine(target, AsyncLLM, enable_lora=True, max_loras=2)
    params = greedy(20, logprobs=0)

    async def main():
        first = policy.step()
        expected = await last(llm.generate(PROMPT, params, lora_request=first))
        is_updated = asyncio.Event()
        steps = inside(llm).steps
        steps.clear()

        async def hold(_):
            if steps:
                await is_updated.wait()

        async def release():
            is_updated.set()

        inside(llm).before_verify = hold
        running = llm.generate(PROMPT, params, lora_request=first)
        assert not (await anext(running)).finished
        await llm.add_lora(policy.step())
        await frontend_of(llm).ask(release())
        updated = await last(llm.generate(PROMPT, params, lora_request=LoRARequest("policy", 2)))
        policy.assert_wrote(updated.outputs[0])
        assert (await last(running)).outputs == expected.outputs != updated.outputs

    asyncio.run(main())


@pytest.mark.parametrize("interface", [LLM, AsyncLLM])
def test_a_replaced_version_is_freed_without_a_collection_although_its_outputs_are_kept(
    engine, target, policy, interface, request
):
    llm = engine(target, interface, enable_lora=True)
    gc.disable()
    request.addfinalizer(gc.enable)
    outputs = []
    copies = []
    for _ in range(4):
        version = policy.step()
        copies += [weakref.ref(version.tensors), weakref.ref(version.tensors[KEY].untyped_storage())]
        if interface is LLM:
            outputs.append(run(llm, version))
        else:
            outputs.append(asyncio.run(last(llm.generate(PROMPT, PARAMS, lora_request=version))))
    eventually(lambda: [copy() is not None for copy in copies] == [False] * 6 + [True] * 2, 5)
    assert len(frontend_of(llm).adapters.cache.adapters) == 1


def test_each_version_may_have_a_draft_of_its_own(engine, zoo, target, policy, tmp_path):
    llm = engine(target, enable_lora=True, speculative_config=drafted_by(zoo.model(seed=7), 3, max_drafts=1))
    policy.step()
    policy.model.save_pretrained(tmp_path / "adapter")
    version = policy.request("policy", 1, draft_path=exact_draft(target, tmp_path / "adapter"))
    llm.add_lora(version)
    eventually(lambda: run(llm, version).metrics.speculation.acceptance_rate == 1, 20)
    policy.assert_wrote(run(llm, version).outputs[0])


def with_value(tensor, value):
    changed = tensor.double()
    changed[-1, -1] = value
    return changed


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        *((lambda t, v=value: t | {KEY: with_value(t[KEY], v)}, f"{KEY} holds values that are not finite")
          for value in (torch.nan, torch.inf, -1e300)),
        (lambda tensors: tensors | {KEY: tensors[KEY].T}, f"{KEY} has shape"),
        (lambda tensors: tensors | {KEY: tensors[KEY].flatten()[:0]}, f"{KEY} has shape"),
        (lambda tensors: tensors | {KEY: tensors[KEY].int()}, f"{KEY} is torch.int32"),
        (lambda tensors: tensors | {KEY.replace(".1.", ".9."): tensors[KEY]}, "belong to no layer"),
        (lambda tensors: {key: value for key, value in tensors.items() if key != KEY}, f"{KEY} is missing"),
        (lambda _: {}, "holds no LoRA tensors"),
    ],
)  # fmt: skip
def test_bad_tensors_are_refused_and_the_old_version_keeps_serving(llm, policy, spoil, cause):
    llm.add_lora(policy.step())
    for number in (1, 2):
        bad = policy.request("policy", number, tensors=spoil(policy.tensors()))
        for use in (llm.add_lora, lambda request: run(llm, request)):
            with pytest.raises(AdapterError, match=f"adapter 'policy': .*{cause}"):
                use(bad)
    policy.assert_wrote(run(llm, LoRARequest("policy", 1)).outputs[0])


def test_a_value_that_overflows_the_models_dtype_is_refused(engine, target, policy):
    bad = policy.request("policy", 1, tensors=policy.tensors() | {KEY: with_value(policy.tensors()[KEY], 3.4e38)})
    with pytest.raises(AdapterError, match="not finite in bfloat16"):
        engine(target, enable_lora=True, dtype="bfloat16").add_lora(bad)


CONFIG = {"peft_type": "LORA"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tensors": None}, "needs both"),
        ({"peft_config": None}, "needs both"),
        ({"lora_path": "folder"}, "both were given"),
        ({"peft_config": "adapter_config.json"}, "LoraConfig or its dict, not str"),
        ({"peft_config": {"a": CONFIG, "b": CONFIG}}, "has 'a', 'b'"),
        ({"peft_config": {}}, "has none"),
        ({"tensors": torch.nn.Linear(1, 1)}, "get_peft_model_state_dict, not Linear"),
        ({"tensors": {KEY: [1.0]}}, "maps to list"),
        ({"tensors": {KEY: torch.empty(1, device="meta")}}, f"{KEY} cannot be copied"),
    ],
)
def test_bad_arguments_are_refused_when_the_request_is_made(fields, cause):
    with pytest.raises(AdapterError, match=cause):
        LoRARequest("policy", 1, **{"peft_config": CONFIG, "tensors": {}, **fields})
