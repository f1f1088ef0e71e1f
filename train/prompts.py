"""Reads the file of prompts, whose lines are single user messages or whole chats."""

import json
from pathlib import Path
from typing import Any

from ..api.inputs.chat import ChatOptions
from ..api.inputs.prompts import RequestBuilder
from ..core.errors import ConfigError
from ..core.files import read_json_lines

TrainingPrompt = str | dict[str, Any]
"""One user message, or a chat as a dict of its "messages" and any of `_CHAT_KEYS`."""

_CHAT_KEYS = {"tools": list, "chat_template_kwargs": dict}


def _read_row(row: object, where: str) -> TrainingPrompt:
    fields = row if isinstance(row, dict) else {}
    if isinstance(prompt := fields.get("prompt"), str):
        return prompt
    messages = fields.get("messages") if prompt is None else prompt
    if not isinstance(messages, list):
        raise ConfigError(f'{where}: needs an object with a "prompt" string, or with a list of "messages"')
    # A fine-tuning set ends each chat with the wanted answer. The target writes its own in that place.
    while messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
        messages = messages[:-1]
    chat = {"messages": messages} | {key: fields[key] for key in _CHAT_KEYS if fields.get(key) is not None}
    for key, kind in _CHAT_KEYS.items():
        if not isinstance(chat.get(key, kind()), kind):
            raise ConfigError(f'{where}: "{key}" must be a JSON {"array" if kind is list else "object"}')
    return chat


def read_distinct_prompts(path: Path) -> dict[int, TrainingPrompt]:
    """Returns the prompts by line number. Repeats are dropped, or one could be both trained on and held out."""
    first_lines: dict[str, tuple[int, TrainingPrompt]] = {}
    for number, row in read_json_lines(path).items():
        prompt = _read_row(row, f"{path}, line {number}")
        first_lines.setdefault(json.dumps(prompt, sort_keys=True), (number, prompt))
    if len(first_lines) < 2:
        raise ConfigError(f"{path} needs at least two different prompts: one to train on, and one to hold out")
    return dict(first_lines.values())


def render_prompt(builder: RequestBuilder, prompt: TrainingPrompt) -> dict[str, Any]:
    """Applies the chat template, and returns the result as a prompt for `RequestBuilder.prepare`."""
    if isinstance(prompt, str):
        return builder.chat_prompt([{"role": "user", "content": prompt}], ChatOptions())
    options = ChatOptions(tools=prompt.get("tools"), chat_template_kwargs=prompt.get("chat_template_kwargs"))
    return builder.chat_prompt(prompt["messages"], options)
