"""OpenAI's client and its Agents SDK get from /v1/responses what the chat route gives."""

import asyncio
import json
import logging
import re
from collections import defaultdict
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel, TypeAdapter

from outrider.api.openai import protocol as chat_protocol
from outrider.api.openai.response import ResponseBuilder
from outrider.api.responses import protocol, store
from outrider.core.errors import EngineError
from outrider.deploy.replies import REPLICA_LOST, Reply
from support.letters import save_letters
from support.loopback import loopback_server
from support.scripted import save_scripted, writing
from support.serving import KEY, eventually
from support.zoo import END

ROUTE = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "wind", "description": "Gives the wind.", "parameters": CITY | {"additionalProperties": False}}
TOOL = {"type": "function", **FUNCTION}
USER = {"role": "user", "content": "Hi"}
# The model ends its answer as soon as it may.
BRIEF = {"temperature": 0, "min_tokens": 6, "logit_bias": {END: 100}}
ENDLESS = {"input": "Hi", "ignore_eos": True, "max_output_tokens": 16000}
ORDER = re.compile(
    r"created (queued )?in_progress (output_item.added ("
    r"content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done "
    r"|content_part.added (output_text.delta )*output_text.done content_part.done "
    r"|(function_call_arguments.delta )+function_call_arguments.done "
    r")output_item.done )+(completed|incomplete)"
)


class Place(BaseModel):
    city: Literal["Oslo"]


@pytest.fixture(scope="module")
def model(zoo):
    return save_letters(zoo.copy(zoo.model(max_position_embeddings=16384)))


@pytest.fixture(scope="module")
def server(zoo, model):
    """A server that stores nothing."""
    options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    options |= {"lora_modules": [f"tuned={zoo.adapter(model)}"], "max_model_len": 512}
    with loopback_server(model=str(model), served_model_name="base", api_key=KEY, **options) as running:
        yield running


@pytest.fixture(scope="module")
def shared():
    return defaultdict(dict)


def storing(model, shared):
    limits = {"max_stored_responses": 4, "max_stored_response_bytes": 20_000, "max_num_seqs": 2}
    return loopback_server(shared.__getitem__, model=str(model), enable_responses_api_store=True, **limits)


@pytest.fixture(scope="module")
def replicas(model, shared):
    with storing(model, shared) as first, storing(model, shared) as second:
        yield first, second


def whole(server, **body):
    answer = server.post(ROUTE, **body)
    assert answer.status_code == 200, answer.text
    return Response.model_validate(answer.json())


def parse_events(text):
    """Returns a stream's events as the SDK's types, after checking their names and numbers."""
    lines = [block.split("\n") for block in text.strip().split("\n\n") if not block.startswith(":")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in lines]
    assert [name for name, _ in lines] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def streamed(server, **body):
    """Returns a stream's final response, after checking that the events are in order and add up to it."""
    events = parse_events(server.post(ROUTE, **body, stream=True).text)
    assert ORDER.fullmatch(" ".join(event.type.removeprefix("response.") for event in events))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert all(event.output_index == index for event in deltas)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in deltas) == text
    return response


