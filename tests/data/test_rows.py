"""Rows on their way from Arrow through an in-process engine, and the processor's config. No test here starts Ray."""

import asyncio
import importlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from outrider import LLM, AdapterError, ConfigError, LoRARequest, RequestError, SamplingParams
from outrider.api.base import frontend_of
from outrider.data import OutriderProcessorConfig, build_processor
from outrider.data.answering import RowAnswerer
from outrider.data.resources import leave_a_cpu
from outrider.data.rows import ERROR_FIELD, postprocess_row, preprocess_row, unpack
from support import local
from support.zoo import prompt_ids, words

GREEDY = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def llm(target):
    with local.start(LLM, target, enable_lora=True, max_loras=2, max_model_len=48) as llm:
        yield llm
        local.check_idle(llm)


@pytest.fixture
def answerer(llm, target):
    def make(builder_kwargs=None, **fields):
        config = OutriderProcessorConfig(model_source=target, **fields)
        return RowAnswerer(frontend_of(llm), config.row_settings(builder_kwargs or {}))

    return make


def run(answerer, rows, preprocess=None, postprocess=None):
    """Takes one batch through the functions that a processor maps over a dataset."""
    answered = answerer.answer([unpack(preprocess_row(dict(row), preprocess)) for row in rows])
    return [postprocess_row(row, postprocess, True) for row in answered]


def chat(seed):
    return [{"role": "user", "content": words(prompt_ids(5, seed))}]


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def generated(rows):
    assert [row[ERROR_FIELD] for row in rows] == [""] * len(rows)
    return [row["generated_text"] for row in rows]


def test_rows_from_arrow_get_the_text_of_chat_on_their_own_adapter(llm, answerer, zoo, target):
    adapter = zoo.adapter(target)
    settings = [
        {"temperature": 0, "max_tokens": 3, "logit_bias": {"7": 100.0}},
        {"seed": 2**62 + 1, "temperature": 0.9, "ignore_eos": True},  # Arrow gives it a max_tokens of None.
        {"seed": 5, "top_k": 9, "max_tokens": 5.0, "logit_bias": {"9": 2.0}, "stop_token_ids": [3, 4]},
        {"temperature": 0, "max_tokens": 6},
    ]
    models = [None, adapter.name, str(target), adapter.name]
    given = [{"id": i, "messages": chat(i), "sampling_params": settings[i], "model": models[i]} for i in range(4)]
    rows = run(answerer(dynamic_lora_loading_path=adapter.parent), pa.Table.from_pylist(given).to_pylist())

    loras = [None, LoRARequest("own", 1, adapter)] * 2
    expected = llm.chat([chat(i) for i in range(4)], [SamplingParams(**s) for s in settings], False, loras)
    assert generated(rows) == texts(expected)
    assert generated(rows)[3] != texts(llm.chat(chat(3), SamplingParams(**settings[3]), False))[0]
    for index, (row, output) in enumerate(zip(rows, expected, strict=True)):
        token_ids = output.outputs[0].token_ids
        assert (row["id"], row["prompt"], row["prompt_token_ids"]) == (index, output.prompt, output.prompt_token_ids)
        assert (row["generated_tokens"], row["num_generated_tokens"]) == (token_ids, len(token_ids))
        assert row["num_input_tokens"] == len(output.prompt_token_ids)


def test_settings_from_preprocess_reach_the_engine_as_written(llm, answerer):
    settings = {"temperature": 0, "max_tokens": None, "ignore_eos": True, "logit_bias": {7: -5}, "logprobs": 1}

    def preprocess(row):
        params = settings | {"detokenize": False, "stop_token_ids": np.array([0])}
        return {"messages": np.array(chat(row["id"])), "sampling_params": params, "model": float("nan")}

    [row] = run(answerer(), [{"id": 1}], preprocess)
    [sample] = llm.chat(chat(1), SamplingParams(**settings, stop_token_ids=[0]), False)[0].outputs
    assert (row["generated_text"], row["num_input_tokens"] + row["num_generated_tokens"]) == (sample.text, 48)
    first = sample.token_ids[0]
    assert row["logprobs"][0][first]["logprob"] == sample.logprobs[0][first].logprob
    assert run(answerer(detokenize_stage=False), [{"id": 1}], preprocess)[0]["generated_text"] == ""


