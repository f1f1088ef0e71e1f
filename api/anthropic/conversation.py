"""Turns Anthropic's system prompt and messages, whose content is a list of blocks, into a chat's messages."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..inputs.messages import Message, text_parts
from ..openai.errors import ApiError
from .errors import refusal
from .signatures import reasoning_in

_FORMS = {
    "text": '"text": a string',
    "thinking": '"thinking": a string',
    "tool_use": '"id": a string, "name": a string, "input": an object',
    "tool_result": '"tool_use_id": a string',
}
_MESSAGE_FIELDS = ("role", "content", "cache_control", "clear_at")
_FAILED = "Error: "  # Chat templates have no field for a failed call, so the result's text says it.
# Claude Code opens its system prompt with this label. It differs in each request, which would defeat the prefix cache.
_BILLING_LABEL = re.compile(r"x-anthropic-billing-header:.*\s*")


def _blocks(content: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Yields each block with its place in the body. A string is one text block."""
    if not isinstance(content, str | list):
        raise refusal(place, "must be a string or a list of content blocks")
    for index, block in enumerate(text_parts(content) if isinstance(content, str) else content):
        yield block, f"{place}[{index}]"


def _bad_block(block: Any, place: str, allowed: tuple[str, ...]) -> ApiError:
    match block:
        case {"type": str(kind)} if kind in allowed:
            return refusal(place, f'must be {{"type": "{kind}", {_FORMS[kind]}}}')
        case {"type": str(kind)}:
            return refusal(place, f"a block of the type {kind[:64]!r} is not supported here, only {', '.join(allowed)}")
    return refusal(place, "must be a content block with a type")


def _texts(content: Any, place: str) -> Iterator[str]:
    """Yields the texts of content that may hold nothing else."""
    for block, at in _blocks(content, place):
        match block:
            case {"type": "text", "text": str(text)}:
                yield text
            case _:
                raise _bad_block(block, at, ("text",))


def _system_messages(content: Any, place: str) -> list[Message]:
    texts = [text for text in _texts(content, place) if text and not _BILLING_LABEL.fullmatch(text)]
    return [{"role": "system", "content": text_parts(*texts)}] if texts else []


def _tool_message(block: dict[str, Any], place: str) -> Message:
    if block.get("status") not in (None, "completed", "failed"):
        raise refusal(f"{place}.status", "only completed and failed are supported")
    if not isinstance(block.get("is_error"), bool | None):
        raise refusal(f"{place}.is_error", "must be true or false")
    content = block.get("content")
    texts = [*_texts("" if content is None else content, f"{place}.content")] or [""]
    if block.get("is_error") or block.get("status") == "failed":
        texts[0] = _FAILED + texts[0]
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text_parts(*texts)}


def _user_messages(content: Any, place: str) -> list[Message]:
    """Returns a tool message for each result, and a user's message for each run of texts, in the blocks' order."""
    items: list[Any] = []
    for block, at in _blocks(content, place):
        match block:
            case {"type": "text", "text": str(text)}:
                items.append(text)
            case {"type": "tool_result", "tool_use_id": str()}:
                items.append(_tool_message(block, at))
            case _:
                raise _bad_block(block, at, ("text", "tool_result"))
    if not items:
        raise refusal(place, "must have at least one block")
    messages: list[Message] = []
    for are_texts, run in groupby(items, lambda item: isinstance(item, str)):
        if are_texts:
            messages.append({"role": "user", "content": text_parts(*run)})
        else:
            messages += run
    return messages


def _hidden_reasoning(block: dict[str, Any], place: str) -> str:
    try:
        return reasoning_in(str(block.get("signature")))
    except ValueError:
        raise refusal(f"{place}.signature", "is damaged; send the block back as it was received") from None


def _assistant_message(content: Any, place: str) -> Message:
    texts: list[str] = []
    thoughts = []
    calls: list[dict[str, Any]] = []
    for block, at in _blocks(content, place):
        match block:
            case {"type": "text", "text": str(text)} if calls and texts and text[:1].isspace():
                texts[-1] += text  # In a chat, the text around the calls is one text.
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought or _hidden_reasoning(block, at))
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case _:
                raise _bad_block(block, at, ("text", "thinking", "tool_use"))
    message: Message = {"role": "assistant", "content": text_parts(*filter(None, texts))}
    if any(thoughts):
        message["reasoning_content"] = "\n".join(filter(None, thoughts))
    return message | {"tool_calls": calls} if calls else message


def _chat_messages(given: dict[str, Any], place: str, precedes_a_user: bool) -> list[Message]:
    for field, value in given.items():
        if value and field not in _MESSAGE_FIELDS:
            raise refusal(place, f"the field {field[:64]!r} is not supported in a message")
    content = given.get("content")
    match given.get("role"), given.get("clear_at"):
        case "user", None:
            return _user_messages(content, f"{place}.content")
        case "assistant", None:
            return [_assistant_message(content, f"{place}.content")]
        case "system", None | "never" | "next_user_message" as clear_at:
            messages = _system_messages(content, f"{place}.content")
            return [] if clear_at == "next_user_message" and precedes_a_user else messages
        case "user" | "assistant" | "system", _:
            raise refusal(f"{place}.clear_at", "must be never or next_user_message, in a system message")
    raise refusal(f"{place}.role", "must be user, assistant or system")


def read_conversation(system: Any, messages: list[dict[str, Any]]) -> tuple[list[Message], bool]:
    """Returns the chat's messages, and whether the answer continues the last of them, which is then the assistant's."""
    conversation = [] if system is None else _system_messages(system, "system")
    last_user = max((index for index, given in enumerate(messages) if given.get("role") == "user"), default=-1)
    for index, given in enumerate(messages):
        conversation += _chat_messages(given, f"messages[{index}]", index < last_user)
    if messages[-1]["role"] != "assistant":
        return conversation, False
    final = conversation[-1]
    if "tool_calls" in final:
        raise refusal(f"messages[{len(messages) - 1}]", "a tool_use block needs a tool_result in the next message")
    if not final["content"] and "reasoning_content" not in final:  # There is nothing to continue.
        return conversation[:-1], False
    return conversation, True
