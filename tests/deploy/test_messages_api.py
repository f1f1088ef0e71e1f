"""Tests /v1/messages with Anthropic's client. The servers run the real application over an in-process engine."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Literal

import anthropic
import pydantic
import pytest

from outrider.api.engine.frontend import Frontend
from outrider.core.errors import EngineError
from outrider.core.limits import MAX_BODY_BYTES
from support.anthropic_client import ask, checked_events, client_of, error_of, named_events, summary
from support.letters import save_letters
from support.loopback import loopback_server
from support.scripted import save_scripted, writing
from support.serving import KEY, eventually
from support.zoo import prompt_ids, words

HELLO = [{"role": "user", "content": "w10 w11"}]
SHORT = {"model": "base", "messages": HELLO, "max_tokens": 6}
GREEDY = {"temperature": 0, "ignore_eos": True}
WIND = {"name": "wind", "description": "The wind at an hour.", "input_schema": {"type": "object"}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY_TOOLS = [{"name": name, "input_schema": CITY | {"additionalProperties": False}} for name in ("sun", "rain")]
THOUGHT = ["<think>", "I will ", "look.", "</think>"]
CALL = ["<tool_call>", '{"name": "wind", "arguments": {"ho', 'ur": 9, "place": "Os', 'lo"}}', "</tool_call>"]
BROKEN_CALL = ["<tool_call>", '{"name": "wind", "arguments": {"hour": 1e999}}', "</tool_call>"]
ANSWER = ["It is ", "calm."]
TOKENS = [*THOUGHT, *CALL, *BROKEN_CALL, *ANSWER, "Wait."]
PARSERS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    model = zoo.model(max_position_embeddings=16384)
    letters = save_letters(shutil.copytree(zoo.adapter(model), tmp_path_factory.mktemp("adapters") / "letters"))
    args = {"served_model_name": "base", "lora_modules": [f"tuned={zoo.adapter(model)}", f"letters={letters}"]}
    args |= {"api_key": KEY, "server_dev_mode": True, "max_num_seqs": 1, "max_queued_requests": 1}
    with loopback_server(model=str(model), **args) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def scripted(zoo):
    """A server whose model writes the tokens that a request chooses with `says`."""
    model = save_scripted(zoo, TOKENS)
    with loopback_server(model=str(model), served_model_name="base", max_model_len=64, **PARSERS) as server:
        yield server


@pytest.fixture(scope="module")
def scripted_client(scripted):
    with client_of(scripted) as client:
        yield client


def says(*tokens):
    return writing(TOKENS, tokens)


def chat_answer(server, **body):
    answer = server.post("/v1/chat/completions", **body).json()
    return answer["choices"][0]["message"]["content"], answer["usage"]


def test_the_text_is_the_chat_routes_under_an_adapter_too(server, client):
    sampling = {"seed": 7, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "ignore_eos": True}
    texts = set()
    for model in ("base", "tuned"):
        body = {"model": model, "max_tokens": 12}
        text, usage = chat_answer(server, messages=[{"role": "system", "content": "w9"}, *HELLO], **body, **sampling)
        texts.add(text)
        body |= {"system": "w9", "messages": HELLO}
        message = ask(client, sampling, **body)
        assert summary(message) == ([{"type": "text", "text": text}], "max_tokens", None, 12)
        assert (message.model, message.usage.input_tokens) == (model, usage["prompt_tokens"])
        events = checked_events(server, **body, **sampling)
        assert "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta") == text
        body |= {"betas": ["a-beta-2026-01-01"], "extra_body": sampling, "metadata": {"user_id": "u"}}
        assert summary(client.beta.messages.create(**body)) == summary(message)
        with client.beta.messages.stream(**body) as stream:
            assert "".join(stream.text_stream) == text
    assert len(texts) == 2


def test_a_stop_sequence_is_named_and_left_out(server, client):
    text, _ = chat_answer(server, **SHORT, **GREEDY)
    stop = text.split()[2]
    message = ask(client, GREEDY, **SHORT, stop_sequences=["absent", stop])
    assert summary(message)[:3] == ([{"type": "text", "text": text[: text.index(stop)]}], "stop_sequence", stop)


def test_a_last_message_of_the_assistant_is_continued(server, client):
    text, usage = chat_answer(server, **SHORT, **GREEDY)
    begun = [*HELLO, {"role": "assistant", "content": " ".join(text.split()[:2])}]
    message = ask(client, GREEDY, model="base", messages=begun, max_tokens=4)
    assert message.content[0].text.split() == text.split()[2:]
    assert client.messages.count_tokens(model="base", messages=begun).input_tokens == usage["prompt_tokens"] + 2


def test_the_cached_and_the_other_input_tokens_add_up_to_the_count(server, client):
    system = [{"type": "text", "text": words(prompt_ids(70)), "cache_control": {"type": "ephemeral"}}]
    prompt = {"model": "base", "system": system, "messages": HELLO}
    count = client.messages.count_tokens(**prompt).input_tokens
    assert client.beta.messages.count_tokens(**prompt).input_tokens == count
    first, again = (client.messages.create(**prompt, max_tokens=1).usage for _ in range(2))
    assert (first.input_tokens, first.cache_read_input_tokens) == (count, 0)
    assert (again.input_tokens, again.cache_read_input_tokens) == (count - 64, 64)
    assert checked_events(server, **prompt, max_tokens=1)[0]["message"]["usage"]["cache_read_input_tokens"] == 64


def test_the_count_has_the_tools_and_uses_the_adapters_tokenizer(client):
    prompt = {"model": "letters", "messages": HELLO, "tools": CITY_TOOLS, "tool_choice": {"type": "none"}}
    usage = client.messages.create(**prompt, max_tokens=1).usage
    count = client.messages.count_tokens(**prompt).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens
    assert count > client.messages.count_tokens(model="letters", messages=HELLO).input_tokens


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "rain"}], ids=str
)
def test_a_forced_call_fits_its_schema(client, choice):
    body = {"model": "letters", "messages": HELLO, "max_tokens": 200, "tools": CITY_TOOLS, "tool_choice": choice}
    message = ask(client, {"seed": 1}, **body)
    [call] = message.content
    assert (call.input, message.stop_reason) == ({"city": "Oslo"}, "tool_use")
    assert call.name in ([choice["name"]] if "name" in choice else ["sun", "rain"])


def test_the_client_parses_a_structured_answer(client):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    body = {"model": "letters", "messages": HELLO, "max_tokens": 200, "extra_body": {"seed": 1}}
    message = client.messages.parse(**body, output_format=Place)
    assert isinstance(message.parsed_output, Place) and message.stop_reason == "end_turn"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_sends_the_thinking_and_the_result_back(scripted, scripted_client, display, monkeypatch):
    body = {"model": "base", "max_tokens": 20, "tools": [WIND], "thinking": {"type": "adaptive", "display": display}}
    script = says(*THOUGHT, "Wait.", *CALL)
    checked_events(scripted, messages=HELLO, **body, **script)
    first = ask(scripted_client, script, messages=HELLO, **body)
    thinking, text, call = first.content
    assert thinking.thinking == ("" if display == "omitted" else "I will look.") and thinking.signature
    assert (text.text, call.input, first.stop_reason) == ("Wait.", {"hour": 9, "place": "Oslo"}, "tool_use")

    prompts = []
    outputs = Frontend.outputs
    monkeypatch.setattr(Frontend, "outputs", lambda *args: prompts.append(args[1][0].prompt) or outputs(*args))
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "2 knots"}
    turns = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(scripted_client, says(*ANSWER), messages=turns, **body)
    assert summary(second)[:2] == ([{"type": "text", "text": "It is calm."}], "end_turn")
    for part in ("The wind at an hour.", "I will look.", "Wait.", "'place': 'Oslo'", "2 knots"):
        assert part in prompts[0]
    assert prompts[0].count(call.id) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_finishes_two_turns(scripted_client, stream):
    script = says(*CALL)
    calls = []

    @anthropic.beta_tool
    def wind(hour: int, place: str) -> str:
        """Returns the wind at an hour."""
        calls.append((hour, place))
        script.update(says(*ANSWER))
        return "2 knots"

    body = {"model": "base", "max_tokens": 20, "messages": HELLO, "max_iterations": 3, "extra_body": script}
    last = scripted_client.beta.messages.tool_runner(tools=[wind], stream=stream, **body).until_done()
    assert (calls, last.content[0].text, last.stop_reason) == ([(9, "Oslo")], "It is calm.", "end_turn")


@pytest.mark.parametrize(
    ("tokens", "fields", "expected", "stop_reason"),
    [
        ([*THOUGHT, *ANSWER], {"thinking": {"type": "disabled"}}, ["It is calm."], "end_turn"),
        (THOUGHT, {"thinking": {"type": "enabled", "budget_tokens": 1}, "max_tokens": 3}, ["I will"], "max_tokens"),
        (CALL, {"max_tokens": 3}, [{"hour": 9}], "max_tokens"),
        (CALL, {"stop_sequences": ['lo"']}, [{"hour": 9}], "stop_sequence"),
        (CALL, {"tool_choice": {"type": "none"}}, ["".join(CALL)], "end_turn"),
        (BROKEN_CALL, {}, [{"INVALID_JSON": '{"hour": 1e999}'}], "tool_use"),
        (["Wait.", *CALL, "calm."], {}, ["Wait.", {"hour": 9, "place": "Oslo"}, " calm."], "tool_use"),
        ([], {}, [], "end_turn"),
    ],
    ids=["no thinking", "thinking budget", "cut call", "stopped call", "no tool", "broken call", "later text", "empty"],
)
def test_an_unusual_answer_is_the_same_whole_and_streamed(scripted_client, tokens, fields, expected, stop_reason):
    message = ask(scripted_client, says(*tokens), **SHORT | {"max_tokens": 20, "tools": [WIND]} | fields)
    payloads = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    assert [getattr(block, payloads[block.type]) for block in message.content] == expected
    assert message.stop_reason == stop_reason


def test_a_tool_can_ask_for_its_arguments_as_they_come(scripted):
    body = SHORT | {"tools": [WIND | {"eager_input_streaming": True}]} | says(*CALL)
    deltas = [event["delta"] for event in checked_events(scripted, **body) if event["type"] == "content_block_delta"]
    assert "".join(delta["partial_json"] for delta in deltas) == '{"hour": 9, "place": "Oslo"}'


def test_the_key_may_be_in_either_header(server):
    both = {"auth_token": KEY, "default_headers": {"x-api-key": "other"}}
    for settings in ({"api_key": KEY}, {"auth_token": KEY}, both):
        with client_of(server, **settings) as client:
            assert client.messages.create(**SHORT).content
    with client_of(server, api_key="other") as client, pytest.raises(anthropic.AuthenticationError) as raised:
        client.messages.count_tokens(model="base", messages=HELLO)
    assert error_of(raised.value.body)[0] == "authentication_error"


def test_every_refusal_has_anthropics_shape_and_names_its_cause(server):
    def post(**fields):
        return server.post("/v1/messages", **SHORT | fields)

    impossible = {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    kinds = {401: "authentication_error", 404: "not_found_error"}
    for response, status, cause in [
        (server.request("POST", "/v1/messages", json=SHORT, headers={}), 401, "API key"),
        (server.send("/v1/messages", b'{"model": '), 400, "not valid JSON"),
        (server.send("/v1/messages", b" " * (MAX_BODY_BYTES + 1)), 413, "larger than the limit"),
        (server.request("GET", "/v1/messages"), 405, "Not Allowed"),
        (server.post("/v1/messages/batches"), 404, "Not Found"),
        (server.post("/v1/messages", model="base", messages=HELLO), 400, "max_tokens"),
        (server.post("/v1/messages/count_tokens", model="base", messages=image), 400, "'image'"),
        (server.post("/v1/messages/count_tokens", model="absent", messages=HELLO), 404, "'absent'"),
        (post(model="absent", stream=True), 404, "'absent'"),
        (post(messages=[]), 400, "messages"),
        (post(max_tokens=16384), 400, "prompt is too long: input length and `max_tokens` exceed context limit: "),
        (post(temperature=-1), 400, "temperature"),
        (post(stop_sequences=[""]), 400, "stop_sequences"),
        (post(tools=[WIND]), 400, "--enable-auto-tool-choice"),
        (post(thinking={"type": "enabled", "budget_tokens": 2}), 400, "thinking.budget_tokens"),
        (post(model="letters", output_config=impossible, stream=True), 400, "output_config.format"),
    ]:
        kind, message = error_of(response.json())
        assert (response.status_code, kind) == (status, kinds.get(status, "invalid_request_error")), message
        assert cause in message


def test_a_full_queue_refuses_and_an_aborted_answer_is_a_paused_turn(server, client):
    assert server.request("POST", "/pause?mode=keep&clear_cache=false").ok
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(client.messages.create, **SHORT) for _ in range(2)]
        try:
            eventually(lambda: server.metric("num_requests_waiting") == 2)
            refused = server.post("/v1/messages", **SHORT)
            assert server.request("POST", "/pause?mode=abort&clear_cache=false").ok
        finally:
            assert server.request("POST", "/resume").ok
    assert (refused.status_code, error_of(refused.json())[0]) == (429, "rate_limit_error")
    assert [answer.result().stop_reason for answer in waiting] == ["pause_turn"] * 2


def test_an_error_in_a_stream_is_its_last_event(server, client, monkeypatch):
    outputs = Frontend.outputs

    async def failing(*arguments):
        async with aclosing(outputs(*arguments)) as source:
            yield await anext(source)
        raise EngineError("the engine has stopped")

    monkeypatch.setattr(Frontend, "outputs", failing)
    body = SHORT | {"max_tokens": 16000}
    events = named_events(server.post("/v1/messages", stream=True, **body, **GREEDY))
    assert events[0]["type"] == "message_start"
    assert error_of(events[-1]) == ("overloaded_error", "the engine has stopped")
    with pytest.raises(anthropic.APIStatusError, match="the engine has stopped"):
        list(client.messages.create(stream=True, **body, extra_body=GREEDY))


def test_requests_are_counted_and_logged_and_end_when_the_client_leaves(server, client, caplog):
    def lines():
        return [json.loads(record.message) for record in caplog.records if record.name == "outrider.requests"]

    caplog.set_level(logging.INFO, "outrider.requests")
    before = server.metric("generation_tokens_total")
    message = client.messages.create(**SHORT | {"model": "tuned"}, extra_body=GREEDY)
    assert server.metric("generation_tokens_total") == before + 6
    assert server.post("/v1/messages", **SHORT, container="c").status_code == 400
    with client.messages.create(**SHORT | {"max_tokens": 16000}, stream=True, extra_body=GREEDY) as stream:
        next(stream)
    eventually(lambda: len(lines()) == 3 and not server.metric("num_requests_running"))
    assert [(line["route"], line["status"]) for line in lines()] == [("/v1/messages", code) for code in (200, 400, 499)]
    assert (lines()[0]["id"], lines()[0]["model"]) == (message.id, "tuned")