def test_the_template_gets_its_variables_and_continues_a_last_assistant_message(answerer):
    template = "{{ a }} {{ b }}{% for m in messages %} {{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %} w5{% endif %}"
    stage = {"chat_template": template, "chat_template_kwargs": {"b": "w9"}}
    question = [{"role": "user", "content": "w20"}]
    rows = [
        {"messages": m, "sampling_params": GREEDY}
        for m in (question, [*question, {"role": "assistant", "content": "w21"}])
    ]
    answered = run(answerer({"chat_template_kwargs": {"a": "w7", "b": "w8"}}, chat_template_stage=stage), rows)
    assert [row["prompt"] for row in answered] == ["w7 w9 w20 w5", "w7 w9 w20 w21"]


def test_without_the_template_a_row_gives_a_prompt_or_its_tokens(llm, answerer):
    ids = prompt_ids(6)
    rows = [
        {"prompt": words(ids)},
        {"tokenized_prompt": np.array(ids, dtype=float), "prompt": None},
        {"tokenized_prompt": ids, "tokenization_kwargs": {"truncation": True, "max_length": 2}},
        {"tokenized_prompt": ids[:3], "prompt": "w9"},
    ]
    answered = run(
        answerer(chat_template_stage=False, tokenize_stage=False), rows, lambda _: {"sampling_params": GREEDY}
    )
    expected = llm.generate([words(ids), ids, ids[-2:], ids[:3]], SamplingParams(**GREEDY), use_tqdm=False)
    assert [row["prompt_token_ids"] for row in answered] == [output.prompt_token_ids for output in expected]
    assert generated(answered) == texts(expected)


BAD_FIELDS = [
    ({"messages": None}, "the row has no messages"),
    ({"messages": "w9"}, "messages must be a non-empty list"),
    ({"messages": [{"role": "user", "content": 5}]}, "neither a string nor a list"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
    ({"messages": [{"role": "user", "content": "w9 " * 60}]}, "leave no room for output"),
    ({"sampling_params": {"temperatur": 0}}, "did you mean 'temperature'"),
    ({"sampling_params": {"n": 2}}, "a row holds one answer"),
    ({"sampling_params": "greedy"}, "sampling_params must be a dict"),
    ({"model": "missing"}, "there is no folder"),
    ({"model": "../other"}, "outside dynamic_lora_loading_path"),
    ({"model": 7}, "model must be a string"),
    ({"multimodal_data": {"image": [b""]}}, "only text is supported"),
    ({"tokenization_kwargs": {"padding": True}}, "unknown tokenization_kwargs key"),
]


def test_a_bad_row_fills_its_error_alone_and_arrow_can_store_it_beside_good_ones(llm, answerer, tmp_path):
    good = {"messages": chat(0), "sampling_params": GREEDY, "model": ""}
    rows = [good, *(good | fields for fields, _ in BAD_FIELDS), good]
    tolerant = answerer(should_continue_on_error=True, dynamic_lora_loading_path=tmp_path)
    first, *failed, last = run(tolerant, rows)
    assert generated([first, last]) == texts(llm.chat([chat(0)] * 2, SamplingParams(**GREEDY), False))
    for row, (_, cause) in zip(failed, BAD_FIELDS, strict=True):
        assert cause in row[ERROR_FIELD]
        assert (row.keys(), row["generated_text"]) == (first.keys(), "")
    assert pa.Table.from_pylist([first, *failed]).num_rows == 1 + len(BAD_FIELDS)

    kept, skipped = run(tolerant, rows[:2], postprocess=lambda row: {"count": row["num_input_tokens"]})
    assert kept == {"count": first["num_input_tokens"], ERROR_FIELD: ""}
    assert skipped.keys() == first.keys()
    assert run(answerer(), [skipped], lambda _: {"sampling_params": GREEDY}) == [skipped]  # A later stage passes it.


def test_a_bad_row_fails_the_batch_with_its_cause_and_its_fields(answerer):
    with pytest.raises(RequestError, match=r"top_p=2.*'id': 41"):
        run(answerer(), [{"id": 41, "messages": chat(0), "sampling_params": {"top_p": 2}}])
    with pytest.raises(AdapterError, match="there is no folder"):
        run(answerer(), [{"messages": chat(0), "model": "/no/such/adapter"}])


@pytest.mark.parametrize(("limit", "largest"), [(None, 6), (4, 4)])
def test_concurrent_batches_share_the_engines_steps_up_to_max_pending_requests(llm, answerer, limit, largest):
    engine = local.inside(llm)
    shared = answerer(max_pending_requests=limit)
    params = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}

    async def wait_for_both_batches(_):
        engine.before_verify = None
        while (stats := await engine.stats()).num_running + stats.num_waiting < largest:
            await asyncio.sleep(0.001)

    engine.steps.clear()
    engine.before_verify = wait_for_both_batches
    with ThreadPoolExecutor(2) as threads:
        batch = [{"messages": chat(i), "sampling_params": params} for i in range(3)]
        one, other = threads.map(run, [shared] * 2, [batch] * 2)
    assert generated(one) == generated(other)
    assert max(map(len, engine.steps)) == largest


