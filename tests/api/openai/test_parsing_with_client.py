"""OpenAI's client gets the calls of an answer that is nearly right, whole and streamed."""

import pytest

from support.loopback import loopback_server
from support.scripted import save_scripted, writing

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("wind", "sun")]
WIND = ("wind", '{"hour": 9}')
SUN = ("sun", "{}")
SPECIAL = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
# An answer is a list of tokens, of which none comes twice.
HEAD = ["<tool_call>", '\n{"name": "wi', 'nd", "arguments": {"ho', 'ur": 9']
NO_OUTER_BRACE = [*HEAD, "}\n</tool", '_call>\n<tool_call>\n{"name": "sun", "arguments": {}}\n', "</tool_call>"]
IN_REASONING = ["<think>", "I will look.\n", *HEAD, "}}\n", "</tool_call>", "\n", "</think>"]
WITH_ID = ["[TOOL_CALLS]", "wind", "[CALL_ID]", "q7Rt20xLm", "[ARGS]", '{"hour"', ": 9}"]
SEVERAL = [*WITH_ID, "[TOOL_CALLS]sun[CALL_ID][ARGS]{}", '[TOOL_CALLS]wind[ARGS]{"hour": 9}']
TOKENS = [*NO_OUTER_BRACE, *IN_REASONING, *SEVERAL]


@pytest.fixture(scope="module")
def model(zoo):
    return save_scripted(zoo, TOKENS, SPECIAL)


@pytest.fixture(scope="module")
def client(request, model):
    parsers = {"enable_auto_tool_choice": True, "tool_call_parser": request.param, "reasoning_parser": "qwen3"}
    with loopback_server(model=str(model), served_model_name="base", max_model_len=64, **parsers) as server:
        yield server.client


def answers(client, tokens, **settings):
    """Makes the model write the tokens, and returns the whole and the streamed result."""
    ask = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    ask |= writing(TOKENS, tokens) | settings
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.until_done().current_completion_snapshot
    results = []
    for completion in (client.chat.completions.create(**ask), streamed):
        [choice] = completion.choices
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        results.append((getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason))
    return results


@pytest.mark.parametrize(
    ("client", "tokens", "settings", "expected"),
    [
        ("hermes", NO_OUTER_BRACE, {}, (None, None, [WIND, SUN], "tool_calls")),
        ("hermes", IN_REASONING, {}, ("I will look.", None, [WIND], "tool_calls")),
        ("hermes", HEAD, {}, (None, None, [WIND], "tool_calls")),
        ("hermes", NO_OUTER_BRACE, {"max_tokens": len(HEAD)}, (None, None, [("wind", '{"hour": 9')], "length")),
        ("hermes", NO_OUTER_BRACE, {"stop": "}"}, (None, None, [("wind", '{"hour": 9')], "tool_calls")),
        ("mistral", WITH_ID, {}, (None, None, [WIND], "tool_calls")),
        ("mistral", SEVERAL, {}, (None, None, [WIND, SUN, WIND], "tool_calls")),
    ],
    ids=["no outer brace", "in reasoning", "ended early", "cut by length", "cut by a stop", "with an id", "several"],
    indirect=["client"],
    scope="module",
)
def test_the_client_gets_the_same_calls_whole_and_streamed(client, tokens, settings, expected):
    assert answers(client, tokens, **settings) == [expected, expected]
