"""Renders a conversation with a chat template, which transformers runs in Jinja's sandbox."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import mark_control_tokens

from ...core.errors import ConfigError, RequestError, first_line, name_some
from ...core.limits import MAX_SANITIZED_TOKENS, check_count
from ..notices import warn_once
from .conversions import developer_as_system, standard_calls, with_tools
from .messages import OPENAI_ROLES, Message, read_messages
from .past_calls import call_writer
from .probing import Place, convert, fit_conversation
from .template_process import TemplateProcess, render_here, written_tokens

Conversation = Sequence[Mapping[str, Any]]

_NO_TOKEN = re.compile("(?!)")
_OWN_ARGUMENTS = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}
_PARSERS_THAT_SHOW_TOOLS = ("pythonic", "phi4_mini_json")  # Gemma 3's and Phi-4-mini's own templates do not.


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A rendered conversation. `RequestBuilder.encode` tokenizes it."""

    text: str
    # With sanitize_control_tokens, this is the text with transformers' marks around users' control tokens.
    marked: str | None = None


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


def _control_tokens(tokenizer: Any, source: str, process: TemplateProcess | None) -> re.Pattern[str]:
    """Returns a pattern for the tokens that transformers' `sanitize_control_tokens` keeps users from writing."""
    added = tokenizer.added_tokens_decoder.values()
    ordinary = [token.content for token in added if not token.special]
    if tokenizer.chat_control_tokens is None:
        in_template = (process.written_tokens if process else written_tokens)(source, ordinary)
    else:
        in_template = [token for token in ordinary if token in tokenizer.chat_control_tokens]
    tokens = sorted([*(token.content for token in added if token.special), *in_template], key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens))) if tokens else _NO_TOKEN


def _check_options(tokenizer: Any, options: ChatOptions) -> None:
    if (content_format := options.chat_template_content_format) not in ("auto", "string", "openai"):
        raise RequestError(f"chat_template_content_format={content_format!r} is not auto, string or openai")
    if options.add_generation_prompt and options.continue_final_message:
        raise RequestError("continue_final_message needs add_generation_prompt=False", "continue_final_message")
    if not (options.chat_template or tokenizer.chat_template):
        raise RequestError("the model has no chat template; give one with the chat_template option", "chat_template")


def _reads_variable(source: str, name: str) -> bool:
    """Returns whether a template seems to read the variable. A message's field of the same name does not count."""
    return name in source and re.search(rf"{name}\b(?<![\w.'\"]{name})", source) is not None


def _described(tool: Any) -> Any:
    """Gives a tool an empty description if it has none. OpenAI's API allows that, but gpt-oss's template raises."""
    match tool:
        case {"function": dict(function)} if function.get("description") is None:
            return {**tool, "function": function | {"description": ""}}
    return tool


def _warn_about_unread_inputs(source: str, inputs: Mapping[str, Any]) -> None:
    for name in ("tools", "documents"):
        if inputs.get(name) and not _reads_variable(source, name):
            warn_once(f"The chat template has no place for {name}, so the model does not see them; set chat_template")
    if inputs.get("reasoning_effort") and "reasoning_effort" not in source and "enable_thinking" not in source:
        warn_once("The chat template reads neither reasoning_effort nor enable_thinking, so the effort has no effect")


def _report_dropped(conversation: list[Message], places: Sequence[Place], num_added: int) -> None:
    """Refuses a role that neither OpenAI nor the template knows. What else is dropped, the template drops by design."""
    for place in places:
        role = conversation[place.index]["role"]
        if role not in OPENAI_ROLES and place.field == "content":
            raise RequestError(
                f"messages[{place.index - num_added}] has the role {role[:64]!r}, which the chat template leaves out; "
                f"use one of {', '.join(OPENAI_ROLES)}",
                "messages",
            )
        whose = role if role in OPENAI_ROLES else "other"
        warn_once(f"The chat template leaves out the {place.field} of some {whose} messages")


def check_variables(variables: dict[str, Any], field: str = "chat_template_kwargs") -> None:
    """Refuses variables for the template whose names are arguments of `apply_chat_template`."""
    if taken := variables.keys() & _OWN_ARGUMENTS:
        raise RequestError(f"{field} cannot set {name_some(taken)}", field)


def _render(
    tokenizer: Any,
    messages: Conversation,
    options: ChatOptions,
    process: TemplateProcess | None,
    tool_call_parser: str | None,
) -> ChatPrompt:
    source = tokenizer.get_chat_template(options.chat_template, options.tools)  # The option may be the name of one.
    conversation = read_messages(messages, source)
    if "developer" not in source:  # Such a template may still write the role, but its model has never seen that.
        conversation = developer_as_system(conversation)
    inputs = dict(options.chat_template_kwargs or {})
    is_sanitized = inputs.pop("sanitize_control_tokens", None)
    is_sanitized = tokenizer.sanitize_control_tokens if is_sanitized is None else is_sanitized
    check_variables(inputs)
    write_calls = call_writer(source, tool_call_parser)
    tools = options.tools
    if tools and "<|channel|>" in source:
        tools = [*map(_described, tools)]
    elif tools and tool_call_parser in _PARSERS_THAT_SHOW_TOOLS and not _reads_variable(source, "tools"):
        conversation = with_tools(write_calls, tools, conversation)
        tools = None
    inputs["tools"] = tools
    _warn_about_unread_inputs(source, inputs)
    if is_sanitized:
        control_tokens = _control_tokens(tokenizer, source, process)
        inputs = mark_control_tokens(inputs, control_tokens)
    arguments = {
        **tokenizer.special_tokens_map,
        **inputs,
        "chat_template": source,
        "add_generation_prompt": options.add_generation_prompt,
        "continue_final_message": options.continue_final_message,
    }
    run_template = partial(process.render, **arguments) if process else partial(render_here, **arguments)
    as_parts = options.chat_template_content_format == "openai"
    fit = fit_conversation(conversation, run_template, arguments, as_parts, write_calls)
    _report_dropped(conversation, fit.dropped, len(conversation) - len(messages))
    if not is_sanitized:
        return ChatPrompt(run_template(convert(conversation, fit.steps)))
    # Marking follows the parsing of arguments, which decodes escapes. It precedes the writing of past calls, whose
    # markers must stay control tokens.
    conversation = standard_calls(conversation) if standard_calls in fit.steps else conversation
    marked = run_template(convert(mark_control_tokens(conversation, control_tokens), fit.steps))
    text = mark_control_tokens(marked, _NO_TOKEN)  # Marking a text removes its earlier marks, of which a token has two.
    check_count("messages", (len(marked) - len(text)) // 2, "control tokens to sanitize", MAX_SANITIZED_TOKENS)
    return ChatPrompt(text, marked)


def render(
    tokenizer: Any,
    messages: Conversation,
    options: ChatOptions,
    process: TemplateProcess | None = None,
    tool_call_parser: str | None = None,
) -> ChatPrompt:
    """Returns the conversation's prompt, for which it is converted if the template would drop a part or raise.

    Given a `process`, a template that comes with the options runs in it. `tool_call_parser` decides how
    past calls and tools are written if the template has no place for them.
    """
    _check_options(tokenizer, options)
    process = None if options.chat_template is None else process
    try:
        return _render(tokenizer, messages, options, process, tool_call_parser)
    except RequestError:
        raise
    except Exception as error:  # A template can raise whatever its expressions do.
        raise RequestError(f"the chat template failed on these messages: {first_line(error)}", "messages") from error
