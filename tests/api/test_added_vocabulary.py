"""Adapters that bring tokens, a tokenizer, a chat template and end tokens of their own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import AdapterError, LoRARequest, RequestError, SamplingParams
from support import reference, speculators
from support.local import drafted_by, greedy, inside, ngram, tokens
from support.tuned import ADDED, WEIGHTS, as_new_embeddings, save_adapter, save_added_tokenizer
from support.zoo import ATTENTION, VOCAB, prompt_ids, words

A, B, C, END = range(VOCAB, VOCAB + 4)
PROMPT = [A, *prompt_ids(5) * 3, B]
OPTIONS = {"enable_lora": True, "max_loras": 2, "enable_prefix_caching": False}


def both_forms(model, root):
    """Returns one adapter in two forms: with resized embeddings, and with the older new_embeddings file."""
    resized = save_adapter(
        model, root / "resized", 1, VOCAB + 4, target_modules=[*ATTENTION, "embed_tokens", "lm_head"]
    )
    save_added_tokenizer(model, resized)
    older = as_new_embeddings(resized, root / "older", VOCAB)
    return LoRARequest("resized", 1, resized), LoRARequest("older", 2, older)


@pytest.fixture(scope="module")
def forms(target, tmp_path_factory):
    return both_forms(target, tmp_path_factory.mktemp("added"))


def check_mixed_batch(llm, model, forms):
    """Checks a batch of base and adapter requests, each with and without proposals, against the reference."""
    for lora in forms:
        llm.generate([PROMPT], greedy(1), lora_request=lora)
    inside(llm).steps.clear()
    mix = [(lora, k) for lora in (None, *forms) for k in (None, 0)]
    prompts = [PROMPT if lora else PROMPT[1:-1] for lora, _ in mix]
    params = [greedy(32, num_speculative_tokens=k, logprobs=-1, prompt_logprobs=1) for _, k in mix]
    outputs = llm.generate(prompts, params, lora_request=[lora for lora, _ in mix])
    for output, prompt, (lora, _) in zip(outputs, prompts, mix, strict=True):
        sample = output.outputs[0]
        rows = reference.logits(model, prompt + sample.token_ids, lora and forms[0].lora_path).log_softmax(-1)
        assert sample.token_ids == rows.argmax(1)[len(prompt) - 1 : -1].tolist()
        assert (max(sample.token_ids) >= VOCAB) == (lora is not None)
        assert all(table.keys() == {*range(VOCAB + 4 * bool(lora))} for table in sample.logprobs)
        text = prompt + sample.token_ids
        tables = output.prompt_logprobs + sample.logprobs
        scored = torch.tensor([table[token].logprob for token, table in zip(text[1:], tables[1:], strict=True)])
        torch.testing.assert_close(scored, rows[range(len(text) - 1), text[1:]], atol=5e-4, rtol=0)

    steps = [[item for item, _ in step] for step in inside(llm).steps]
    assert any(len({(item.adapter_slot is None, item.num_proposed > 0) for item in step}) == 4 for step in steps)
    emitted = outputs[2].outputs[0].token_ids
    first_added = next(position for position, token in enumerate(emitted) if token >= VOCAB)
    later = [i for step in steps for i in step if i.num_proposed and i.metadata.output_position > first_added]
    assert len({item.adapter_slot for item in later} - {None}) == 2
    return outputs


def test_both_forms_are_served_with_a_draft_that_lacks_their_tokens(engine, target, forms):
    llm = engine(target, speculative_config=drafted_by(target, 3), **OPTIONS)
    check_mixed_batch(llm, target, forms)
    drafts = [pair for call in inside(llm).drafts for pair in call]
    assert any(max(item.chunk.token_ids) >= VOCAB and len(proposal) == 3 for item, proposal in drafts)
    assert max(token for _, proposal in drafts for token in proposal) < VOCAB


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 8])
def test_both_forms_are_served_on_mixtral_with_lookup(engine, zoo, tmp_path, size):
    model = zoo.model("mixtral", num_attention_heads=8)
    llm = engine(model, tensor_parallel_size=size, speculative_config=ngram(3), **OPTIONS)
    check_mixed_batch(llm, model, both_forms(model, tmp_path))


def test_settings_may_name_added_tokens_under_every_kind_of_draft(engine, zoo, forms, target, tmp_path):
    settings = {"repetition_penalty": 1.2, "logit_bias": {C: 4}, "min_tokens": 20, "stop_token_ids": [B]}
    params = SamplingParams(max_tokens=20, seed=1, **settings)
    expected = tokens(engine(target, **OPTIONS).generate([PROMPT], params, lora_request=forms[0]))
    assert C in expected[0]
    drafts = {"draft_model": zoo.small_draft()}
    for method, save in (("mlp_speculator", speculators.save_mlp), ("eagle3", speculators.save_eagle)):
        drafts[method] = save(tmp_path / method, target)
    for config in (drafted_by(folder, 2, method=method) for method, folder in drafts.items()):
        [output] = engine(target, speculative_config=config, **OPTIONS).generate(
            [PROMPT], params, lora_request=forms[0]
        )
        assert tokens([output]) == expected and output.metrics.speculation.num_drafts > 10


def test_the_adapters_tokenizer_template_and_end_token_apply_to_its_requests_alone(engine, target, forms):
    llm = engine(target, **OPTIONS)
    chat = [{"role": "user", "content": "w9 <c>"}]
    own, older, base = llm.chat([chat] * 3, greedy(24), lora_request=[*forms, None])
    assert [o.prompt_token_ids for o in (own, older, base)] == [[A, 9, C, B], [4, 9, C, 5], [4, 9, 0, 5]]
    spelled = [ADDED[token - VOCAB] if token >= VOCAB else words([token]) for token in own.outputs[0].token_ids]
    assert own.outputs[0].text.split() == [word for word in spelled if word != "<end>"]
    assert {*ADDED} & {*own.outputs[0].text.split()}

    ending = SamplingParams(temperature=0, max_tokens=3, logit_bias={END: 100}, logprobs=0)
    own, older, base = llm.generate(["w9"] * 3, ending, lora_request=[*forms, None])
    assert (own.outputs[0].token_ids, own.outputs[0].finish_reason, own.outputs[0].text) == ([END], "stop", "")
    assert own.outputs[0].logprobs[0][END].decoded_token.strip() == "<end>"
    assert older.outputs[0].text.split() == ["<end>"] * 3
    assert f"token ids run from 0 to {VOCAB - 1}" in base.error
    with pytest.raises(RequestError, match=f"holds {END + 1}"):
        llm.generate([[END + 1]], lora_request=forms[0])


def test_an_adapter_may_bring_only_a_template_or_only_end_tokens(engine, zoo, target):
    folder = zoo.copy(zoo.adapter(target))
    chat = [{"role": "user", "content": "w9"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "w7 {{ messages[0].content }}"}))
    [first] = reference.greedy(target, [7, 9], 1, zoo.adapter(target))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    lora = LoRARequest("x", 1, folder)
    params = SamplingParams(temperature=0)
    [output] = engine(target, **OPTIONS).chat(chat, params, lora_request=lora)
    assert (output.prompt_token_ids, output.outputs[0].token_ids) == ([7, 9], [first])
    [output] = engine(target, chat_template="w8 {{ 'w3' }}", **OPTIONS).chat(chat, params, lora_request=lora)
    assert output.prompt_token_ids == [8, 3]


def test_a_tied_model_needs_only_the_new_tokens_rows(engine, zoo, tmp_path):
    model = zoo.model("llama-tied-biased")
    folder = save_adapter(
        model, tmp_path, 0, VOCAB + 4, target_modules=["q_proj"], trainable_token_indices=[A, B, C, END]
    )
    expected = reference.greedy(model, PROMPT, 12, folder)
    slim = zoo.copy(folder)
    save_file({k: v for k, v in load_file(folder / WEIGHTS).items() if "lora_" in k or "delta" in k}, slim / WEIGHTS)
    llm = engine(model, tensor_parallel_size=2, **OPTIONS)
    loras = [LoRARequest("whole", 1, folder), LoRARequest("slim", 2, slim)]
    assert tokens(llm.generate([PROMPT] * 2, greedy(12), lora_request=loras)) == [expected] * 2


def test_added_vocabulary_that_is_not_whole_is_refused(engine, zoo, target, forms, tmp_path):
    headless = save_adapter(target, tmp_path / "headless", 0, VOCAB + 4, target_modules=["embed_tokens"])
    rowless = zoo.copy(forms[1].lora_path)
    misnumbered = zoo.copy(forms[1].lora_path)
    garbled = zoo.copy(forms[0].lora_path)
    (rowless / "new_embeddings.safetensors").unlink()
    (misnumbered / "added_tokens.json").write_text('{"<a>": 300}')
    shutil.copy(garbled / "adapter_config.json", garbled / "tokenizer.json")
    llm = engine(target, **OPTIONS)
    for folder, cause in (
        (headless, "lacks rows of lm_head"),
        (rowless, "lacks rows of model.embed_tokens"),
        (misnumbered, "gives '<a>' the id 300"),
        (garbled, "cannot load the tokenizer"),
    ):
        with pytest.raises(AdapterError, match=cause):
            llm.add_lora(LoRARequest("x", 1, folder))
