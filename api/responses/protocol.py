"""The body of POST /v1/responses, and the chat request that the server runs for it."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from ...core.limits import MAX_MESSAGES, Items, check_count
from ..openai.blocks import TranslatedBody
from ..openai.errors import ApiError
from ..openai.protocol import Body, ChatBody
from .errors import quoted, unsupported
from .items import Json, chat_messages, ends_unfinished
from .tools import chat_tool_fields

# These fields would change the answer and are not supported. Each is listed with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("conversation", "prompt", "messages", "prompt_logprobs"), ()),
    **dict.fromkeys(("context_management", "previous_input_messages"), ([],)),
    **dict.fromkeys(("enable_response_messages", "echo", "return_token_ids", "return_prompt_text"), (False,)),
    "n": (1,),
}
# These keys of objects are like the fields above.
_UNSUPPORTED_KEYS: dict[tuple[str, str], tuple[Any, ...]] = {
    ("reasoning", "context"): ("auto",),
    ("reasoning", "mode"): ("standard",),
    ("reasoning", "experimental"): ({},),
    ("text", "verbosity"): ("medium",),
    ("prompt_cache_options", "prewarm"): (False,),
    ("background_options", "continuation_id"): (),
}
_KNOWN_KEYS = {"reasoning": ("effort", "summary", "generate_summary"), "text": ("format",)}
# These fields cannot change the answer. The chat route has a list of its own.
_IGNORED = ("access_programs", "background_options", "client_metadata", "image", "storage_routing", "stream_options")
# A response repeats these fields of its request.
_REPEATED = (
    *("background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "reasoning", "safety_identifier", "top_logprobs", "truncation"),
    "user",
)
_LOGPROBS = "message.output_text.logprobs"
# The other values of `include` ask for more of what a response here never holds.
_INCLUDABLE = (
    *(_LOGPROBS, "reasoning.encrypted_content", "message.input_image.image_url", "code_interpreter_call.outputs"),
    *("computer_call_output.output.image_url", "file_search_call.results", "web_search_call.results"),
    "web_search_call.action.sources",
)
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


class _ChatBody(TranslatedBody):
    own_names: ClassVar[dict[str, str]] = _OWN_NAMES


class ResponsesBody(Body):
    """Any field that is not declared here goes to the chat request, which is how vLLM's additions work."""

    input: str | Items[Json] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_logprobs: int = 0
    include: Items[str] = Field(default_factory=list)
    text: Json = Field(default_factory=dict)
    reasoning: Json | None = None
    tools: Items[Json] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # It limits only the calls of built-in tools.
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False

    store: bool = True
    background: bool = False
    previous_response_id: str | None = Field(default=None, max_length=256)
    request_id: str | None = Field(default=None, min_length=1, max_length=256)  # As in vLLM, it is the response's id.
    metadata: Json = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def check_supported(self) -> None:
        extra = self.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            if name in extra and extra[name] not in harmless:
                raise unsupported(name, name, "use input" if name == "messages" else "")
        for (name, key), harmless in _UNSUPPORTED_KEYS.items():
            if isinstance(given := getattr(self, name, None), dict) and given.get(key) not in (None, *harmless):
                raise unsupported(f"{name}.{key}={quoted(given[key])}", f"{name}.{key}")
        for name, known in _KNOWN_KEYS.items():
            for key, value in (getattr(self, name) or {}).items():
                if value is not None and key not in known and (name, key) not in _UNSUPPORTED_KEYS:
                    raise unsupported(f"the key {quoted(key)} of {name}", name)
        for value in self.include:
            if value not in _INCLUDABLE:
                raise unsupported(f"{quoted(value)} in include", "include")
        if self.background and not self.store:
            raise ApiError(400, "background needs store=true", "background")

    def _response_format(self) -> Json | None:
        match self.text.get("format"):
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
            case {"type": "text" | "json_object" as kind, **rest} if not any(rest.values()):
                return None if kind == "text" else {"type": kind}
            case None:
                return None
        forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "schema": an object}'
        raise ApiError(400, f"text.format must be {forms}", "text.format")

    def _chat_fields(self, history: Sequence[Json]) -> Json:
        """Returns the chat fields that this API's own fields stand for, with None for each that is not set."""
        items = self.items()
        check_count("input", len(history) + len(items), "items", MAX_MESSAGES)
        if not (messages := chat_messages(history, items)) and not self.instructions:
            raise ApiError(400, "input must be a string, or a list of one item or more", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {name: getattr(self, name) for name in ("model", "temperature", "top_p", "seed", "top_logprobs")}
        if ends_unfinished(items):
            if self._response_format():  # The grammar would start a second value in the middle of the first.
                raise ApiError(400, "text.format cannot be combined with an unfinished last message", "text.format")
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        return {
            **fields,
            **chat_tool_fields(self.tools, self.tool_choice),
            "messages": [*system, *messages],
            "max_tokens": self.max_output_tokens,
            "logprobs": True if self.top_logprobs or _LOGPROBS in self.include else None,
            "response_format": self._response_format(),
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "parallel_tool_calls": self.parallel_tool_calls,
            "truncate_prompt_tokens": -1 if self.truncation == "auto" else None,
            "stream": self.stream or self.background,
        }

    def as_chat(self, history: Sequence[Json] = ()) -> ChatBody:
        """Checks the request, and returns it as a chat. `history` holds the items behind `previous_response_id`."""
        self.check_supported()
        fields = {name: value for name, value in self._chat_fields(history).items() if value is not None}
        for name, value in (self.model_extra or {}).items():
            if value is None or name in _IGNORED or name in _UNSUPPORTED:
                continue
            chat_name = "max_tokens" if name == "max_completion_tokens" else name
            if fields.setdefault(chat_name, value) != value:
                raise ApiError(400, f"{name} contradicts {_OWN_NAMES.get(chat_name, 'another field')}", name)
        return _ChatBody.from_fields(fields)

    def repeated_fields(self) -> Json:
        """Returns the request's settings as its response gives them."""
        text_format = self.text.get("format") or {"type": "text"}
        if text_format["type"] == "json_schema":
            text_format = {"name": "response"} | text_format
        return {name: getattr(self, name) for name in _REPEATED} | {
            "text": self.text | {"format": text_format},
            "tools": [{"type": "function"} | tool for tool in self.tools],
            "tool_choice": self.tool_choice or "auto",
            "service_tier": "default",
        }
