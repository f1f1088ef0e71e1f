"""Tests two replicas behind the ingress on real Serve, through HTTP and through handles. The tests share them."""

import asyncio
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray import serve

from outrider import AdapterError, EngineError, RequestError
from outrider.api.openai.protocol import CompletionBody
from outrider.core.limits import MAX_BODY_BYTES
from outrider.deploy.serve import DEPLOYMENT_NAME, INGRESS_NAME, clear_shared_state, shared_state
from support import reference
from support.anthropic_client import ask, client_of, error_of
from support.serving import KEY, deployed, eventually
from support.zoo import prompt_ids

pytestmark = [pytest.mark.slow, pytest.mark.starts_ray]
PAGE = "https://page.example"
APP = "routed"
PROMPT = prompt_ids(9)
GREEDY = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"prompt": PROMPT, "max_tokens": 16000, "n": 4, "ignore_eos": True}
HELLO = {"messages": [{"role": "user", "content": "w10 w11"}], "max_tokens": 6, "temperature": 0}
NAMES = [f"a{seed}" for seed in range(16)]


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model(max_position_embeddings=16384)


@pytest.fixture(scope="module")
def server(proxy, zoo, model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(NAMES):
        shutil.copytree(zoo.adapter(model, seed), root / name)
    args = {"lora_root": str(root), "allow_runtime_lora_updating": True, "max_loras": 8, "max_num_seqs": 8}
    args |= {"served_model_name": "base", "num_replicas": 2, "api_key": KEY, "server_dev_mode": True}
    args |= {"enable_responses_api_store": True}
    args |= {"allowed_origins": [PAGE]}
    with deployed(proxy, APP, model=str(model), **args) as server:
        eventually(lambda: len(server.engines()) == 2)
        yield server


def by_engine(server, name):
    return {s.labels["engine"]: s.value for s in server.samples() if s.name == f"vllm:{name}"}


def num_open(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def send(server, models, ask=None, concurrency=8):
    """Sends a request for each model. It returns their share of slot hits, and how many each engine answered."""
    ask = ask or (lambda name: server.complete(PROMPT, 4, model=name))

    def counted():
        samples = server.samples()
        queries = {s.labels["engine"]: s.value for s in samples if s.name == "vllm:lora_cache_queries_total"}
        return queries, sum(s.value for s in samples if s.name == "vllm:lora_cache_hits_total")

    queries_before, hits_before = counted()
    with ThreadPoolExecutor(concurrency) as threads:
        list(threads.map(ask, models))
    # Another replica's figures are up to a second old, so an earlier test's last requests may be counted here too.
    total = sum(queries_before.values()) + len(models)
    queries, hits = eventually(lambda: sum((now := counted())[0].values()) >= total and now)
    answered = [queries[name] - queries_before.get(name, 0) for name in queries]
    return (hits - hits_before) / sum(answered), answered


def kill(replica_id):
    [actor] = [a for a in ray.util.list_named_actors(all_namespaces=True) if a["name"].endswith(replica_id)]
    ray.kill(ray.get_actor(**actor))


def test_sixteen_adapters_share_two_replicas_of_eight_slots(server, zoo, model):
    hit_rate, _ = send(server, NAMES * 6)
    assert hit_rate <= 5 / 6  # Each adapter's first request is a miss.
    hit_rate, answered = send(server, random.Random(0).sample(NAMES * 6, 96))
    assert hit_rate >= 0.9 and min(answered) > 24
    assert server.complete(PROMPT, 8, model="a5") == reference.greedy(model, PROMPT, 8, zoo.adapter(model, 5))


@pytest.mark.parametrize("deployment", [INGRESS_NAME, DEPLOYMENT_NAME])
def test_a_handles_calls_follow_their_adapters(server, deployment):
    handle = serve.get_deployment_handle(deployment, APP)
    send(server, NAMES * 2, concurrency=1)
    hit_rate, _ = send(server, NAMES * 4, lambda name: handle.completions.remote(GREEDY | {"model": name}).result())
    assert hit_rate >= 0.9


def test_a_prompt_returns_to_the_replica_that_cached_it(server):
    prompts = [prompt_ids(64, seed) for seed in range(6)]

    def num_cached(prompt):
        usage = server.post("/v1/completions", prompt=prompt, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    # An open request sends the new prompts to the other replica. Once it has gone, only their prefixes lead there.
    stream = server.events(**ENDLESS)
    next(stream)
    eventually(lambda: num_open(server) == 4)
    assert [num_cached(prompt) for prompt in prompts] == [0] * 6
    stream.close()
    eventually(lambda: not num_open(server))
    assert [num_cached([*prompt, 5, 6]) for prompt in prompts] == [64] * 6


def test_both_replicas_work_on_one_hot_adapter(server):
    _, answered = send(server, ["a0"] * 120)
    assert min(answered) >= 15


def test_a_few_long_streams_of_one_adapter_use_both_replicas(server):
    send(server, NAMES * 2)  # This fills every slot.
    time.sleep(1)  # A burst evicts nothing while other adapters have requests.
    connections = [server.send_without_reading(**ENDLESS | {"n": 1, "model": "a7"}) for _ in range(6)]
    try:
        eventually(lambda: num_open(server) == 6)
        assert min(by_engine(server, "num_requests_running").values()) > 0
    finally:
        for connection in connections:
            connection.close()
    eventually(lambda: not num_open(server), 20)


def test_the_routes_and_their_guards_work_behind_the_ingress(server):
    chunks = server.client.chat.completions.create(model="a1", stream=True, **HELLO)
    whole = server.client.chat.completions.create(model="a1", **HELLO)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert server.post("/v1/load_lora_adapter", lora_name="team/é x", lora_path="a2").ok
    assert server.client.models.retrieve("team/é x").parent == "base"
    assert server.post("/v1/unload_lora_adapter", lora_name="team/é x").ok
    assert server.request("GET", "/health", headers={}).ok
    preflight = server.request(
        "OPTIONS", "/v1/models", headers={"Origin": PAGE, "Access-Control-Request-Method": "GET"}
    )
    for response in (preflight, server.request("GET", "/health", headers={"Origin": PAGE})):
        assert response.ok and response.headers["access-control-allow-origin"] == PAGE
    assert f"/{APP}/openapi.json" in server.request("GET", "/docs").text
    for response, status in [
        (server.request("GET", "/v1/models", headers={}), 401),
        (server.post("/v1/completions", model="team/é x", prompt="w5"), 404),
        (server.post("/nowhere"), 404),
        (server.request("GET", "/v1/completions"), 405),
        (server.send("/v1/completions", b'{"prompt": '), 400),
        (server.send("/v1/completions", b"[" * 10000), 400),
        (server.send("/v1/completions", b" " * (MAX_BODY_BYTES + 1)), 413),
    ]:
        assert (response.status_code, response.json()["error"]["code"]) == (status, status)


def test_anthropics_client_works_behind_the_ingress(server):
    expected = server.client.chat.completions.create(model="a1", **HELLO).choices[0].message.content
    body = {"model": "a1", "messages": HELLO["messages"], "max_tokens": HELLO["max_tokens"]}
    with client_of(server) as client:
        assert ask(client, {"temperature": 0}, **body).content[0].text == expected
        assert client.beta.messages.count_tokens(model="a1", messages=HELLO["messages"]).input_tokens == 4
    for response, kind in [
        (server.request("POST", "/v1/messages", json=body, headers={"x-api-key": "\xff"}), "authentication_error"),
        (server.send("/v1/messages", b" " * (MAX_BODY_BYTES + 1)), "invalid_request_error"),
        (server.post("/v1/messages", **body | {"model": "absent"}), "not_found_error"),
    ]:
        assert error_of(response.json())[0] == kind


def test_a_control_route_keeps_its_query_and_reaches_both_engines(server):
    assert server.post("/sleep?level=7").status_code == 400
    assert server.post("/sleep?level=1").ok
    try:
        assert {server.post("/v1/completions", model=name, prompt=PROMPT).status_code for name in NAMES} == {503}
        with pytest.raises(EngineError, match="sleep"):
            serve.get_app_handle(APP).chat.remote(HELLO).result()
    finally:
        assert server.post("/wake_up").ok
    assert min(send(server, NAMES)[1]) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request(server, stream):
    connection = server.send_without_reading(**ENDLESS, stream=stream)
    eventually(lambda: num_open(server) == 4)
    connection.close()
    eventually(lambda: not num_open(server), 20)


def test_both_replicas_serve_and_cancel_a_stored_response(server):
    responses = server.client.responses
    with responses.create(model="a1", input="w10 w11", max_output_tokens=6, temperature=0, stream=True) as stream:
        opening = list(stream)[-1].response
    completion = server.client.chat.completions.create(model="a1", **HELLO)
    assert opening.output_text == completion.choices[0].message.content

    def go_on(name):
        return responses.create(model=name, input="w12", max_output_tokens=1, previous_response_id=opening.id)

    before = by_engine(server, "generation_tokens_total")
    # One replica has slots for only half of these adapters, so both are asked.
    with ThreadPoolExecutor(8) as threads:
        [length] = {response.usage.input_tokens for response in threads.map(go_on, NAMES)}
    assert length > opening.usage.total_tokens
    eventually(lambda: not before.items() & by_engine(server, "generation_tokens_total").items())
    running = responses.create(input="w10", background=True, extra_body={"ignore_eos": True})
    eventually(lambda: num_open(server) == 1)
    assert responses.cancel(running.id).status == "cancelled"
    eventually(lambda: num_open(server) == 0)
    assert responses.retrieve(running.id).status == "cancelled"


def test_a_handle_takes_dicts_and_objects_and_raises_outriders_errors(server, model):
    handle = serve.get_app_handle(APP)
    streaming = handle.options(stream=True)
    expected = reference.greedy(model, PROMPT, 4)
    [only] = streaming.completions.remote(GREEDY)
    from_object = handle.completions.remote(request=CompletionBody(**GREEDY)).result()
    for whole in (from_object, handle.remote(GREEDY).result(), only):
        assert whole["choices"][0]["token_ids"] == expected
    for request, error, cause in [
        (HELLO | {"model": "absent"}, AdapterError, "'absent' does not exist"),
        (HELLO | {"temperature": -1}, RequestError, "temperature"),
        (HELLO | {"stop": {"w5"}}, RequestError, "value of the type set"),
        ("Hello", RequestError, "must be a dict"),
    ]:
        with pytest.raises(error, match=cause):
            handle.chat.remote(request).result()
        with pytest.raises(error, match=cause):
            list(streaming.chat.remote(request))
    with pytest.raises(TypeError, match=r"options\(stream=True\)"):
        handle.chat.remote(HELLO | {"stream": True}).result()


def test_a_second_deployment_streams_fans_out_and_cancels(server):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Caller:
        def __init__(self, app):
            self.llm = serve.get_app_handle(app)

        async def streamed(self, request):
            chunks = self.llm.options(stream=True).chat.remote(request | {"stream": True})
            return "".join([chunk["choices"][0]["delta"].get("content") or "" async for chunk in chunks])

        async def fanned_out(self, request):
            answers = await asyncio.gather(*(self.llm.chat.remote(request) for _ in range(10)))
            return [answer["choices"][0]["message"]["content"] for answer in answers]

        async def begin(self, request):
            self.response = self.llm.options(stream=request["stream"]).completions.remote(request)
            if request["stream"]:
                await self.response.__anext__()

        async def cancel(self):
            self.response.cancel()

    caller = serve.run(Caller.bind(APP), name="caller", route_prefix=None)
    expected = server.client.chat.completions.create(model="a3", **HELLO).choices[0].message.content
    assert caller.streamed.remote(HELLO | {"model": "a3"}).result() == expected
    assert caller.fanned_out.remote(HELLO | {"model": "a3"}).result(timeout_s=60) == [expected] * 10
    for stream in (True, False):
        tokens_before = server.metric("generation_tokens_total")
        caller.begin.remote(ENDLESS | {"stream": stream}).result()
        eventually(lambda: num_open(server) == 4)
        caller.cancel.remote().result()
        eventually(lambda: not num_open(server), 20)
        assert server.metric("generation_tokens_total") - tokens_before < ENDLESS["n"] * ENDLESS["max_tokens"]


def test_a_killed_ingress_replica_ends_only_its_own_requests(server):
    connections = []
    for count in range(1, 4):
        connections.append(server.send_without_reading(**ENDLESS))
        eventually(lambda: num_open(server) == 4 * count)  # noqa: B023
    actors = ray.util.list_named_actors(all_namespaces=True)
    kill(min(actor["name"] for actor in actors if f"#{INGRESS_NAME}#" in actor["name"]))
    eventually(lambda: server.request("GET", "/health").ok)
    eventually(lambda: num_open(server) in (4, 8), 20)
    assert all(len(server.complete(PROMPT, 4)) == 4 for _ in range(4))
    for connection in connections:
        connection.close()
    eventually(lambda: not num_open(server), 20)


def test_a_killed_replicas_adapters_move_to_the_other(server, zoo, model):
    before = by_engine(server, "lora_cache_queries_total")
    stream = server.events(**ENDLESS, model="a4")
    next(stream)
    [holder] = eventually(lambda: [name for name, count in by_engine(server, "num_requests_running").items() if count])
    [other] = before.keys() - {holder}
    kill(holder)
    assert "replica that had this request was lost" in list(stream)[-1]["error"]["message"]
    assert server.complete(PROMPT, 8, model="a4") == reference.greedy(model, PROMPT, 8, zoo.adapter(model, 4))
    eventually(lambda: by_engine(server, "lora_cache_queries_total")[other] == before[other] + 1)
    assert all(len(server.complete(PROMPT, 4, model=name)) == 4 for name in NAMES)


def test_clearing_an_applications_shared_state_spares_the_others(server):
    states = [shared_state(*key) for key in [("gone", "responses"), ("gone", "start"), ("kept", "responses")]]
    for state in states:
        state["id"] = "text"
    clear_shared_state("gone")
    assert [dict(state.items()) for state in states] == [{}, {}, {"id": "text"}]
