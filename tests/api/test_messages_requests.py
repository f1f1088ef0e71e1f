"""Tests how a request to Anthropic's Messages API becomes a chat, without a model."""

import json
import re
from collections import Counter

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as BetaParams
from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
from pydantic import ValidationError

from outrider.api.anthropic.answer import MessageWriter, tool_input
from outrider.api.anthropic.errors import error_body
from outrider.api.anthropic.protocol import MessagesBody
from outrider.api.anthropic.signatures import signature_for
from outrider.api.inputs.messages import text_parts as texts
from outrider.api.openai.errors import ApiError

HELLO = {"role": "user", "content": "Hi"}
TOOL = {"name": "wind", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "c1", "name": "wind", "input": {"hour": 9}}
RESULT = {"type": "tool_result", "tool_use_id": "c1"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def chat(**fields):
    return MessagesBody(**{"messages": [HELLO], "max_tokens": 100, **fields}).as_chat()


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def test_blocks_become_the_chats_messages_in_order():
    body = chat(
        system=[*texts("x-anthropic-billing-header: cch=1f3;"), texts("Be brief.")[0] | CACHED],
        messages=[
            HELLO,
            {"role": "system", "content": "For one turn.", "clear_at": "next_user_message"},
            said(
                "assistant",
                {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                *texts("Wait"),
                CALL,
                *texts(" now"),
            ),
            said("user", RESULT | {"content": texts("no", "mast"), "is_error": True}, RESULT, *texts("So?", "Go.")),
            {"role": "system", "content": "For this turn.", "clear_at": "next_user_message"},
        ],
    )
    call = {"id": "c1", "type": "function", "function": {"name": "wind", "arguments": {"hour": 9}}}
    assert body.messages == [
        {"role": "system", "content": texts("Be brief.")},
        {"role": "user", "content": texts("Hi")},
        {"role": "assistant", "content": texts("Wait now"), "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": texts("Error: no", "mast")},
        {"role": "tool", "tool_call_id": "c1", "content": texts("")},
        {"role": "user", "content": texts("So?", "Go.")},
        {"role": "system", "content": texts("For this turn.")},
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "parallel_tool_calls": True}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"parallel_tool_calls": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 98}}, {"thinking_token_budget": 98}),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, {"thinking_token_budget": None}),
        ({"thinking": {"type": "adaptive"}}, {"chat_template_kwargs": {"enable_thinking": True}}),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"output_format": FORMAT}, {"response_format": chat(output_config={"format": FORMAT}).response_format}),
        ({"top_k": 3, "top_p": 0.5, "seed": 4}, {"top_k": 3, "top_p": 0.5, "seed": 4}),
        ({"messages": [HELLO, said("assistant")]}, {"messages": chat().messages, "add_generation_prompt": True}),
    ],
)
def test_a_field_becomes_the_chats(fields, expected):
    assert chat(tools=[TOOL], **fields).model_dump(include=set(expected)) == expected


def test_a_tools_examples_and_strictness_reach_the_chat():
    [tool] = chat(tools=[TOOL | CACHED | {"description": "Wind.", "input_examples": [{"a": 1}], "strict": True}]).tools
    description = 'Wind.\nExamples of input: [{"a": 1}]'
    expected = {"name": "wind", "description": description, "parameters": {"type": "object"}, "strict": True}
    assert tool == {"type": "function", "function": expected}


def test_what_changes_nothing_is_accepted():
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    fields = {"metadata": {"user_id": "u"}, "context_management": edits, "mcp_servers": [], "container": None}
    assert chat(**fields, **CACHED, service_tier="auto", a_new_label=1) == chat()


