"""The request bodies, with OpenAI's fields and vLLM's additions."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from ...core.errors import RequestError
from ...core.limits import MAX_CHOICES, MAX_N, MAX_PROMPTS, Items, check_count, check_sizes
from ...core.sampling_params import SamplingParams
from ...core.service_options import ServiceOptions
from ..inputs.chat import ChatOptions
from ..notices import warn_once
from .errors import ApiError

# These fields would change the answer and are not supported. Each is listed with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "suffix": ("",),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logits_processors": ([],),
    "prompt_embeds": ([],),
    "detokenize": (True,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("structural_tag", "audio", "web_search_options", "moderation"), ()),
}
# These known fields cannot change the answer.
_IGNORED = {
    # These label a request.
    *("user", "safety_identifier", "session_id", "metadata", "store"),
    # These affect only its speed, or where a stream is cut.
    *("service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_interval"),
    # These tune what is absent here: beam search, other grammar back ends, watermarks, media and vLLM's render routes.
    *("length_penalty", "early_stopping", "guided_decoding_backend", "watermarking"),
    *("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs", "return_token_offsets"),
}
_BIAS_LIMIT = 100.0
_MAX_WARNINGS = 8  # One request causes at most this many warnings.


def _schema_keys(fields: dict[Any, Any]) -> list[str]:
    """Returns the keys whose values could be a schema, unlike a switch such as `strict`."""
    return [str(key) for key, value in fields.items() if value and value is not True]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    _unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = Field(default=None, max_length=4096)

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, given: Any) -> Any:
        """Checks the sizes, and drops nulls so that they mean the default. A null max_tokens means no limit."""
        if not isinstance(given, dict):
            return given
        check_sizes(given)
        return {name: value for name, value in given.items() if value is not None or name == "max_tokens"}

    def check_supported(self) -> None:
        """Refuses fields that are not supported, and warns about unknown ones."""
        extra = self.model_extra or {}
        for name, harmless in self._unsupported.items():
            if name in extra and extra[name] not in harmless:
                raise ApiError(400, f"{name} is not supported", name)
        unknown = (name for name in extra if name not in self._unsupported and name not in _IGNORED)
        for name in islice(unknown, _MAX_WARNINGS):
            warn_once(f"Ignoring the unknown request field {name[:64]!r}")


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body):
    """The fields that both endpoints have. SamplingParams checks their ranges, and the server supplies defaults."""

    _unsupported = _UNSUPPORTED

    max_tokens: int | None = None
    n: int = Field(default=1, le=MAX_N)
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    prediction: str | None = None
    response_format: dict[str, Any] | None = None

    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Items[int] | None = None
    repetition_detection: dict[str, Any] | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1)
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    priority: int = 0
    request_id: str | None = Field(default=None, max_length=256)
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    num_speculative_tokens: int | None = None

    @field_validator("prediction", mode="before")
    @classmethod
    def _read_prediction(cls, given: Any) -> str | None:
        """Ignores a malformed prediction. A prediction cannot change the answer, so this costs only speed."""
        try:
            return SamplingParams(prediction=given).prediction
        except RequestError as error:
            warn_once(f"Ignoring a request's prediction: {error}")
            return None

    def _response_form(self) -> dict[str, Any] | None:
        match self.response_format:
            # Some other servers take a schema beside these types, so a client may expect it to be enforced.
            case {"type": "text" | "json_object" as kind, **rest} if keys := _schema_keys(rest):
                message = f"response_format of the type {kind} takes no {keys[0][:64]!r}; use the type json_schema"
                raise ApiError(400, message, "response_format")
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return {"json": schema}
        message = 'response_format must have the type text, json_object, or json_schema with {"schema": an object}'
        raise ApiError(400, message, "response_format")

    def answer_form(self) -> tuple[str, dict[str, Any]] | None:
        """Returns the name of the field that asks for structured output, and its value as `structured_outputs`."""
        older = {f"guided_{key}": key for key in ("json", "regex", "choice", "grammar")}
        forms = {name: {key: value} for name, key in older.items() if (value := getattr(self, name)) is not None}
        for name, form in (("response_format", self._response_form()), ("structured_outputs", self.structured_outputs)):
            if form is not None:
                forms[name] = form
        if len(forms) > 1:
            raise ApiError(400, f"{' and '.join(forms)} cannot be combined", [*forms][-1])
        spacing = {"whitespace_pattern": self.guided_whitespace_pattern}
        return next(((name, spacing | form) for name, form in forms.items()), None)

    def sampling_fields(self) -> dict[str, Any]:
        """Returns the arguments for SamplingParams that the body sets."""
        given = self.model_fields_set & GenerationBody.model_fields.keys() & SamplingParams.model_fields.keys()
        fields = {name: getattr(self, name) for name in given}
        if form := self.answer_form():
            fields["structured_outputs"] = form[1]
        if self.logit_bias:
            fields["logit_bias"] = {i: max(-_BIAS_LIMIT, min(_BIAS_LIMIT, b)) for i, b in self.logit_bias.items()}
        return fields

    def field_names(self) -> dict[str, str]:
        """Returns the body's own names for the fields that the engine's errors name."""
        return {"prompt_token_ids": "prompt", "structured_outputs": (self.answer_form() or ["tools"])[0]}

    def describe_overflow(self, num_prompt_tokens: int, max_tokens: int, max_model_len: int) -> str:
        """Says, for the error, that the prompt and the answer's limit exceed the context together."""
        return f"its {num_prompt_tokens} tokens leave no room for the {max_tokens} output tokens that were asked for"

    def check_supported(self) -> None:
        super().check_supported()
        if self.stream_options is not None and not self.stream:
            raise ApiError(400, "stream_options needs stream=true", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
        if self.logprob_token_ids and self.sampling_fields()["logprobs"] is None:
            raise ApiError(400, "logprob_token_ids needs logprobs", "logprob_token_ids")
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is supported only when it equals n", "best_of")
        if self.truncate_prompt_tokens == 0:
            raise ApiError(400, "truncate_prompt_tokens must be positive, or -1", "truncate_prompt_tokens")


_TokenIds = Items[StrictInt]


class CompletionBody(GenerationBody):
    prompt: Annotated[str | Items[str] | _TokenIds | Items[_TokenIds], Field(union_mode="left_to_right")]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        are_many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if are_many else [self.prompt]

    @property
    def echoes_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling_fields(self) -> dict[str, Any]:
        fields = super().sampling_fields() | {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None and self.prompt_logprobs is None:
            fields["prompt_logprobs"] = self.logprobs
        # The engine always chooses a token after the prompt; here it is left out of the answer.
        return fields | {"max_tokens": 1} if self.echoes_only else fields

    def check_supported(self) -> None:
        super().check_supported()
        check_count("prompt", len(self.prompts()), "prompts", MAX_PROMPTS)
        check_count("n", len(self.prompts()) * self.n, "choices over all prompts", MAX_CHOICES)
        if self.logprob_token_ids and self.echo:
            raise ApiError(400, "logprob_token_ids cannot be combined with echo", "logprob_token_ids")


class TemplateFields(BaseModel):
    """The fields that control the chat template."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    tools: Items[dict[str, Any]] | None = None
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def chat_options(self, defaults: ServiceOptions) -> ChatOptions:
        """Returns the options. As in vLLM, an effort also sets `enable_thinking`, unless the request gives that."""
        thinking = {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        variables = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(self, name))}
        given_format = self.chat_template_content_format
        server_variables = defaults.default_chat_template_kwargs or {}
        return ChatOptions(
            chat_template=self.chat_template,
            chat_template_content_format=defaults.chat_template_content_format
            if given_format == "auto"
            else given_format,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tools=self.tools or None,
            chat_template_kwargs=server_variables | thinking | (self.chat_template_kwargs or {}) | variables,
        )


class ChatBody(GenerationBody, TemplateFields):
    # If this is True, a message has a list of `parts` in place of its content, reasoning and calls, for `BlockReader`.
    is_read_as_blocks: ClassVar[bool] = False

    messages: Items[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False
    add_special_tokens: bool = False

    def sampling_fields(self) -> dict[str, Any]:
        fields = super().sampling_fields() | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields

    def field_names(self) -> dict[str, str]:
        names = {"prompt": "messages", "prompt_token_ids": "messages", "logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return super().field_names() | names

    def check_supported(self) -> None:
        super().check_supported()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", "top_logprobs")


@contextmanager
def naming_fields(body: GenerationBody) -> Iterator[None]:
    """Renames the field in a RequestError to the one that the client wrote, such as `messages` for `prompt`."""
    try:
        yield
    except RequestError as error:
        error.param = body.field_names().get(error.param or "", error.param)
        raise


class TokenizeBody(Body, TemplateFields):
    _unsupported = {name: _UNSUPPORTED[name] for name in ("functions", "prompt_embeds")}

    prompt: str | None = None
    messages: Items[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def check_supported(self) -> None:
        super().check_supported()
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")


class DetokenizeBody(Body):
    tokens: Items[int]


class LoadAdapterBody(BaseModel):
    lora_name: str = Field(max_length=256)
    lora_path: str = Field(max_length=4096)
    load_inplace: bool = False
    draft_path: str | None = Field(default=None, max_length=4096)


class UnloadAdapterBody(BaseModel):
    lora_name: str = Field(max_length=4096)
    lora_int_id: int | None = None
