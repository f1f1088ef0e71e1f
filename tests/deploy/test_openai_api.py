"""Tests the OpenAI API with the official client and with raw HTTP.

The tests share one server, which runs the real application over an in-process engine. A test whose outcome depends on
Serve's proxy is marked `also_on_serve`, and runs a second time, as a slow test, against a real Serve deployment.
"""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import ray
import requests

from outrider import LLM, LoRARequest, SamplingParams
from outrider.cli.main import main
from support import local, reference
from support.excesses import excesses
from support.letters import save_letters
from support.local import drafted_by, tokens
from support.loopback import loopback_server
from support.serving import KEY, deployed, eventually
from support.zoo import prompt_ids, words

PROMPT = prompt_ids(9)
HELLO = [{"role": "system", "content": "w9"}, {"role": "user", "content": "w10 w11"}]
CONTEXT = 16384
ENDLESS = {"prompt": PROMPT, "max_tokens": 16000, "ignore_eos": True}

# OpenAI's client marks its completions method as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
SERVE = pytest.param("on_serve", marks=[pytest.mark.slow, pytest.mark.starts_ray])
also_on_serve = pytest.mark.parametrize("server", ["on_loopback", SERVE], indirect=True)


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def root(zoo, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    for seed, name in enumerate(["a", "b", "lazy"], 1):
        shutil.copytree(zoo.adapter(model, seed), folder / name)
    shutil.copytree(zoo.adapter(model, r=32), folder / "too-wide")
    save_letters(shutil.copytree(folder / "a", folder / "letters"))
    (folder / "link").symlink_to(zoo.adapter(model))
    shutil.copytree(folder / "a", folder / "half-link")
    (folder / "half-link" / "adapter_config.json").unlink()
    (folder / "half-link" / "adapter_config.json").symlink_to(zoo.adapter(model) / "adapter_config.json")
    return folder


@pytest.fixture(scope="module")
def server_args(zoo, model, root):
    return {
        "model": str(model),
        "served_model_name": ["base", "alias"],
        "api_key": KEY,
        "lora_modules": [f"tuned={zoo.adapter(model)}"],
        "lora_root": str(root),
        "allow_runtime_lora_updating": True,
        "enable_auto_tool_choice": True,
        "tool_call_parser": "hermes",
        "reasoning_parser": "qwen3",
        "max_num_seqs": 64,
        "max_queued_requests": 16,
        "num_gpu_blocks_override": 8192,
        "speculative_config": drafted_by(zoo.blurred(model), 2),
    }


@pytest.fixture(scope="module")
def on_loopback(server_args):
    with loopback_server(**server_args) as server:
        yield server


@pytest.fixture(scope="module")
def on_serve(proxy, server_args):
    with deployed(proxy, "api", **server_args) as server:
        yield server


@pytest.fixture
def server(request):
    return request.getfixturevalue(getattr(request, "param", "on_loopback"))


@pytest.fixture(scope="module")
def llm(model):
    with local.start(LLM, model, enable_lora=True, max_model_len=256) as llm:
        yield llm


def is_idle(server):
    return not any(map(server.metric, ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")))


@pytest.mark.parametrize("name", ["base", "tuned"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_answers_equal_those_of_the_python_api(server, llm, zoo, model, endpoint, stream, name):
    settings = {"seed": 7, "n": 2, "max_tokens": 20, "top_p": 0.9, "frequency_penalty": 0.5, "stop": ["w77"]}
    extra = {"top_k": 30, "repetition_penalty": 1.1}
    params = SamplingParams(**settings, **extra)
    lora = LoRARequest("t", 1, zoo.adapter(model)) if name == "tuned" else None
    settings |= {"model": name, "extra_body": extra | {"return_token_ids": True}, "stream": stream}
    if stream:
        settings["stream_options"] = {"include_usage": True}
    if endpoint == "chat":
        outputs = llm.chat(HELLO, params, lora_request=lora)
        answer = server.client.chat.completions.create(messages=HELLO, **settings)
    else:
        outputs = llm.generate([words(PROMPT), "w5"], params, lora_request=lora)
        answer = server.client.completions.create(prompt=[words(PROMPT), "w5"], **settings)

    parts = list(answer) if stream else [answer]
    got = {}
    for choice in (choice for part in parts for choice in part.choices):
        text, token_ids, finish_reason = got.get(choice.index, ("", [], None))
        assert finish_reason is None
        if endpoint == "chat":
            message = choice.delta if stream else choice.message
            assert message.role == (None if choice.index in got else "assistant")
        text += message.content if endpoint == "chat" else choice.text
        got[choice.index] = (text, token_ids + choice.token_ids, choice.finish_reason)
    samples = [sample for output in outputs for sample in output.outputs]
    assert got == {i: (sample.text, sample.token_ids, sample.finish_reason) for i, sample in enumerate(samples)}
    assert {part.model for part in parts} == {name} and len({part.id for part in parts}) == 1
    usage = parts[-1].usage
    assert usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
    assert usage.completion_tokens == sum(len(s.token_ids) for s in samples) == usage.total_tokens - usage.prompt_tokens


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_seed_gives_the_same_text_in_any_batch(server, route):
    def text(seed):
        body = {"messages": HELLO} if "chat" in route else {"prompt": PROMPT}
        response = server.post(route, **body, seed=seed, max_tokens=40, return_token_ids=True)
        return response.json()["choices"][0]["token_ids"]

    alone = text(7)
    for count in (1, 3, 7):
        with ThreadPoolExecutor(8) as threads:
            *others, batched = threads.map(text, [*range(10, 10 + count), 7])
        assert batched == alone and alone not in others


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt(server, model, max_tokens, stream):
    settings = {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": max_tokens, "stream": stream}
    answer = server.client.completions.create(model="alias", prompt=[PROMPT], **settings)
    choices = [part.choices[0] for part in (answer if stream else [answer])]
    text = PROMPT + reference.greedy(model, PROMPT, max_tokens)
    rows = reference.logits(model, text).log_softmax(-1)[:-1]
    logprobs = {key: [v for c in choices for v in getattr(c.logprobs, key)] for key in choices[0].logprobs.to_dict()}

    assert "".join(choice.text for choice in choices) == words(text) and choices[-1].finish_reason == "length"
    assert "".join(logprobs["tokens"]) == words(text)
    assert logprobs["text_offset"] == sorted(set(logprobs["text_offset"]))
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(rows[range(len(rows)), text[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
    assert stream or answer.usage.completion_tokens == max_tokens


def test_chat_logprobs_match_the_reference_and_vllms_extra_fields_work(server, model):
    prompt = [3, 9, 4, 10, 11, 5]
    extra = {"prompt_logprobs": 1, "return_token_ids": True, "request_id": "mine", "some_new_field": 1}
    settings = {"logprobs": True, "top_logprobs": 3, "temperature": 0, "max_tokens": 50, "max_completion_tokens": 2}
    answer = server.client.chat.completions.create(model="base", messages=HELLO, extra_body=extra, **settings)
    assert (answer.id, answer.prompt_token_ids, len(answer.prompt_logprobs)) == ("chatcmpl-mine", prompt, 6)
    first, _ = answer.choices[0].logprobs.content
    best = reference.logits(model, prompt)[-1].log_softmax(-1).topk(3)
    assert [top.token for top in first.top_logprobs] == [f" w{token}" for token in best.indices.tolist()]
    assert first.logprob == pytest.approx(float(best.values[0]), abs=1e-4)
    assert bytes(first.bytes).decode() == first.token

    assert server.complete(PROMPT, 4, truncate_prompt_tokens=3) == reference.greedy(model, PROMPT[-3:], 4)
    assert server.complete(PROMPT, 2, logit_bias={"8": 1e9, "9": 100, "7": 99}, allowed_token_ids=[7]) == [7, 7]
    named = server.post(
        "/v1/completions", prompt=PROMPT, logprobs=0, return_tokens_as_token_ids=True, allowed_token_ids=[7]
    )
    assert named.json()["choices"][0]["logprobs"]["tokens"] == ["token_id:7"] * 16
    begun = [*HELLO, {"role": "assistant", "content": "w12"}]
    settings = {
        "add_generation_prompt": False,
        "continue_final_message": True,
        "allowed_token_ids": [7],
        "max_tokens": 1,
    }
    echoed = server.post("/v1/chat/completions", messages=begun, echo=True, **settings)
    assert echoed.json()["choices"][0]["message"] == {"role": "assistant", "content": "w12 w7"}
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        e["usage"]["completion_tokens"] for e in server.events(prompt=PROMPT, ignore_eos=True, stream_options=options)
    ]
    assert counts == sorted(counts) and counts[-2:] == [16, 16]


def test_the_routes_for_models_tokens_version_and_docs(server, model):
    cards = {card["id"]: card for card in server.request("GET", "/v1/models").json()["data"]}
    assert [cards["base"][key] for key in ("root", "parent", "max_model_len")] == [str(model), None, CONTEXT]
    assert (cards["tuned"]["parent"], cards["tuned"]["max_model_len"]) == ("base", None)
    assert server.client.models.retrieve("alias").id == "alias"
    tokenized = server.post("/tokenize", prompt="w7 w8", return_token_strs=True).json()
    assert tokenized == {"count": 2, "max_model_len": CONTEXT, "tokens": [7, 8], "token_strs": ["w7", "w8"]}
    assert server.post("/tokenize", messages=HELLO).json()["tokens"] == [3, 9, 4, 10, 11, 5]
    assert server.post("/detokenize", tokens=[7, 8]).json() == {"prompt": "w7 w8"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.request("GET", "/version").json()["version"])
    assert "swagger" in server.request("GET", "/docs").text
    assert "/v1/chat/completions" in server.request("GET", "/openapi.json").json()["paths"]


@also_on_serve
def test_all_routes_but_health_and_metrics_need_the_key(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}, {"Authorization": "Bearer é"}):
        routes = ("/health", "/metrics", "/v1/models", "/version", "/docs", "/tokenize", "/v1/models/health")
        assert [server.request("GET", route, headers=headers).status_code for route in routes] == [200] * 2 + [401] * 5
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model="base", prompt="w5")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("endpoint", "changes", "status", "param"),
    [
        ("completions", {"prompt": [5] * (CONTEXT + 1)}, 400, "prompt"),
        ("completions", {"prompt": [5, 256]}, 400, "prompt"),
        ("completions", {"prompt": [5, "w5"]}, 400, "prompt"),
        ("completions", {"prompt": ["w5", ""]}, 400, "prompt"),
        ("completions", {"prompt": None}, 400, "prompt"),
        ("completions", {"prompt": "\ud800"}, 400, "prompt"),
        ("completions", {"max_tokens": CONTEXT}, 400, "max_tokens"),
        ("completions", {"max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"model": "absent"}, 404, "model"),
        ("completions", {"model": "../a"}, 404, "model"),
        ("completions", {"model": "too-wide"}, 400, "model"),
        ("completions", {"model": "link"}, 400, "model"),
        ("completions", {"temperature": -1}, 400, "temperature"),
        ("completions", {"top_p": "high"}, 400, "top_p"),
        ("completions", {"logit_bias": {"256": 1}}, 400, "logit_bias"),
        ("completions", {"logprobs": 21}, 400, "logprobs"),
        ("completions", {"min_tokens": 17}, 400, "min_tokens"),
        ("completions", {"suffix": "w5"}, 400, "suffix"),
        ("completions", {"num_speculative_tokens": -1}, 400, "num_speculative_tokens"),
        ("completions", {"best_of": 3}, 400, "best_of"),
        ("completions", {"use_beam_search": True}, 400, "use_beam_search"),
        ("completions", {"guided_regex": "w5"}, 400, "guided_regex"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"content": "w5"}]}, 400, "messages"),
        ("chat/completions", {"max_completion_tokens": 0}, 400, "max_completion_tokens"),
        ("chat/completions", {"top_logprobs": 2}, 400, "top_logprobs"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ("chat/completions", {"tools": [{"type": "function"}]}, 400, "tools"),
        ("chat/completions", {"guided_json": {}, "structured_outputs": {"regex": "a"}}, 400, "structured_outputs"),
    ],
)
def test_a_refusal_has_openais_shape_and_comes_before_any_stream(server, endpoint, changes, status, param, stream):
    body = {"messages": HELLO} if "chat" in endpoint else {"prompt": PROMPT}
    response = server.post(f"/v1/{endpoint}", **body | changes, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, status, param), error
    assert error["type"] == ("NotFoundError" if status == 404 else "BadRequestError") and error["message"]


@also_on_serve
def test_malformed_bodies_and_unknown_routes_get_openais_errors(server):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    for data in (b"{", b"[]", b"", b"\xff", b"[" * 100000):
        response = server.request("POST", "/v1/completions", data=data, headers=headers)
        assert response.status_code == response.json()["error"]["code"] == 400
    assert server.request("GET", "/v1/completions").json()["error"]["code"] == 405
    assert server.post("/v1/embeddings", input="w5").json()["error"]["code"] == 404
    assert server.post("/detokenize", tokens=[-1]).json()["error"]["param"] == "tokens"


@also_on_serve
def test_past_a_limit_the_refusal_names_it(server):
    for route, data, status, message in excesses():
        response = server.send(route, data)
        assert response.status_code == status and message in response.json()["error"]["message"], response.text[:300]
    at_the_limits = {
        "stop": ["x" * 4096] * 256,
        "bad_words": ["w7"] * 1024,
        "metadata": json.loads("[" * 127 + "]" * 127),
    }
    assert server.post("/v1/completions", prompt=PROMPT, max_tokens=1, **at_the_limits).ok


def test_a_clients_own_template_runs_sandboxed_with_the_tokenizers_variables(server):
    template = "{{ bos_token }} w{{ n }} {{ messages[1].content }} {{ 'name' in messages[0] and 'w6' or 'w7' }}"
    body = {"messages": [{**HELLO[0], "name": None}, HELLO[1]], "chat_template_kwargs": {"n": 8}}
    assert server.post("/tokenize", chat_template=template, **body).json()["tokens"] == [1, 8, 10, 11, 7]
    refused = server.post("/tokenize", chat_template="{{ messages.__class__.__mro__ }}", **body)
    assert refused.status_code == 400 and "unsafe" in refused.text


@also_on_serve
def test_users_text_stays_text_in_events_headers_and_metric_labels(server):
    hostile = 'x"\r\n\ndata: [DONE]\n\nSet-Cookie: a=b\u2028'
    body = {"prompt": f"w5 {hostile}", "echo": True, "request_id": hostile, "max_tokens": 2}
    first, *_ = server.events(**body)
    assert first["id"] == f"cmpl-{hostile}" and first["choices"][0]["text"].startswith(body["prompt"])
    assert not server.post("/v1/completions", **body).cookies
    assert server.post("/v1/load_lora_adapter", lora_name=hostile, lora_path="a").status_code == 400

    name = 'x"} 1 # \\'
    assert server.post("/v1/load_lora_adapter", lora_name=name, lora_path="a").ok
    server.complete(PROMPT, 8, model=name)
    assert server.metric("spec_decode_source_draft_tokens_total", adapter=name) > 0
    assert server.post("/v1/unload_lora_adapter", lora_name=name).ok


def test_a_form_is_refused_with_the_content_type_to_use(server):
    # This is the content type that `curl -d` sends.
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/x-www-form-urlencoded"}
    response = server.request("POST", "/tokenize", data='{"prompt": "w7"}', headers=headers)
    assert response.status_code == 400 and "application/json" in response.json()["error"]["message"]


@pytest.mark.usefixtures("bucket")
def test_an_adapter_can_be_loaded_replaced_and_unloaded(server, model, root):
    def load(name, path, **body):
        return server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **body)

    assert load("x", root / "a").text.startswith("Success: the adapter 'x'")
    assert server.complete(PROMPT, 8, model="x") == reference.greedy(model, PROMPT, 8, root / "a")
    assert load("x", "b").json()["error"]["type"] == load("base", "b").json()["error"]["type"] == "InvalidUserInput"
    assert load("x", "b", load_inplace=True).status_code == 200
    assert load("x", "too-wide", load_inplace=True).status_code == 400
    assert server.complete(PROMPT, 8, model="x") == reference.greedy(model, PROMPT, 8, root / "b")

    for outside in (model, "../a", "link", "half-link", "s3://data/a"):
        assert "outside lora_root" in load("y", outside).json()["error"]["message"]
    assert [load(*given).status_code for given in (("y", "absent"), ("", "a"), ("y", ""))] == [404, 400, 400]
    assert "x" in server.models() and "y" not in server.models()
    assert [server.post("/v1/unload_lora_adapter", lora_name=n).status_code for n in ("x", "x", "")] == [200, 404, 400]
    assert server.post("/v1/completions", model="x", prompt=PROMPT).status_code == 404


def test_an_adapter_under_the_root_loads_on_first_use(server, model, root):
    assert "lazy" not in server.models()
    assert server.complete(PROMPT, 8, model="lazy") == reference.greedy(model, PROMPT, 8, root / "lazy")
    assert "lazy" in server.models()


def test_an_adapter_is_released_however_its_requests_end(server, model, root):
    assert server.post("/v1/load_lora_adapter", lora_name="A", lora_path="a").ok
    assert len(server.post("/v1/completions", model="A", prompt=[PROMPT, [5]], n=4).json()["choices"]) == 8
    cancelled = server.events(model="A", **ENDLESS)
    next(cancelled)
    assert server.metric("lora_requests_info", running_lora_adapters="A", max_lora="1") > 0
    cancelled.close()
    assert server.post("/v1/completions", model="A", prompt=[PROMPT, [999]]).status_code == 400
    eventually(lambda: is_idle(server))

    assert server.post("/v1/unload_lora_adapter", lora_name="A").ok
    assert server.post("/v1/load_lora_adapter", lora_name="B", lora_path="b").ok
    # There is one slot, so B can run only if no reference to A has leaked. Releasing A too often would instead fail the
    # idle engine's own check, and with it /health.
    assert server.complete(PROMPT, 8, model="B") == reference.greedy(model, PROMPT, 8, root / "b")
    assert server.request("GET", "/health").ok


@pytest.mark.parametrize("stream", [False, True])
@also_on_serve
def test_a_disconnect_aborts_a_running_or_a_queued_request(server, stream):
    generated = server.metric("generation_tokens_total")
    aborted = server.metric("request_success_total", finished_reason="abort")
    running = server.send_without_reading(model="tuned", stream=stream, **ENDLESS)
    eventually(lambda: server.metric("num_requests_running") == 1)
    queued = server.send_without_reading(model="a", stream=stream, **ENDLESS)  # The only adapter slot is taken.
    eventually(lambda: server.metric("num_requests_waiting") == 1)
    queued.close()
    eventually(lambda: server.metric("num_requests_waiting") == 0)
    assert server.metric("num_requests_running") == 1
    running.close()
    eventually(lambda: is_idle(server))
    assert server.metric("generation_tokens_total") - generated < ENDLESS["max_tokens"]
    assert server.metric("request_success_total", finished_reason="abort") == aborted + 2


@also_on_serve
def test_64_streams_share_a_step_and_a_full_queue_leaves_health_alone(server):
    connections = [server.send_without_reading(stream=True, **ENDLESS) for _ in range(64 + 16)]
    try:
        eventually(lambda: (server.metric("num_requests_running"), server.metric("num_requests_waiting")) == (64, 16))

        def steps():
            """Returns the number of all steps, and of those with at most 100 tokens."""
            num_steps = server.metric("iteration_tokens_total_count")
            return num_steps, server.metric("iteration_tokens_total_bucket", le="100.0")

        before, small_before = steps()
        eventually(lambda: steps()[0] > before + 10)
        assert steps()[1] == small_before  # Each of those steps held all 64 requests, with their proposals.

        refused = server.post("/v1/completions", prompt=PROMPT)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.request("GET", "/health").ok
    finally:
        for connection in connections:
            connection.close()
    eventually(lambda: is_idle(server))


@also_on_serve
def test_a_stalled_reader_delays_no_one_and_loses_nothing(server, model):
    body = {"prompt": PROMPT, "n": 16, "max_tokens": 300, "ignore_eos": True, "logprobs": 20, "stream": True}
    ended = server.metric("request_success_total", finished_reason="length")
    stalled = server.send_without_reading(**body)
    eventually(lambda: server.metric("request_success_total", finished_reason="length") == ended + 16)
    assert server.complete(PROMPT, 8) == reference.greedy(model, PROMPT, 8)
    *events, _ = re.findall(rb"^data: (.*)", stalled.getresponse().read(), re.MULTILINE)
    assert sum(len(json.loads(event)["choices"][0]["logprobs"]["tokens"]) for event in events) == 16 * 300


@also_on_serve
def test_the_first_token_goes_out_without_waiting_for_later_ones(server):
    stream = server.events(**ENDLESS, return_token_ids=True)
    assert next(stream)["choices"][0]["finish_reason"] is None
    assert server.metric("num_requests_running") == 1
    stream.close()

    def streamed(seed):
        events = server.events(prompt=prompt_ids(5, seed), max_tokens=24, seed=seed, return_token_ids=True)
        return [token for event in events for token in event["choices"][0]["token_ids"]]

    with ThreadPoolExecutor(64) as threads:
        together = list(threads.map(streamed, range(64)))
    assert together[::16] == [streamed(seed) for seed in range(0, 64, 16)]


def test_metrics_have_vllms_names_and_count_a_request(server, llm):
    eventually(lambda: is_idle(server))
    changes = {
        "prompt_tokens_total": 40,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "generation_tokens_total": 30,
        "request_success_total": 1,
        "request_prompt_tokens_sum": 40,
        "request_generation_tokens_sum": 30,
        "num_preemptions_total": 0,
    }
    timed = ["e2e_request_latency", "time_to_first_token", "request_time_per_output_token"]
    timed += [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    changes |= {f"{name}_seconds_count": 1 for name in timed}
    server.complete(prompt_ids(40), 30)
    before = {name: server.metric(name) for name in changes}
    assert [server.complete(prompt_ids(40), 30)] == tokens(llm.generate([prompt_ids(40)], local.greedy(30)))
    assert {name: server.metric(name) - before[name] for name in changes} == changes

    accepted = server.metric("spec_decode_num_accepted_tokens_total", model_name="base")
    assert 0 < accepted == server.metric("spec_decode_num_accepted_tokens_per_pos_total")
    proposed = server.metric("spec_decode_num_draft_tokens_total")
    assert proposed > server.metric("spec_decode_num_drafts_total") and proposed > accepted
    assert server.metric("inter_token_latency_seconds_count") > 0
    dashboard = (Path(__file__).parents[2] / "deploy" / "grafana-dashboard.json").read_text()
    assert set(re.findall(r"vllm:\w+", dashboard)) <= {sample.name for sample in server.samples()}


def test_a_prediction_is_counted_in_the_usage_and_in_the_metrics_by_adapter(server):
    settings = {"model": "tuned", "messages": HELLO, "temperature": 0, "max_tokens": 30, "logit_bias": {"2": -100}}
    create = server.client.chat.completions.create
    plain = create(**settings, extra_body={"num_speculative_tokens": 0})
    text = plain.choices[0].message.content.split()
    parts = [{"type": "text", "text": " ".join(part) + " "} for part in (text[:14], ["w7", "w7"], text[16:])]
    prediction = {"type": "content", "content": parts}
    whole = create(**settings, prediction=prediction)
    assert whole.choices[0].message.content.split() == text and plain.usage.completion_tokens_details is None
    counts = whole.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens > 12 and counts.rejected_prediction_tokens > 0
    assert whole.usage.completion_tokens == 30

    labels = {"source": "prediction", "adapter": "tuned"}
    accepted, proposed = (
        server.metric(f"spec_decode_source_{n}_tokens_total", **labels) for n in ("accepted", "draft")
    )
    assert (accepted, proposed - accepted) == (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens)
    assert create(**settings, prediction={"type": "other"}).choices[0].message.content.split() == text
    *_, last = create(**settings, prediction=prediction, stream=True, stream_options={"include_usage": True})
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 12


@pytest.mark.parametrize("server", [SERVE], indirect=True)
def test_metrics_are_mirrored_into_rays(server):
    server.complete(PROMPT, 4)
    exporter = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
    headers = ray._raylet.AuthenticationTokenLoader.instance().get_token_for_http_header()
    [engine] = server.engines()  # The loopback server in this process may mirror its metrics too.
    series = re.compile(r"ray_vllm_generation_tokens_total\{.*" + f'engine="{engine}"')
    eventually(lambda: series.search(requests.get(exporter, headers=headers).text))


@pytest.mark.usefixtures("in_process")
def test_bench_measures_a_url(server, model, monkeypatch, tmp_path):
    monkeypatch.setenv("OUTRIDER_API_KEY", KEY)
    (tmp_path / "prompts").write_text(json.dumps({"prompt": words(PROMPT)}))
    flags = f"--model {model} --url peer={server.url}/v1 --prompts {tmp_path}/prompts --output {tmp_path}/out"
    assert main(["bench", "--max-tokens=9", *flags.split()]) == 0
    result = json.loads((tmp_path / "out").read_text())
    assert result["summary"]["ratios"]["plain / peer"]["same_text"] == 1
    [ours], [theirs] = (result["rounds"][name][0]["answers"] for name in ("plain", "peer"))
    assert (theirs["num_tokens"], theirs["num_prompt_tokens"]) == (9, ours["num_prompt_tokens"])


def test_bench_asks_servers_for_their_adapters_in_turn(server, zoo, model, root, tmp_path):
    (tmp_path / "prompts").write_text(2 * (json.dumps({"prompt": "w10"}) + "\n"))
    flags = f"--url peer={server.url} --url ours={server.url} --only peer ours --api-key {KEY} --lora-modules tuned b"
    flags += f" --prompts {tmp_path}/prompts --per-task 2 --max-tokens 5 --ignore-eos --rounds 1 --concurrency 2"
    assert main(["bench", *flags.split(), "--output", str(tmp_path / "out")]) == 0
    result = json.loads((tmp_path / "out").read_text())
    expected = [words(reference.greedy(model, [4, 10, 5], 5, own)) for own in (zoo.adapter(model), root / "b")]
    assert [answer["text"].strip() for answer in result["rounds"]["ours"][0]["answers"]] == expected
    assert result["summary"]["ratios"]["ours / peer"]["same_text"] == 1


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/completions"])
def test_bench_sends_arrivals_over_adapters_and_counts_what_the_server_counts(server, tmp_path, endpoint):
    (tmp_path / "prompts").write_text(json.dumps({"prompt": words(range(10, 50))}))
    flags = f"--url ours={server.url} --api-key {KEY} --lora-modules tuned a base --endpoint {endpoint} --max-tokens 9"
    flags += f" --ignore-eos --request-rate 200 --num-prompts 8 --goodput e2el:600000 --prompts {tmp_path}/prompts"
    assert main(["bench", *flags.split(), "--output", str(tmp_path / "out")]) == 0
    result = json.loads((tmp_path / "out").read_text())
    [records] = result["rounds"]["ours"]["200"]
    num_prompt_tokens = (
        42 if "chat" in endpoint else len(server.post("/tokenize", prompt=words(range(10, 50))).json()["tokens"])
    )
    assert {(own["error"], own["num_tokens"], own["num_prompt_tokens"]) for own in records} == {
        (None, 9, num_prompt_tokens)
    }
    summary = result["summary"]["ours"]
    assert summary["highest_rate"] == 200 and len(summary["rates"]["200"]["requests_by_model"]) > 1
    assert summary["rates"]["200"]["tokens_per_chunk"] > 1  # The server speculates.


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_capital: bool


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)


def test_the_clients_parse_helper_works_and_a_bad_schema_is_a_400(server):
    ask = {"model": "letters", "messages": HELLO, "seed": 1}
    [choice] = server.client.chat.completions.parse(**ask, response_format=Trip).choices
    assert isinstance(choice.message.parsed, Trip) and choice.finish_reason == "stop"
    wrong = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "nope"}}}
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="Invalid type: nope") as raised:
            server.client.chat.completions.create(**ask, response_format=wrong, stream=stream)
        assert raised.value.param == "response_format"


