"""Activated LoRA against peft's `generate`, and the cached blocks that it shares with the base model."""

from functools import cache

import peft
import pytest
import torch

from outrider import AdapterError, LoRARequest
from support import reference
from support.local import drafted_by, greedy
from support.tuned import save_adapter
from support.zoo import VOCAB, edit_json, prompt_ids

slow = pytest.mark.slow
CALL = [251, 252, 253]  # `prompt_ids` never has these tokens.
STEM = prompt_ids(22)
PROMPT = [*STEM, *CALL, *prompt_ids(9)]
COUNT = 5


@pytest.fixture(scope="module")
def activated(tmp_path_factory):
    @cache
    def save(model, seed=0, invocation=tuple(CALL), **options):
        options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
        options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", **options}
        folder = tmp_path_factory.mktemp("activated")
        return save_adapter(model, folder, seed, alora_invocation_tokens=list(invocation), **options)

    return save


@cache
@torch.inference_mode()
def generated(model, adapter, prompt):
    """Returns peft's greedy tokens, and its log-probabilities for the prompt and at each of those tokens."""
    settings = {"max_new_tokens": COUNT, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    token_ids = torch.tensor([prompt])
    output = reference._model(model, adapter).generate(
        input_ids=token_ids, attention_mask=torch.ones_like(token_ids), do_sample=False, **settings
    )
    logits = torch.cat([reference.logits(model, prompt, adapter)[:-1], *output.logits])
    return output.sequences[0, len(prompt) :].tolist(), logits.log_softmax(-1)


def checked(llm, model, *cases, **settings):
    """Runs pairs of an adapter and a prompt together, compares them with peft, and returns their cached tokens."""
    loras = [adapter and LoRARequest(adapter.name, 1, adapter) for adapter, _ in cases]
    outputs = llm.generate([prompt for _, prompt in cases], greedy(COUNT, logprobs=-1, **settings), lora_request=loras)
    for (adapter, prompt), output in zip(cases, outputs, strict=True):
        token_ids, expected = generated(model, adapter, tuple(prompt))
        for sample in output.outputs:
            assert sample.token_ids == token_ids
            tables = [*(output.prompt_logprobs or [None])[1:], *sample.logprobs]
            got = torch.tensor([[table[token].logprob for token in range(len(table))] for table in tables])
            torch.testing.assert_close(got, expected[-len(got) :], atol=5e-4, rtol=0)
    return [output.num_cached_tokens for output in outputs]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"max_num_batched_tokens": 11}),  # A chunk of the first prompt ends just before the invocation.
        *(pytest.param(family, {"tensor_parallel_size": 2}, marks=slow) for family in ("qwen3.5", "gemma3")),
    ],
    ids=str,
)
def test_it_applies_from_the_last_invocation_or_nowhere(engine, zoo, activated, family, options):
    model = zoo.model(family)
    adapter = activated(model)
    llm = engine(model, enable_lora=True, block_size=4, speculative_config=drafted_by(model, 2), **options)
    prompts = [PROMPT, [*PROMPT, *CALL], [*CALL, *STEM], [*STEM, *CALL[:2]], CALL[:1]]
    cases = [*((adapter, prompt) for prompt in prompts), (None, PROMPT)]
    checked(llm, model, *cases, prompt_logprobs=-1)
    checked(llm, model, *cases, n=2, temperature=1, top_k=1)
    assert not torch.allclose(generated(model, adapter, tuple(PROMPT))[1], generated(model, None, tuple(PROMPT))[1])


@pytest.mark.parametrize("runs_ahead", ["1", pytest.param("0", marks=slow)])
def test_the_blocks_before_the_invocation_are_the_base_models(engine, target, activated, monkeypatch, runs_ahead):
    monkeypatch.setenv("OUTRIDER_RUN_AHEAD", runs_ahead)
    adapter = activated(target)
    llm = engine(target, enable_lora=True, block_size=4, speculative_config={"method": "none"})
    for case, num_cached in [
        ((adapter, PROMPT), 0),
        ((None, PROMPT), 20),  # The block that holds the invocation is the adapter's own.
        ((adapter, PROMPT), 32),
        ((adapter, [*PROMPT, *CALL]), 32),  # With a later invocation, the first is plain text, as for the base model.
        ((activated(target, 1, tuple(CALL[1:])), PROMPT), 20),
        ((adapter, [*STEM, *CALL[:2]]), 20),
        ((None, [*CALL, *STEM]), 0),
        ((adapter, [*CALL, *STEM]), 0),
    ]:
        assert checked(llm, target, case) == [num_cached]


@pytest.mark.parametrize(
    ("options", "num_cached"),
    [
        ({"modules_to_save": ("embed_tokens", "input_layernorm", "down_proj"), "target_modules": ("q_proj",)}, 0),
        pytest.param({"modules_to_save": ("lm_head",)}, 20, marks=slow),
        pytest.param({"trainable_token_indices": (STEM[0], *CALL)}, 0, marks=slow),
        pytest.param({"target_modules": ("v_proj", "lm_head"), "lora_bias": True}, 20, marks=slow),
    ],
    ids=str,
)
def test_replaced_weights_apply_to_the_whole_text(engine, target, activated, options, num_cached):
    adapter = activated(target, **options)
    llm = engine(target, enable_lora=True, block_size=4)
    checked(llm, target, (None, PROMPT))
    assert checked(llm, target, (adapter, PROMPT)) == [num_cached]
    checked(llm, target, (adapter, PROMPT), (adapter, STEM), (None, PROMPT), prompt_logprobs=-1)


@slow
def test_an_activated_lora_from_tensors_equals_its_folder(engine, target, activated):
    folder = activated(target)
    model = reference._model(target, folder)
    tensors = peft.get_peft_model_state_dict(model)
    lora = LoRARequest("a", 1, peft_config=model.peft_config["default"], tensors=tensors)
    llm = engine(target, enable_lora=True, block_size=4)
    checked(llm, target, (None, PROMPT))
    [output] = llm.generate([PROMPT], greedy(COUNT), lora_request=lora)
    assert output.outputs[0].token_ids == generated(target, folder, tuple(PROMPT))[0]
    assert output.num_cached_tokens == 20


def test_what_peft_would_not_compute_alike_is_refused_with_the_cause(engine, zoo, tmp_path):
    model = zoo.model("qwen2")
    llm = engine(model, enable_lora=True)
    head = {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"], "vocab_size": VOCAB + 2}
    cases = {
        "use_dora": ({"use_dora": True}, {}),
        "a LoRA on model.embed_tokens": ({"target_modules": ["embed_tokens"]}, {}),
        "saved bias": ({"bias": "all"}, {}),
        "added tokens": (head, {}),
        "task_type": ({}, {"task_type": None}),
        f"the token {VOCAB}": ({}, {"alora_invocation_tokens": [VOCAB]}),
    }
    for index, (cause, (options, changes)) in enumerate(cases.items()):
        folder = save_adapter(model, tmp_path / str(index), **{"target_modules": ["q_proj"], **options})
        changes = {"alora_invocation_tokens": CALL, "task_type": "CAUSAL_LM", **changes}
        edit_json(folder / "adapter_config.json", **changes)
        with pytest.raises(AdapterError, match=f"alora_invocation_tokens .*{cause}"):
            llm.generate([PROMPT], greedy(1), lora_request=LoRARequest(folder.name, 1, folder))
