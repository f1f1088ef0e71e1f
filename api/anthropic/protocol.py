"""The bodies of /v1/messages and /v1/messages/count_tokens, and the chat requests that they stand for.

The SDK's request types do not serve here. pydantic checks their `Iterable` fields only when they are read, and they
admit the many blocks and tools that must be refused by name. The tests check these bodies against them.
"""

from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import Field, ValidationError

from ...core.limits import Items
from ..openai.blocks import TranslatedBody
from ..openai.errors import ApiError, to_api_error
from ..openai.protocol import Body, ChatBody, TokenizeBody
from .conversation import read_conversation
from .errors import refusal
from .tools import chat_tool, chat_tool_choice

# These fields are not Anthropic's. They go to the chat request as they are.
_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "chat_template_content_format")
_SAMPLING_FIELDS = (
    *("seed", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "bad_words"),
    *("allowed_token_ids", "min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens"),
    *("cache_salt", "priority", "prediction", "num_speculative_tokens"),
)
# These fields would change the answer and are not supported. Each is listed with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "mcp_servers": ([],),
    "resumption": ({"type": "disabled"},),
    **dict.fromkeys(("container", "compaction", "thread"), ()),
}
# These fields cannot change the answer.
_IGNORED = (
    # These label a request, or say who pays for it.
    *("metadata", "user_profile_id", "workspace_id", "billing_policy", "betas", "anthropic_beta", "anthropic_version"),
    # These affect only where and how fast it runs.
    *("cache_control", "diagnostics", "service_tier", "speed", "inference_geo", "server_timeout_minutes"),
    # These apply after a refusal by Anthropic's classifiers.
    *("fallbacks", "fallback_credit_token"),
)
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MISSPELLING_SIMILARITY = 0.85
_MAX_UNKNOWN_FIELDS = 8  # Only so many are compared with the known names.


class _ChatBody(TranslatedBody):
    own_names: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "thinking_token_budget": "thinking.budget_tokens",
        "response_format": "output_config.format",
    }

    def describe_overflow(self, num_prompt_tokens: int, max_tokens: int, max_model_len: int) -> str:
        """Uses Anthropic's words, from which Claude Code works out a max_tokens that fits, and then tries again."""
        return (
            f"input length and `max_tokens` exceed context limit: {num_prompt_tokens} + {max_tokens} > {max_model_len}"
        )