def test_a_tool_call_is_the_same_whole_and_streamed_and_its_result_reaches_the_prompt(server):
    markers = server.post("/tokenize", model="letters", prompt="<think></think><tool_call>").json()["tokens"]
    ask = {"model": "letters", "tools": [openai.pydantic_function_tool(Place)], "seed": 1, "max_tokens": 300}
    calling = {**ask, "messages": HELLO, "logit_bias": dict(zip(markers, (-100, 14.5, 16), strict=True))}
    calling |= {"parallel_tool_calls": False, "extra_body": {"chat_template_kwargs": {"prefill": "<think>"}}}
    [whole] = server.client.chat.completions.parse(**calling).choices
    with server.client.chat.completions.stream(**calling) as stream:
        [streamed] = stream.get_final_completion().choices
    [call], [streamed_call] = whole.message.tool_calls, streamed.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    place = call.function.parsed_arguments
    assert isinstance(place, Place) and streamed_call.function.parsed_arguments == place
    assert whole.message.reasoning == streamed.message.reasoning != ""

    messages = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    answer = server.client.chat.completions.create(
        **ask | {"max_tokens": 5},
        messages=messages,
        logit_bias={markers[0]: -100},
        extra_body={"return_token_ids": True},
    )
    prompt = server.post("/detokenize", model="letters", tokens=answer.prompt_token_ids).json()["prompt"]
    assert prompt.startswith("Place ") and prompt.endswith(f"Place({place.city})tool: sunnyassistant:")
    assert answer.choices[0].message.content and answer.choices[0].message.tool_calls is None
