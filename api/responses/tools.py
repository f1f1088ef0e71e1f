"""Turns a request's `tools` and `tool_choice` into the chat route's."""

from collections.abc import Iterator
from typing import Any

from ..openai.errors import ApiError
from .errors import quoted, unsupported
from .items import Json, chat_name

# These keys of a function are not shown to the model. The last two matter only to calls that OpenAI's own code makes.
_HIDDEN_KEYS = ("type", "async", "defer_loading", "allowed_callers", "output_schema")


def _functions(given: list[Json]) -> Iterator[tuple[Json, Json, str]]:
    """Yields each tool with its namespace, which may be empty, and its place in the body."""
    for index, tool in enumerate(given):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)} if name and all(
                isinstance(member, dict) for member in members
            ):
                yield from ((member, tool, f"tools[{index}].tools[{at}]") for at, member in enumerate(members))
            case {"type": "namespace"}:
                raise ApiError(400, f"tools[{index}] is a namespace, so it needs a name and a list of tools", "tools")
            case _:
                yield tool, {}, f"tools[{index}]"


def _chat_tool(tool: Json, namespace: Json, place: str) -> Json:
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
    function["name"] = chat_name(tool["name"], namespace.get("name"))
    if about := namespace.get("description"):  # Chat templates have no other place for it.
        function["description"] = f"{about}\n{function.get('description', '')}".rstrip()
    return {"type": "function", "function": function}


def namespaced_functions(given: list[Json]) -> dict[str, Json]:
    """Returns the `namespace` and the `name` of each checked function in a namespace, by its name in the chat."""
    return {
        chat_name(tool["name"], namespace["name"]): {"namespace": namespace["name"], "name": tool["name"]}
        for tool, namespace, _ in _functions(given)
        if namespace
    }


def _chosen_name(choice: Any, names: dict[str, str]) -> str | None:
    """Returns the chat's name for the function that is chosen, or None if there is no such function."""
    match choice:
        case {"type": "function", "name": str(name)}:
            return names.get(chat_name(name, choice.get("namespace")))
    return None


def _allowed_names(allowed: list[Any], names: dict[str, str]) -> set[str | None]:
    chosen = [_chosen_name(tool, names) for tool in allowed]
    if None in chosen:
        problem = f"tool_choice.tools[{chosen.index(None)}] must name one of the function tools"
        raise ApiError(400, problem, "tool_choice")
    return set(chosen)


def chat_tool_fields(given: list[Json], choice: str | Json | None) -> Json:
    tools = [_chat_tool(*function) for function in _functions(given)]
    # The Agents SDK chooses a function in a namespace as "namespace.name".
    names = {"{namespace}.{name}".format(**own): name for name, own in namespaced_functions(given).items()}
    names |= {tool["function"]["name"]: tool["function"]["name"] for tool in tools}
    match choice:
        case None | str():
            pass
        case {"type": "function"} if name := _chosen_name(choice, names):
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
            kept = _allowed_names(allowed, names)
            tools = [tool for tool in tools if tool["function"]["name"] in kept]
            choice = mode
        case {"type": kind} if kind not in ("function", "allowed_tools"):
            raise unsupported(f"a tool_choice of the type {quoted(kind)}", "tool_choice", "only function tools are")
        case _:
            forms = '{"type": "function", "name": one of the tools}, or allowed_tools with a mode and tools'
            raise ApiError(400, f"tool_choice must be {forms}", "tool_choice")
    return {"tools": tools or None, "tool_choice": choice}