class CountTokensBody(Body):
    """The fields that make up the prompt."""

    messages: Items[dict[str, Any]] = Field(min_length=1)
    system: str | Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] = Field(default_factory=dict)
    output_format: dict[str, Any] | None = None  # This is the beta's earlier name for output_config.format.
    context_management: dict[str, Any] = Field(default_factory=dict)

    def check_supported(self) -> None:
        """Refuses what is not supported, a chat's field that has no meaning here, and a misspelt field."""
        known = {*MessagesBody.model_fields, *_TEMPLATE_FIELDS, *_SAMPLING_FIELDS, *_IGNORED}
        others = {name: value for name, value in (self.model_extra or {}).items() if name not in known}
        for name, value in others.items():
            if name in ChatBody.model_fields or (name in _UNSUPPORTED and value not in _UNSUPPORTED[name]):
                raise ApiError(400, f"{name} is not supported in the Messages API", name)
        unknown = {name: value for name, value in others.items() if name not in _UNSUPPORTED}
        for name in [*unknown][:_MAX_UNKNOWN_FIELDS]:
            if meant := get_close_matches(name[:64], MessagesBody.model_fields, 1, _MISSPELLING_SIMILARITY):
                raise ApiError(400, f"the field {name[:64]!r} is unknown; did you mean {meant[0]!r}?")
        if unknown:  # The chat route knows some more that it must refuse, and logs the rest.
            ChatBody.model_validate(unknown | {"messages": []}).check_supported()
        self._check_context_management()

    def _check_context_management(self) -> None:
        """Accepts only the edit that keeps all thinking, which Claude Code sends and which edits nothing."""
        edits = self.context_management.get("edits") or []
        for index, edit in enumerate(edits if isinstance(edits, list) else [edits]):
            match edit:
                case {"type": str(kind), "keep": "all" | {"type": "all"}} if kind.startswith("clear_thinking"):
                    continue
                case {"type": str(kind)}:
                    raise refusal(f"context_management.edits[{index}]", f"the edit {kind[:64]!r} is not supported")
            raise refusal(f"context_management.edits[{index}]", "must be an object with a type")

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        extra = self.model_extra or {}
        return {name: extra[name] for name in names if name in extra}

    def _thinking_variables(self) -> dict[str, bool]:
        match self.thinking:
            case None:
                return {}
            case {"type": "disabled"}:
                return {"enable_thinking": False}
            case {"type": "adaptive"}:
                return {"enable_thinking": True}
            case {"type": "enabled", "budget_tokens": int(budget)} if budget >= 0:
                return {"enable_thinking": True}
            case {"type": "enabled"}:
                raise refusal("thinking.budget_tokens", "must be an integer that is not negative")
        kind = str(self.thinking.get("type"))[:64]
        raise refusal("thinking", f"the type {kind!r} is not supported, only enabled, adaptive and disabled")

    def _effort(self) -> str | None:
        for key, value in self.output_config.items():
            if key not in ("effort", "format") and value is not None:
                raise refusal("output_config", f"{key[:64]!r} is not supported")
        effort: str | None = self.output_config.get("effort")
        if effort not in (None, *_EFFORTS):
            raise refusal("output_config.effort", f"must be one of {', '.join(_EFFORTS)}")
        return effort

    def _prompt_fields(self) -> dict[str, Any]:
        """Checks the request, and returns the fields of a chat that decide its prompt."""
        self.check_supported()
        messages, is_continued = read_conversation(self.system, self.messages)
        fields = self._given(_TEMPLATE_FIELDS)
        if isinstance(variables := fields.get("chat_template_kwargs", {}), dict):  # The chat refuses anything else.
            fields["chat_template_kwargs"] = self._thinking_variables() | variables
        return fields | {
            "model": self.model,
            "messages": messages,
            "tools": [chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "reasoning_effort": self._effort(),
            "add_generation_prompt": not is_continued,
            "continue_final_message": is_continued,
        }

    def as_tokenize(self) -> TokenizeBody:
        """Checks the request, and returns the one to /tokenize that counts its prompt."""
        try:
            return TokenizeBody.model_validate(self._prompt_fields())
        except ValidationError as invalid:
            raise to_api_error(invalid) from None


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Items[str] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def _response_format(self) -> dict[str, Any] | None:
        form = self.output_config.get("format")
        if form is not None and self.output_format is not None:
            raise refusal("output_format", "cannot be combined with output_config.format")
        match self.output_format if form is None else form:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        place = "output_format" if form is None else "output_config.format"
        raise refusal(place, 'must be {"type": "json_schema", "schema": an object}')

    def _thinking_budget(self) -> int | None:
        """Returns the budget, unless it leaves no token for an answer. Such a one needs no reasoning parser."""
        match self.thinking:
            case {"type": "enabled", "budget_tokens": int(budget)} if budget < self.max_tokens - 1:
                return budget
        return None

    def as_chat(self) -> ChatBody:
        """Checks the request, and returns it as a chat. Settings that it leaves out take the model's defaults."""
        fields = self._prompt_fields() | self._given(_SAMPLING_FIELDS)
        fields |= self.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k"})
        fields["stop"] = self.stop_sequences
        fields["thinking_token_budget"] = self._thinking_budget()
        fields["response_format"] = self._response_format()
        if fields["response_format"] and fields["continue_final_message"]:
            raise refusal("output_config.format", "cannot be combined with a last message of the assistant")
        if self.tool_choice is not None:
            fields |= chat_tool_choice(self.tool_choice, self.tools)
        return _ChatBody.from_fields(fields)
