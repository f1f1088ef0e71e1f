"""The server's defaults for the chat template and for sampling, and its answers to web pages of other origins."""

from unittest import mock

import pytest
from starlette.testclient import TestClient

from outrider import ConfigError
from outrider.api.engine.resolve import resolve
from outrider.core.service_options import ServerOptions
from outrider.deploy.routes import build_routes
from support import reference
from support.loopback import loopback_server
from support.serving import KEY

PAGE = "https://page.example"
PREFLIGHT = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
TEMPLATE = (
    "{% set content = messages[0].content %}{{ content ~ ' w5' if content is string else content[0].text }} "
    "{{ 'w7' if enable_thinking else 'w8' }} {{ mark }}"
)


@pytest.fixture(scope="module")
def server(target):
    with loopback_server(
        model=target,
        api_key=KEY,
        chat_template=TEMPLATE,
        default_chat_template_kwargs='{"enable_thinking": false, "mark": "w9"}',
        override_generation_config={"temperature": 0, "max_new_tokens": 3},
        chat_template_content_format="openai",
        trust_request_chat_template=False,
        disable_fastapi_docs=True,
        allowed_origins=f'["{PAGE}"]',
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, [10, 8, 9]),
        ({"chat_template_kwargs": {"enable_thinking": True}}, [10, 7, 9]),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"mark": "w6"}}, [10, 7, 6]),
        ({"chat_template_content_format": "string"}, [10, 5, 8, 9]),
    ],
)
def test_a_request_replaces_the_servers_defaults_key_by_key(server, target, fields, prompt):
    body = {"messages": [{"role": "user", "content": "w10"}], **fields}
    assert server.post("/tokenize", **body).json()["tokens"] == prompt
    answer = server.post("/v1/chat/completions", **body, return_token_ids=True, ignore_eos=True).json()
    assert answer["choices"][0]["token_ids"] == reference.greedy(target, prompt, 3)


@pytest.mark.parametrize(("asked", "generated"), [(2, 2), (5, 3), (10**6, 3), (None, 3)])
def test_the_operators_max_new_tokens_caps_a_request(server, asked, generated):
    answer = server.post("/v1/completions", prompt=[10], max_tokens=asked, ignore_eos=True).json()
    assert answer["usage"]["completion_tokens"] == generated


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_a_requests_template_is_refused_if_it_is_not_trusted(server, route):
    refusal = server.post(route, messages=[{"role": "user", "content": "w10"}], chat_template="w3")
    assert refusal.status_code == 400 and "trust_request_chat_template" in refusal.text


@pytest.mark.parametrize("route", ["/docs", "/openapi.json"])
def test_the_api_docs_can_be_turned_off(server, route):
    assert server.request("GET", route, headers={"Authorization": f"Bearer {KEY}"}).status_code == 404


@pytest.mark.parametrize(("overrides", "cause"), [({"num_beams": 2}, "num_beams"), ({"top_p": 2}, "top_p=2")])
def test_a_bad_sampling_default_is_refused_at_start(target, overrides, cause):
    with pytest.raises(ConfigError, match=f"override_generation_config.*{cause}"):
        resolve(ServerOptions(model=target, override_generation_config=overrides))


def test_an_allowed_page_needs_no_key_for_its_preflight_and_can_read_a_refusal(server):
    preflight = server.request("OPTIONS", "/v1/completions", headers=PREFLIGHT)
    refusal = server.request("GET", "/v1/models", headers={"Origin": PAGE})
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert preflight.headers["access-control-allow-origin"] == refusal.headers["access-control-allow-origin"] == PAGE
    other = server.request("OPTIONS", "/v1/completions", headers=PREFLIGHT | {"Origin": "https://other.example"})
    assert other.status_code == 400 and "access-control-allow-origin" not in other.headers


def test_cors_is_off_by_default():
    app = build_routes(None, mock.Mock(), ServerOptions(model="m"))
    assert "access-control-allow-origin" not in TestClient(app).options("/v1/models", headers=PREFLIGHT).headers
