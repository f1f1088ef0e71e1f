"""Turns Anthropic's `tools` and `tool_choice` into a chat's."""

import json
from typing import Any

from .errors import refusal


def _description(tool: dict[str, Any], place: str) -> str | None:
    """Returns the tool's description with its `input_examples`, for which chat templates have no other place."""
    description = tool.get("description")
    if not isinstance(description, str | None):
        raise refusal(f"{place}.description", "must be a string")
    if not (examples := tool.get("input_examples")):
        return description
    return f"{description or ''}\nExamples of input: {json.dumps(examples, ensure_ascii=False)}".lstrip()


def chat_tool(tool: dict[str, Any], place: str) -> dict[str, Any]:
    """Returns one of the client's own tools as a function. Anthropic's built-in tools are refused."""
    if (kind := tool.get("type")) not in (None, "custom"):
        problem = f"a tool of the type {str(kind)[:64]!r} is not supported, only one with a name and an input_schema"
        raise refusal(place, problem)
    if tool.get("defer_loading"):
        raise refusal(f"{place}.defer_loading", "is not supported, because there is no tool search")
    callers = tool.get("allowed_callers")
    if callers is not None and not (isinstance(callers, list) and "direct" in callers):
        raise refusal(f"{place}.allowed_callers", "must include direct, because there is no code execution")
    if not isinstance(name := tool.get("name"), str) or not name:
        raise refusal(f"{place}.name", "must be a non-empty string")
    if not isinstance(schema := tool.get("input_schema"), dict) or schema.get("type", "object") != "object":
        raise refusal(f"{place}.input_schema", "must be the JSON schema of an object")
    if not isinstance(strict := tool.get("strict"), bool | None):
        raise refusal(f"{place}.strict", "must be true or false")
    function = {"name": name, "description": _description(tool, place), "parameters": schema, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def chat_tool_choice(choice: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the chat's `tool_choice` and `parallel_tool_calls`. `tools` are Anthropic's."""
    chosen: str | dict[str, Any]
    match choice:
        case {"type": "auto" | "none" as kind}:
            chosen = kind
        case {"type": "any"}:
            chosen = "required"
        case {"type": "tool", "name": str(name)}:
            if all(tool.get("name") != name for tool in tools):
                raise refusal("tool_choice.name", f"{name[:64]!r} is not one of the tools")
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise refusal("tool_choice", "must have the type auto, any or none, or the type tool and a name")
    if not isinstance(is_single := choice.get("disable_parallel_tool_use"), bool | None):
        raise refusal("tool_choice.disable_parallel_tool_use", "must be true or false")
    return {"tool_choice": chosen, "parallel_tool_calls": not is_single}
