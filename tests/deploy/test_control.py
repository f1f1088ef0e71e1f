"""The routes with which a trainer pauses a server and puts it to sleep."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from outrider.core.service_options import ServerOptions
from support.loopback import loopback_server
from support.serving import KEY, eventually
from support.zoo import prompt_ids

PROMPT = prompt_ids(40)
GET_ROUTES = ("/is_paused", "/is_sleeping", "/server_info", "/get_world_size")
POST_ROUTES = ("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/abort_requests", "/update_weights")
ROUTES = [*(("GET", route) for route in GET_ROUTES), *(("POST", route) for route in POST_ROUTES)]


@pytest.fixture(scope="module")
def server(target):
    with loopback_server(model=str(target), server_dev_mode=True, api_key=KEY) as server:
        yield server


def test_the_routes_need_the_flag_and_the_key(server, target, monkeypatch):
    assert {server.request(*route, headers={}).status_code for route in ROUTES} == {401}
    with loopback_server(model=str(target), enable_sleep_mode=True) as plain:
        assert {plain.request(*route).status_code for route in ROUTES} == {404}
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    assert ServerOptions(model="m").server_dev_mode


def test_a_sleeping_server_is_healthy_and_refuses_generation_until_it_is_woken(server):
    expected = server.complete(PROMPT, 8)
    assert server.request("POST", "/sleep?level=2").status_code == 200
    assert server.request("POST", "/wake_up?tags=weights").status_code == 200
    assert server.request("GET", "/is_sleeping").json() == {"is_sleeping": True}
    assert server.request("GET", "/health").status_code == 200
    for stream in (False, True):
        refusal = server.post("/v1/completions", prompt=PROMPT, stream=stream)
        assert refusal.status_code == 503 and "asleep" in refusal.json()["error"]["message"]
    assert server.request("POST", "/wake_up?tags=weights&tags=kv_cache").status_code == 200
    assert server.complete(PROMPT, 8) == expected
    assert server.request("POST", "/reset_prefix_cache").json() == {"success": True}


def test_requests_wait_in_a_pause_and_can_be_aborted_by_id(server):
    assert server.request("POST", "/pause?mode=keep&clear_cache=false").json() == {"status": "paused"}
    assert server.request("GET", "/is_paused").json() == {"is_paused": True}
    with ThreadPoolExecutor() as threads:
        body = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True}
        calls = [threads.submit(server.post, "/v1/completions", request_id=name, **body) for name in "abc"]
        eventually(lambda: server.metric("num_requests_waiting") == 3)
        assert server.post("/abort_requests", request_ids=["a", "cmpl-b", "d"]).json()["aborted"] == 2
        assert server.request("POST", "/resume").json() == {"status": "resumed"}
    assert [call.result().json()["choices"][0]["finish_reason"] for call in calls] == ["abort", "abort", "length"]
    assert server.request("POST", "/abort_requests").json() == {"status": "aborted", "aborted": 0}


def test_a_request_of_another_api_is_aborted_by_that_apis_id(server, monkeypatch):
    known = uuid.UUID(int=7)
    monkeypatch.setattr("outrider.api.anthropic.answer.uuid", SimpleNamespace(uuid4=lambda: known))
    server.request("POST", "/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        body = {"model": server.request("GET", "/v1/models").json()["data"][0]["id"], "max_tokens": 4}
        call = threads.submit(server.post, "/v1/messages", messages=[{"role": "user", "content": "w5"}], **body)
        eventually(lambda: server.metric("num_requests_waiting") == 1)
        aborted = server.post("/abort_requests", request_ids=[f"msg_{known.hex}"]).json()["aborted"]
        server.request("POST", "/resume")
    assert aborted == 1 and call.result().json()["id"] == f"msg_{known.hex}"


def test_bad_arguments_and_weight_transfers_are_refused_with_their_cause(server):
    causes = {"/sleep?level=3": "level", "/pause?mode=x": "mode", "/wake_up?tags=x": "tags", "/update_weights": "LoRA"}
    for route, cause in causes.items():
        response = server.request("POST", route)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert server.request("GET", "/is_sleeping").json() == {"is_sleeping": False}


def test_server_info_describes_the_engine_without_its_key(server):
    config = server.request("GET", "/server_info?config_format=json").json()["vllm_config"]
    assert config["model_config"]["dtype"] == "torch.float32" and config["model_config"]["max_model_len"] == 256
    assert config["lora_config"] is None and KEY not in json.dumps(config)
    assert server.request("GET", "/server_info").json() == {"vllm_config": str(config)}
    assert server.request("GET", "/get_world_size").json() == {"world_size": 1}
