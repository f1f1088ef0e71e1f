"""Anthropic's own client for a test server, and checks of what it receives against the SDK's types."""

import json
import re

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from .serving import KEY

_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*message_delta message_stop"
)
_EVENT = TypeAdapter(RawMessageStreamEvent)


def client_of(server, **settings):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=240, **(settings or {"api_key": KEY}))


def named_events(response):
    """Returns a stream's events, each of which must be named after its type."""
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        if not text.startswith(":"):
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def checked_events(server, **body):
    """Returns the events of a streamed request, which must have the SDK's types and come in the specified order."""
    events = named_events(server.post("/v1/messages", stream=True, **body))
    assert _ORDER.fullmatch(" ".join(event["type"] for event in events)), events
    num_stopped = 0
    for event in events:
        _EVENT.validate_python(event, strict=True)
        assert event.get("index", num_stopped) == num_stopped
        num_stopped += event["type"] == "content_block_stop"
    return events


def summary(message):
    """Returns what a message says, without the ids and the cached tokens, which differ between two requests."""
    blocks = [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def ask(client, extra_body=None, **body):
    """Returns the client's whole message, after checking that its streamed one is the same."""
    raw = client.messages.with_raw_response.create(**body, extra_body=extra_body)
    whole = Message.model_validate(raw.json(), strict=True)
    with client.messages.stream(**body, extra_body=extra_body) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def error_of(body):
    """Returns the type and the message of an error, which must have the SDK's type."""
    error = ErrorResponse.model_validate(body).error
    return error.type, error.message
