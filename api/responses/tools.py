"""Turns a request's `tools` and `tool_choice` into the chat route's."""

from typing import Any

from ..openai.errors import ApiError
from .errors import quoted, unsupported
from .items import Json

# These keys of a function are not shown to the model. The last two matter only to calls that OpenAI's own code makes.
_HIDDEN_KEYS = ("type", "async", "defer_loading", "allowed_callers", "output_schema")


def _chat_tool(tool: Json, place: str) -> Json:
    if (kind := tool.get("type", "function")) != "function":
        raise unsupported(f"{place}: a tool of the type {quoted(kind)}", "tools", "only function tools are")
    if not isinstance(tool.get("name"), str) or not tool["name"]:
        raise ApiError(400, f'{place} must be {{"type": "function", "name": ..., "parameters": ...}}', "tools")
    for key in ("async", "defer_loading"):
        if tool.get(key):
            raise unsupported(f"{place}.{key}", "tools")
    if isinstance(callers := tool.get("allowed_callers"), list) and "direct" not in callers:
        raise unsupported(f'{place}.allowed_callers without "direct"', "tools")
    function = {key: value for key, value in tool.items() if key not in _HIDDEN_KEYS and value is not None}
    return {"type": "function", "function": function}


def _allowed_names(allowed: list[Any], names: set[str]) -> set[str]:
    for index, tool in enumerate(allowed):
        match tool:
            case {"type": "function", "name": str(name)} if name in names:
                continue
        raise ApiError(400, f"tool_choice.tools[{index}] must name one of the function tools", "tool_choice")
    return {tool["name"] for tool in allowed}


def chat_tool_fields(given: list[Json], choice: str | Json | None) -> Json:
    tools = [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    names = {tool["function"]["name"] for tool in tools}
    match choice:
        case None | str():
            pass
        case {"type": "function", "name": str(name)} if name in names:
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            names = _allowed_names(allowed, names)
            tools = [tool for tool in tools if tool["function"]["name"] in names]
            choice = mode
        case {"type": kind} if kind not in ("function", "allowed_tools"):
            raise unsupported(f"a tool_choice of the type {quoted(kind)}", "tool_choice", "only function tools are")
        case _:
            forms = '{"type": "function", "name": one of the tools}, or allowed_tools with a mode and tools'
            raise ApiError(400, f"tool_choice must be {forms}", "tool_choice")
    return {"tools": tools or None, "tool_choice": choice}