def chat(server, messages, **body):
    answer = server.post("/v1/chat/completions", messages=messages, **body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def chat_text(server, messages, **body):
    return chat(server, messages, **body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_text_usage_and_logprobs_are_the_chat_routes_also_under_an_adapter(server, ask):
    texts = set()
    for name in ("base", "tuned"):
        settings = {"model": name, "temperature": 0.7, "seed": 5, "top_k": 9, "ignore_eos": True, "top_logprobs": 2}
        messages = [{"role": "system", "content": "Be brief."}, USER]
        expected = chat(server, messages, max_tokens=12, logprobs=True, **settings)
        response = ask(server, instructions="Be brief.", input="Hi", max_output_tokens=12, **settings)
        [choice] = expected["choices"]
        assert response.output_text == choice["message"]["content"]
        assert [entry.model_dump() for entry in response.output[0].content[0].logprobs] == choice["logprobs"]["content"]
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected["usage"]["prompt_tokens"], 12)
        assert (response.model, response.status, response.output[0].status) == (name, "incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        texts.add(response.output_text)
    assert len(texts) == 2


@pytest.mark.parametrize("ask", [whole, streamed])
def test_reasoning_and_a_call_become_items(server, ask):
    settings = {"chat_template_kwargs": {"prefill": "<think>"}, "thinking_token_budget": 5, "temperature": 0}
    choice = {"type": "function", "function": {"name": "wind"}}
    expected = chat(server, [USER], tools=[{"type": "function", "function": FUNCTION}], tool_choice=choice, **settings)
    message = expected["choices"][0]["message"]
    response = ask(server, input="Hi", tools=[TOOL], tool_choice={"type": "function", "name": "wind"}, **settings)
    reasoning, call = response.output
    assert reasoning.content[0].text == message["reasoning"]
    assert (call.name, call.arguments) == ("wind", message["tool_calls"][0]["function"]["arguments"])
    assert response.status == "completed"
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_an_empty_answer_is_one_empty_message(server):
    [message] = streamed(server, input="Hi", logit_bias={END: 100}).output
    assert (message.status, message.content[0].text) == ("completed", "")


@pytest.mark.slow
def test_the_items_keep_the_models_order_whole_and_streamed(zoo):
    tokens = ["First.", '<tool_call>{"name": "wind", "arguments": {', "}}</tool_call>Then.", "More."]
    options = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "max_model_len": 64}
    body = {"input": "Hi", "tools": [TOOL], "max_output_tokens": 3, **writing(tokens, tokens)}
    with loopback_server(model=str(save_scripted(zoo, tokens)), **options) as scripted:
        for first, call, last in (ask(scripted, **body).output for ask in (whole, streamed)):
            assert (first.content[0].text, call.arguments, last.content[0].text) == ("First.", "{}", " Then.")
            assert (call.status, last.status) == ("completed", "incomplete")


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_function_in_a_namespace_is_called_by_its_own_name(server, ask):
    tools = [{"type": "namespace", "name": "sea", "description": "At sea.", "tools": [TOOL]}]
    choice = {"type": "function", "name": "sea.wind"}
    settings = {"chat_template_kwargs": {"prefill": "</think>"}, "temperature": 0}
    [call] = ask(server, input="Hi", tools=tools, tool_choice=choice, **settings).output
    assert (call.namespace, call.name) == ("sea", "wind")
    body = protocol.ResponsesBody(input=[USER, call.to_dict()], tools=tools).as_chat()
    function = FUNCTION | {"name": "sea__wind", "description": "At sea.\nGives the wind."}
    assert body.tools == [{"type": "function", "function": function}]
    assert body.messages[1]["tool_calls"][0]["function"]["name"] == "sea__wind"


def test_the_clients_helpers_parse_structured_output(server):
    request = {"model": "tuned", "input": "Hi", "text_format": Place, "temperature": 0}
    with server.client.responses.stream(**request) as stream:
        responses = [stream.get_final_response(), server.client.responses.parse(**request)]
    assert [response.output_parsed for response in responses] == [Place(city="Oslo")] * 2


def test_the_items_of_one_answer_become_one_assistant_message():
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in ("a", "b")]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "First"}]},
        *(calls[0], {"role": "assistant", "content": " then"}, calls[1]),
        {"type": "function_call_output", "call_id": "a", "output": "calm"},
        {"role": "assistant", "content": "It is", "status": "incomplete"},
    ]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wind"}]}
    fields = {"tools": [TOOL, TOOL | {"name": "sun"}], "tool_choice": allowed, "reasoning": {"effort": "low"}}
    body = protocol.ResponsesBody(input=items, **fields).as_chat()
    tool_calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    reasoning = {"reasoning": "Hm.", "reasoning_content": "Hm."}
    assert body.messages == [
        USER,
        {"role": "assistant", "content": "First then", "tool_calls": tool_calls, **reasoning},
        {"role": "tool", "tool_call_id": "a", "content": "calm"},
        {"role": "assistant", "content": "It is"},
    ]
    assert body.continue_final_message and body.reasoning_effort == "low"
    assert (body.tools, body.tool_choice) == ([{"type": "function", "function": FUNCTION}], "required")


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_agent_finishes_a_tool_loop_of_two_turns(server, monkeypatch, is_streamed):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # Tracing would call OpenAI's servers.
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def wind(city: Literal["Oslo"]) -> str:
        """Gives the wind."""
        asked.append(city)
        return "calm"

    # The first turn must call the tool, and the second ends after a few tokens. The prefill switches reasoning off.
    extra = BRIEF | {"chat_template_kwargs": {"prefill": "</think>"}}

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
            settings = agents.ModelSettings(tool_choice="required", parallel_tool_calls=False, extra_body=extra)
            tuned = agents.OpenAIResponsesModel("tuned", client)
            agent = agents.Agent("sailor", instructions="Ask.", tools=[wind], model=tuned, model_settings=settings)
            if not is_streamed:
                return await agents.Runner.run(agent, "Hi", max_turns=2)
            result = agents.Runner.run_streamed(agent, "Hi", max_turns=2)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    call = {"id": "1", "type": "function", "function": {"name": "wind", "arguments": '{"city": "Oslo"}'}}
    messages = [{"role": "system", "content": "Ask."}, USER, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "calm"})
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    assert asked == ["Oslo"] and len(result.raw_responses) == 2
    assert result.final_output == chat_text(server, messages, model="tuned", tools=tools, **extra) != ""


