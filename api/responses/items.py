"""Turns the items of a request's `input` into chat messages, and lists stored ones."""

from collections.abc import Sequence
from typing import Any

from ..openai.errors import ApiError
from .errors import quoted, unsupported

Json = dict[str, Any]

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def chat_name(name: str, namespace: Any) -> str:
    """Returns the name by which the model knows a function. As in vLLM, that starts with its namespace."""
    return f"{namespace}__{name}" if namespace else name


def _item_type(item: Json) -> Any:
    """Returns the type. A message may leave it out, and so may a reference, which is only an id."""
    return item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")


def _malformed(place: str, problem: str) -> ApiError:
    return ApiError(400, f"{place} {problem}", "input")


def _string(item: Json, field: str, place: str) -> str:
    if not isinstance(value := item.get(field), str):
        raise _malformed(f"{place}.{field}", "must be a string")
    return value


def _part_text(part: Any, place: str) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": kind} if kind not in (*_TEXT_PARTS, "refusal"):
            raise unsupported(f"{place}: a part of the type {quoted(kind)}", "input", "send only text")
    raise _malformed(place, 'must be {"type": "input_text", "text": a string}')


def _texts(content: Any, place: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise _malformed(place, "must be a string or a list of parts")
    return [_part_text(part, f"{place}[{index}]") for index, part in enumerate(content)]


def _chat_content(texts: list[str]) -> str | list[Json]:
    return texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]


def _thought(item: Json, place: str) -> str:
    """Returns a reasoning item's text, or else its summary."""
    if item.get("encrypted_content") and not item.get("content"):
        raise unsupported(f"{place}: reasoning as encrypted_content", "input", "send its content, or leave it out")
    field = "content" if item.get("content") else "summary"
    return "\n".join(_texts(item.get(field) or [], f"{place}.{field}"))


class _Chat:
    """Collects chat messages. The reasoning, the text and the calls of one answer become one assistant message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def _turn(self, may_follow_text: bool) -> Json:
        """Returns the assistant message that the next item belongs to. Calls stay together until their results."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or not (may_follow_text or last["content"] is None or "tool_calls" in last):
            self.messages.append({"role": "assistant", "content": None})
        return self.messages[-1]

    def _add_message(self, item: Json, place: str) -> None:
        if item.get("role") not in _ROLES:
            raise _malformed(f"{place}.role", f"must be one of {', '.join(_ROLES)}")
        if item.get("tool_calls") or item.get("function_call"):
            raise _malformed(place, "has a chat message's calls; send each as an item of the type function_call")
        texts = _texts(item.get("content"), f"{place}.content")
        if item["role"] != "assistant":
            self.messages.append({"role": item["role"], "content": _chat_content(texts)})
        elif (turn := self._turn(may_follow_text=False))["content"] is None:
            turn["content"] = _chat_content(texts)
        else:  # A stream has one message for the text before a call, and another for the text after it.
            turn["content"] = "".join([*_texts(turn["content"], place), *texts])

    def _add_call(self, item: Json, place: str) -> None:
        namespace = item.get("namespace") and _string(item, "namespace", place)
        name = chat_name(_string(item, "name", place), namespace)
        function = {"name": name, "arguments": _string(item, "arguments", place)}
        call = {"id": _string(item, "call_id", place), "type": "function", "function": function}
        self._turn(may_follow_text=True).setdefault("tool_calls", []).append(call)

    def add(self, item: Json, place: str) -> None:
        match _item_type(item):
            case "message":
                self._add_message(item, place)
            case "function_call":
                self._add_call(item, place)
            case "function_call_output":
                call_id = _string(item, "call_id", place)
                content = _chat_content(_texts(item.get("output"), f"{place}.output"))
                self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case "reasoning":
                if thought := _thought(item, place):
                    turn = self._turn(may_follow_text=False)
                    # Templates read either name, and a chat answer has both.
                    turn["reasoning"] = turn["reasoning_content"] = turn.get("reasoning", "") + thought
            case kind:
                advice = "send messages, reasoning, function calls and their outputs"
                raise unsupported(f"{place}: an item of the type {quoted(kind)}", "input", advice)


def chat_messages(history: Sequence[Json], items: Sequence[Json]) -> list[Json]:
    """Returns the messages for the items of earlier responses, followed by the request's own."""
    chat = _Chat()
    for item in history:
        chat.add(item, "an earlier item")
    for index, item in enumerate(items):
        chat.add(item, f"input[{index}]")
    return chat.messages


def ends_unfinished(items: Sequence[Json]) -> bool:
    """Returns True if the last item is an assistant's message that was cut off. As in vLLM, the model continues it."""
    last = items[-1] if items else {}
    return last.get("role") == "assistant" and last.get("status") in ("in_progress", "incomplete")


def listed_item(item: Json, index: int) -> Json:
    """Returns a checked item in its full form, with an id, a status and a list of parts."""
    listed = item | {"type": _item_type(item), "id": item.get("id") or f"item_{index}"}
    listed["status"] = item.get("status") or "completed"
    if listed["type"] == "message":
        part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [{**part, "text": text} for text in _texts(item["content"], "")]
    return listed