def test_rays_arguments_become_engine_options():
    config = OutriderProcessorConfig(
        model_source="org/model",
        engine_kwargs={"tensor_parallel_size": 2, "pipeline_parallel_size": 1, "enable_chunked_prefill": True},
        accelerator_type="H100",
        placement_group_config={"bundles": [{"CPU": 3, "GPU": 1}] * 2},
        dynamic_lora_loading_path="/adapters",
        concurrency=(1, 4),
    )
    options = config.engine_options()
    assert (options.model, options.accelerator_type, options.device) == ("org/model", "H100", "cuda")
    assert (options.cpus_per_rank, options.enable_lora, options.draft_placement) == (3, True, "shared")
    assert config.concurrent_batches(max_num_seqs=256) == 16


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"batchsize": 4}, "did you mean 'batch_size'"),
        ({"task_type": "embed"}, "task_type='embed'"),
        ({"concurrency": (3, 2)}, "minimum above its maximum"),
        ({"engine_kwargs": {"max_num_seq": 4}}, "did you mean 'max_num_seqs'"),
        ({"engine_kwargs": {"model": "other"}}, "model='other'"),
        ({"engine_kwargs": {"pipeline_parallel_size": 2}}, "pipeline_parallel_size=2"),
        ({"prepare_multimodal_stage": True}, "only text"),
        ({"tokenize_stage": {"model_source": "other"}}, "set tokenizer in engine_kwargs"),
        ({"placement_group_config": {"bundle_per_worker": {"GPU": 1}, "strategy": "SPREAD"}}, "strategy='SPREAD'"),
        ({"placement_group_config": {"bundles": [{"TPU": 1}]}}, "'TPU'"),
        ({"dynamic_lora_loading_path": "gs://bucket"}, "neither a local path nor an s3:// URL"),
    ],
)
def test_an_argument_that_cannot_be_served_is_refused(fields, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        OutriderProcessorConfig(model_source="org/model", **fields)


def test_an_unknown_builder_argument_is_refused():
    with pytest.raises(ConfigError, match="did you mean 'chat_template_kwargs'"):
        build_processor(OutriderProcessorConfig(model_source="org/model"), builder_kwargs={"chat_template_kwarg": {}})


def test_the_engines_leave_one_cpu_for_tasks():
    def cpus_per_rank(given, total_cpus):
        config = OutriderProcessorConfig(model_source="org/model", engine_kwargs={"cpus_per_rank": given})
        return leave_a_cpu(config.engine_options(), 2, total_cpus).cpus_per_rank

    assert [cpus_per_rank(None, 2), cpus_per_rank(1, 2), cpus_per_rank(1, 4)] == [None, 0.49, 1]
    assert cpus_per_rank(8, 2) == 8  # The cluster may still grow.
    with pytest.raises(ConfigError, match="Ray has 1 CPU"):
        cpus_per_rank(None, 1)


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "outrider.data")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"outrider\[data\]"):
        importlib.import_module("outrider.data")