def test_every_field_of_the_sdk_is_read_refused_or_known_to_be_harmless():
    lists = [protocol.ResponsesBody.model_fields, protocol._UNSUPPORTED, protocol._IGNORED]
    lists += [chat_protocol._UNSUPPORTED, chat_protocol._IGNORED]
    assert not ResponseCreateParamsBase.__annotations__.keys() - set().union(*lists)


def test_what_is_not_served_is_refused_by_name(server):
    image = {"type": "input_image", "image_url": "data:image/png;base64,"}
    begun = {"role": "assistant", "content": "{", "status": "incomplete"}
    refused = [
        ("tools[0].tools[0]", "tools", {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]}),
        ("list of tools", "tools", {"tools": [{"type": "namespace", "name": "a", "tools": [1]}]}),
        ("unfinished", "text.format", {"input": [USER, begun], "text": {"format": {"type": "json_object"}}}),
        ("web_search", "tools", {"tools": [TOOL, {"type": "web_search"}]}),
        ("defer_loading", "tools", {"tools": [TOOL | {"defer_loading": True}]}),
        ('"name"', "tools", {"tools": [{"type": "function", "function": FUNCTION}]}),
        ("file_search", "tool_choice", {"tool_choice": {"type": "file_search"}}),
        ("one of the tools", "tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "name": "x"}}),
        ("input[1].content[0]", "input", {"input": [USER, {"role": "user", "content": [image]}]}),
        ("input_image", "input", {"input": [{"type": "function_call_output", "call_id": "a", "output": [image]}]}),
        ("item_reference", "input", {"input": [{"id": "msg_1"}]}),
        ("encrypted_content", "input", {"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}]}),
        ("input[0].call_id", "input", {"input": [{"type": "function_call", "name": "a", "arguments": ""}]}),
        ("input[0].role", "input", {"input": [{"role": ["user"], "content": "Hi"}]}),
        ("one item or more", "input", {"input": []}),
        ("maximum context length", "input", {"input": "H" * 600}),
        ("maximum context length", "max_output_tokens", {"max_output_tokens": 600}),
        ("text.format", "text.format", {"text": {"format": {"type": "json_object", "schema": CITY}}}),
        ("nonsense", "text.format", {"text": {"format": {"type": "json_schema", "schema": {"type": "nonsense"}}}}),
        ("verbosity", "text.verbosity", {"text": {"verbosity": "low"}}),
        ("reasoning.effort", "reasoning.effort", {"reasoning": {"effort": "some"}}),
        ("max_tokens", "reasoning", {"reasoning": {"max_tokens": 5}}),
        ("max_output_tokens", "max_tokens", {"max_tokens": 5, "max_output_tokens": 6}),
        ("everything", "include", {"include": ["everything"]}),
        ("--enable-responses-api-store", "background", {"background": True}),
        *((name, name, {name: {"id": "x"}}) for name in ("conversation", "prompt", "moderation", "n")),
    ]
    for words, field, body in refused:
        answer = server.post(ROUTE, **{"input": "Hi", "stream": True, **body})
        error = answer.json()["error"]
        assert (answer.status_code, error["param"]) == (400, field) and words in error["message"], error
    assert whole(server, input="H" * 600, truncation="auto", max_output_tokens=2).usage.input_tokens == 510


def test_without_the_store_a_request_is_answered_and_logged_but_not_kept(server, caplog):
    with caplog.at_level(logging.INFO):
        response = whole(server, input="Hi", store=True, **BRIEF)
    [line] = [json.loads(message) for message in caplog.messages if response.id in message]
    assert response.store is False and line["route"] == ROUTE
    with pytest.raises(openai.NotFoundError, match="--enable-responses-api-store"):
        server.client.responses.create(input="Hi", previous_response_id=response.id)


def test_a_failure_ends_a_stream_with_numbered_events_that_make_the_client_raise(server, monkeypatch):
    chunks = ResponseBuilder.chunks

    async def fail_after_one(self, observe):
        source = chunks(self, observe)
        yield await anext(source)
        await source.aclose()
        raise EngineError("the engine stopped")

    monkeypatch.setattr(ResponseBuilder, "chunks", fail_after_one)
    text = server.post(ROUTE, input="Hi", stream=True).text
    *_, failed, error = parse_events(text)
    assert failed.response.error.message == error.message == "the engine stopped"
    with pytest.raises(openai.APIError, match="the engine stopped"):
        list(server.client.responses.create(input="Hi", stream=True))

    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def relay_until_the_replica_is_lost():
        reply = Reply(send, f"/prefix{ROUTE}")
        await reply.send({"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]})
        begun = text[: text.index("event: response.failed")].encode()
        await reply.send({"type": "http.response.body", "body": begun, "more_body": True})
        await reply.fail_unless_ended(REPLICA_LOST)

    asyncio.run(relay_until_the_replica_is_lost())
    assert parse_events(b"".join(sent).decode())[-1].message == REPLICA_LOST.message


def test_another_replica_continues_lists_and_deletes_a_stored_response(replicas):
    first, second = replicas
    opening = streamed(first, input="Hi", instructions="Not inherited.", **BRIEF)
    assert second.client.responses.retrieve(opening.id).to_dict() == opening.to_dict()
    middle = whole(second, input="And?", previous_response_id=opening.id, **BRIEF)
    second.client.responses.delete(opening.id)
    assert first.request("GET", f"{ROUTE}/{opening.id}").status_code == 404
    last = whole(first, input="So?", previous_response_id=middle.id, **BRIEF)
    texts = ["Hi", opening.output_text, "And?", middle.output_text, "So?"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    expected = chat(first, messages, **BRIEF)
    assert last.output_text == expected["choices"][0]["message"]["content"]
    assert last.usage.input_tokens == expected["usage"]["prompt_tokens"]
    assert [item.content[0].text for item in second.client.responses.input_items.list(last.id, limit=2)] == texts[::-1]
    ResponseItemList.model_validate(second.request("GET", f"{ROUTE}/{last.id}/input_items").json())


def test_the_store_keeps_the_newest_responses_within_both_limits(replicas, shared):
    def kept(sizes, **body):
        body |= {"input": "Hi", "max_output_tokens": 1}
        ids = [whole(replicas[n % 2], metadata={"pad": "x" * size}, **body).id for n, size in enumerate(sizes)]
        return [replicas[0].request("GET", f"{ROUTE}/{name}").ok for name in ids]

    assert kept([0] * 6) == [False] * 2 + [True] * 4
    assert kept([8000, 8000, 8000, 30_000]) == [False, True, True, False]
    assert kept([0], store=False) == [False]
    assert len(shared["responses/ended"]) == len(shared["responses/index"]) == 2


def test_an_id_is_not_reused_and_a_newer_format_is_not_misread(replicas, shared):
    body = {"input": "Hi", "max_output_tokens": 1, "request_id": "mine"}
    assert whole(replicas[0], **body).id == "mine"
    assert replicas[1].post(ROUTE, **body).json()["error"]["param"] == "request_id"
    shared["responses/ended"]["mine"] = json.dumps({"version": store.FORMAT_VERSION + 1})
    with pytest.raises(openai.ConflictError, match="format version"):
        replicas[1].client.responses.retrieve("mine")


def test_a_background_response_ends_as_a_foreground_one_does(replicas):
    first, second = replicas
    queued = whole(first, input="Hi", background=True, **BRIEF)
    eventually(lambda: second.client.responses.retrieve(queued.id).status == "completed")
    ended = [second.client.responses.retrieve(queued.id), streamed(first, input="Hi", background=True, **BRIEF)]
    assert queued.status == "queued"
    assert [response.output_text for response in ended] == [chat_text(first, [USER], **BRIEF)] * 2
    with pytest.raises(openai.BadRequestError, match="completed"):
        second.client.responses.cancel(queued.id)
    assert first.post(ROUTE, input="Hi", background=True, model="absent").status_code == 404


def test_another_replica_cancels_a_background_response_that_outlasts_its_client(replicas, monkeypatch):
    first, second = replicas
    with first.client.responses.create(background=True, stream=True, extra_body=ENDLESS) as stream:
        name = next(stream).response.id
    for _ in range(5):  # These do not evict it.
        whole(second, input="Hi", max_output_tokens=1)
    assert second.client.responses.retrieve(name).status == "in_progress"
    assert second.post(ROUTE, input="Hi", previous_response_id=name).status_code == 400
    with monkeypatch.context() as patch:
        patch.setattr(store, "_LOST_AFTER_S", -1)
        assert second.client.responses.retrieve(name).status == "failed"
    assert [second.client.responses.cancel(name).status for _ in range(2)] == ["cancelled"] * 2
    eventually(lambda: first.metric("request_success_total", finished_reason="abort") == 1)
    assert first.client.responses.retrieve(name).status == "cancelled"


@pytest.mark.slow
def test_a_background_response_fails_when_its_replica_stops(replicas, model, shared):
    with storing(model, shared) as leaving:
        name = whole(leaving, background=True, **ENDLESS).id
    response = replicas[0].client.responses.retrieve(name)
    assert (response.status, response.error.message) == ("failed", store.SERVER_STOPPED.message)
