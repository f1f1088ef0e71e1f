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
TEMPLATE = "{{ messages[0].content }} {{ 'w7' if enable_thinking else 'w8' }} {{ mark }}"


@pytest.fixture(scope="module")
def server(target):
    with loopback_server(
        model=target,
        api_key=KEY,
        chat_template=TEMPLATE,
        default_chat_template_kwargs='{"enable_thinking": false, "mark": "w9"}',
        override_generation_config={"temperature": 0, "max_new_tokens": 3},
        allowed_origins=f'["{PAGE}"]',
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, [10, 8, 9]),
        ({"chat_template_kwargs": {"enable_thinking": True}}, [10, 7, 9]),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"mark": "w6"}}, [10, 7, 6]),
    ],
)
def test_a_request_replaces_the_servers_defaults_key_by_key(server, target, fields, prompt):
    body = {"messages": [{"role": "user", "content": "w10"}], **fields}
    assert server.post("/tokenize", **body).json()["tokens"] == prompt
    answer = server.post("/v1/chat/completions", **body, return_token_ids=True, ignore_eos=True).json()
    assert answer["choices"][0]["token_ids"] == reference.greedy(target, prompt, 3)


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