@pytest.mark.parametrize("name", sorted({*Params.__annotations__, *BetaParams.__annotations__}))
def test_no_field_of_the_sdk_is_unknown(name, monkeypatch):
    warnings = []
    monkeypatch.setattr("outrider.api.openai.protocol.warn_once", warnings.append)
    if name not in MessagesBody.model_fields:
        try:
            assert chat(**{name: "x"}) == chat()
        except ApiError as error:
            assert error.message == f"{name} is not supported in the Messages API"
    assert not warnings


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [said("user", *texts("a"), IMAGE)]}, r"messages\[0\].content\[1\]: a block of the type 'image'"),
        ({"messages": [said("user", RESULT | {"content": [IMAGE]})]}, r"content\[0\].content\[0\]: .* 'image'"),
        ({"messages": [said("user", {"type": "document"})]}, "'document'"),
        ({"messages": [said("user", CALL)]}, "'tool_use' is not supported here"),
        ({"messages": [said("user", {"type": "text"})]}, '"text": a string'),
        ({"messages": [said("user", "Hi")]}, "must be a content block"),
        ({"messages": [said("user")]}, "at least one block"),
        ({"messages": [said("user", RESULT | {"status": "running"})]}, "status"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content: must be a string"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role: must be user"),
        ({"messages": [HELLO | {"tool_calls": [1]}]}, "'tool_calls' is not supported"),
        ({"messages": [HELLO, said("assistant", CALL)]}, "needs a tool_result"),
        ({"messages": [said("assistant", {"type": "redacted_thinking", "data": "a"})]}, "'redacted_thinking'"),
        (
            {
                "messages": [
                    said("assistant", {"type": "thinking", "thinking": "", "signature": signature_for("a")[:-1]})
                ]
            },
            "signature: is damaged",
        ),
        ({"system": [IMAGE]}, r"system\[0\]: .* 'image'"),
        ({"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[1\].*web_search_20250305"),
        ({"tools": [{"name": "wind"}]}, "input_schema"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "sun"}}, "'sun' is not one of the tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice: must have"),
        ({"thinking": {"type": "between_tools"}}, "'between_tools'"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"output_config": {"effort": "some"}}, "output_config.effort"),
        ({"output_config": {"format": {"type": "json_object"}}}, "output_config.format: must be"),
        ({"output_config": {"format": FORMAT}, "messages": [HELLO, said("assistant", *texts("{"))]}, "last message"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"stop_sequences": ["a"] * 257}, "stop_sequences .* the limit is 256"),
        ({"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"kv_transfer_params": {"a": 1}}, "kv_transfer_params is not supported"),
        ({"seed": "a"}, "seed"),
    ],
)
def test_what_is_not_served_is_refused_by_name(fields, cause):
    with pytest.raises(ApiError) as raised:
        chat(**fields)
    assert raised.value.status == 400
    assert re.search(cause, error_body(raised.value)["error"]["message"])


def slots(value):
    """Yields each container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def test_a_wrong_value_anywhere_is_accepted_or_refused_but_breaks_nothing():
    thought = {"type": "thinking", "thinking": "", "signature": signature_for("a")}
    result = RESULT | {"content": texts("a"), "is_error": False, "status": "failed"}
    valid = {
        "max_tokens": 9,
        "system": texts("a"),
        "messages": [HELLO | {"clear_at": None}, said("assistant", thought, CALL), said("user", result)],
        "tools": [TOOL | {"type": "custom", "description": "a", "allowed_callers": ["direct"], "input_examples": [1]}],
        "tool_choice": {"type": "tool", "name": "wind", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
        "output_config": {"effort": "low", "format": FORMAT},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "chat_template_kwargs": {"a": 1},
    }
    outcomes = Counter()
    for index in range(len([*slots(valid)])):
        for wrong in (None, True, -1, 0.5, "", "\ud800", [], [[]], {}, {"type": []}):
            fields = json.loads(json.dumps(valid))
            container, key = [*slots(fields)][index]
            container[key] = wrong
            try:
                body = MessagesBody(**fields)
                body.as_tokenize()
                body.as_chat()
                MessageWriter(body)
                outcomes["accepted"] += 1
            except (ApiError, ValidationError):
                outcomes["refused"] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) > 100


@pytest.mark.parametrize(
    "arguments", ["[1]", '{"a": [1 2], "b": 3}', '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "word"]
)
def test_arguments_that_are_no_object_are_kept_as_text(arguments):
    assert tool_input(arguments) == {"INVALID_JSON": arguments}
