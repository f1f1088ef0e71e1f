"""What RL trainers send to /v1/completions and /inference/v1/generate, and what they read back."""

import json
import math

import pytest
from packaging.version import Version

from support import reference
from support.loopback import loopback_server
from support.serving import KEY
from support.zoo import END, prompt_ids

ROUTE = "/inference/v1/generate"
PROMPT = prompt_ids(7)
# TRL's async trainer sends these with each rollout.
SETTINGS = {"max_tokens": 8, "temperature": 0.8, "top_p": 0.9, "top_k": 4, "repetition_penalty": 1.0, "n": 1}
SETTINGS |= {"logprobs": 8, "stop_token_ids": [END], "seed": 2**63 - 1}


@pytest.fixture(scope="module")
def server(zoo, target):
    options = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True, "enable_scale_out": True}
    adapters = {"enable_lora": True, "lora_modules": [f"policy={zoo.adapter(target)}"]}
    with loopback_server(model=str(target), api_key=KEY, **options, **adapters) as running:
        yield running


def strict_json(response):
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_both_routes_return_the_same_tokens_and_the_distribution_that_they_came_from(server, zoo, target):
    common = {"model": "policy", "cache_salt": "v1"}
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    [completion] = strict_json(server.post("/v1/completions", prompt=PROMPT, **common, **as_ids, **SETTINGS))["choices"]
    answer = strict_json(server.post(ROUTE, token_ids=PROMPT, sampling_params=SETTINGS, request_id="mine", **common))
    [choice] = answer["choices"]
    content = choice["logprobs"]["content"]
    assert answer["request_id"].endswith("mine") and answer["usage"]["prompt_tokens"] == len(PROMPT)
    assert choice["token_ids"] == completion["token_ids"] == [entry["token_id"] for entry in content]
    assert [entry["logprob"] for entry in content] == completion["logprobs"]["token_logprobs"]

    logits = reference.logits(target, PROMPT + choice["token_ids"], zoo.adapter(target))[len(PROMPT) - 1 : -1]
    tops = completion["logprobs"]["top_logprobs"]
    for row, mask, entry, top in zip(logits, choice["sampling_mask"], content, tops, strict=True):
        assert top == {listed["token"]: listed["logprob"] for listed in entry["top_logprobs"]}
        assert len(top) == 8 and list(top.values()).count(-9999) == 8 - len(mask)
        assert entry["top_logprobs"][0]["token_id"] == entry["token_id"]
        replayed = (row[mask] / 0.8).log_softmax(0)[mask.index(entry["token_id"])]
        assert math.isclose(entry["logprob"], replayed, abs_tol=1e-3)


def test_a_stream_adds_up_to_the_whole_answer(server):
    body = {"token_ids": PROMPT, "sampling_params": SETTINGS | {"n": 2, "output_kind": 2}, "features": None}
    chunks = [choice for event in server.events(ROUTE, **body) for choice in event["choices"]]
    choices = strict_json(server.post(ROUTE, **body))["choices"]
    assert len(chunks) > len(choices) == 2
    for choice in choices:
        for key in ("token_ids", "sampling_mask"):
            assert [item for chunk in chunks if chunk["index"] == choice["index"] for item in chunk[key]] == choice[key]


def test_without_settings_an_answer_may_fill_the_context(server):
    settings = {"temperature": 0, "ignore_eos": True, "detokenize": False, "prompt_logprobs": 0}
    answer = strict_json(server.post(ROUTE, token_ids=prompt_ids(230), sampling_params=settings))
    [choice] = answer["choices"]
    assert (len(choice["token_ids"]), choice["logprobs"], choice["sampling_mask"]) == (26, None, None)
    assert len(answer["prompt_logprobs"]) == 230


def test_a_completion_takes_true_for_logprobs_and_needs_no_top_k(server):
    answer = strict_json(server.post("/v1/completions", prompt=PROMPT, logprobs=True, top_p=0.5, max_tokens=1))
    assert len(answer["choices"][0]["logprobs"]["token_logprobs"]) == 1


def test_the_server_passes_the_checks_that_trl_makes_for_masks(server):
    version = Version(server.request("GET", "/version").json()["version"])
    assert version >= Version("0.28.0") and version.local.startswith("outrider.")
    assert server.request("GET", ROUTE).status_code == 405
    assert server.request("POST", ROUTE, headers={}, json={}).status_code == 401


@pytest.mark.parametrize(
    ("changes", "param", "words"),
    [
        ({"token_ids": []}, "token_ids", "empty"),
        ({"token_ids": [5, 256]}, "token_ids", "token ids run from 0 to 255"),
        ({"token_ids": "w5"}, "token_ids", "list"),
        ({"sampling_params": None}, "sampling_params", "required"),
        ({"sampling_params": {"temprature": 1}}, "sampling_params", "did you mean 'temperature'"),
        ({"sampling_params": {"temperature": -1}}, "temperature", "greater than or equal to 0"),
        ({"sampling_params": {"n": 129}}, "n", "128"),
        ({"sampling_params": {"logprobs": 21}}, "logprobs", "max_logprobs=20"),
        ({"sampling_params": {"top_p": 0.5}}, "top_k", "need a top_k"),
        ({"features": {"mm_hashes": {}}}, "features", "not supported"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(server, changes, param, words):
    response = server.post(ROUTE, **{"token_ids": PROMPT, "sampling_params": {}, **changes})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]
