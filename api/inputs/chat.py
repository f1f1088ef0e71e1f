"""Renders a conversation with a chat template, which transformers runs in Jinja's sandbox."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from ...core.errors import ConfigError, RequestError, first_line
from ...core.limits import MAX_JSON_VALUES, check_count
from ..notices import warn_once
from .template_process import TemplateProcess

Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """The arguments of `LLM.chat` that control the template."""

    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def install_template(tokenizer: Any, template_or_path: str) -> None:
    """Gives the tokenizer the template of the `chat_template` option, and checks its syntax."""
    template = template_or_path
    if os.path.isfile(path := os.path.expanduser(template_or_path)):
        try:
            template = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read the chat_template {path}: {error}") from None
    elif "{" not in template:
        raise ConfigError(f"chat_template={template!r} is neither a file nor a Jinja template")
    tokenizer.chat_template = template
    try:
        render(tokenizer, [{"role": "user", "content": "Hello"}], ChatOptions())
    except RequestError as error:
        if isinstance(error.__cause__, TemplateSyntaxError):  # Any other error may be due to this one conversation.
            raise ConfigError(f"chat_template is not valid Jinja: {error.__cause__}") from None


def _parse_arguments(conversation: list[dict[str, Any]]) -> None:
    """Parses each tool call's arguments in place. OpenAI sends a string of JSON, but templates expect the object."""
    # This is an upper bound, which counts punctuation inside strings too. An exact count is slow over many small calls.
    num_values = 0
    for calls in (message.get("tool_calls", []) for message in conversation):
        for index, call in enumerate(calls):
            match call:
                case {"function": {"arguments": str(arguments)} as function}:
                    num_values += sum(map(arguments.count, "[{,"))
                    check_count("messages", num_values, "JSON values in the arguments of calls", MAX_JSON_VALUES)
                    with suppress(ValueError, RecursionError):
                        calls[index] = {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}


def _normalise(message: object, as_parts: bool) -> dict[str, Any]:
    """Checks a message, and returns a copy whose content is a list of text parts or else one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("messages: each must be an object with a role", "messages")
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        raise RequestError(
            "messages: content must be a string or a list of text parts; only text is supported", "messages"
        )
    normal = {**message, "content": parts if as_parts else "\n".join(part["text"] for part in parts)}
    # An empty tool_calls is dropped, because clients send null or [] back and templates test only for the key.
    calls = normal.pop("tool_calls", None)
    if calls and not isinstance(calls, list):
        raise RequestError("messages: tool_calls must be a list", "messages")
    return normal | {"tool_calls": list(calls)} if calls else normal


def render(tokenizer: Any, messages: Conversation, options: ChatOptions, process: TemplateProcess | None = None) -> str:
    """Returns the conversation's prompt. Given a `process`, a template that comes with the options runs in it."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a non-empty list", "messages")
    if (content_format := options.chat_template_content_format) not in ("auto", "string", "openai"):
        raise RequestError(f"chat_template_content_format={content_format!r} is not auto, string or openai")
    if options.add_generation_prompt and options.continue_final_message:
        raise RequestError("continue_final_message needs add_generation_prompt=False", "continue_final_message")
    if not (options.chat_template or tokenizer.chat_template):
        raise RequestError("the model has no chat template; give one with the chat_template option", "chat_template")
    conversation = [_normalise(message, content_format == "openai") for message in messages]
    _parse_arguments(conversation)
    arguments = {name: getattr(options, name) for name in ("add_generation_prompt", "continue_final_message", "tools")}
    template = options.chat_template
    variables = options.chat_template_kwargs or {}
    try:
        source = tokenizer.get_chat_template(template, options.tools)  # `template` may be the name of one.
        if options.tools and "tools" not in source:
            warn_once("The chat template has no place for tools, so the model does not see them; set chat_template")
        if process is None or template is None:
            rendered = tokenizer.apply_chat_template(
                conversation, tokenize=False, chat_template=template, **arguments, **variables
            )
            return str(rendered)
        given = [{key: value for key, value in message.items() if value is not None} for message in conversation]
        return process.render(given, chat_template=source, **arguments, **tokenizer.special_tokens_map | variables)
    except Exception as error:  # A template can raise whatever its expressions do.
        raise RequestError(f"the chat template failed on these messages: {first_line(error)}", "messages") from error
