"""Options of the server and the batch job, on top of the engine's."""

import json
import os
import shlex
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from .options import EngineOptions, JsonObject
from .settings import Settings

_TRUE = ("1", "true")
_SLOW_TOKENS_PER_S = 10


class LoraModule(Settings):
    _kind: ClassVar[str] = "lora_modules key"

    name: str = Field(min_length=1)
    path: str = Field(min_length=1)
    base_model_name: str | None = None
    # A hash of the repr names the adapters that a cluster has loaded at run time, and they outlast a change of draft.
    draft_path: str | None = Field(default=None, min_length=1, repr=False)


def _as_list(value: Any) -> Any:
    """Parses a list that is given as JSON or as words, because `serve run` can pass only strings."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        parsed = json.loads(value)
        return parsed if isinstance(parsed, list) else [parsed]
    return shlex.split(value)


def _as_module(item: Any) -> Any:
    """Parses one item of lora_modules, which is NAME=PATH or a JSON object."""
    if not isinstance(item, str):
        return item
    if item.lstrip().startswith("{"):
        try:
            return json.loads(item)
        except ValueError as error:
            raise ValueError(f"lora_modules item {item!r} is not valid JSON: {error}") from None
    name, equals, path = item.partition("=")
    if not equals:
        raise ValueError(f"lora_modules item {item!r} must be NAME=PATH or a JSON object")
    return {"name": name, "path": path}


class ServiceOptions(EngineOptions):
    """The options of the OpenAI API, which the server and the batch job share."""

    served_model_name: list[str] = Field(default_factory=list)
    """The names by which requests choose the base model (default: the model's own)."""
    lora_modules: list[LoraModule] = Field(default_factory=list)
    """Adapters to load at start, each NAME=PATH or a JSON object. A path is a folder or an S3 prefix."""
    lora_root: str | None = Field(default=None, min_length=1)
    """A folder or S3 prefix. An adapter under it is loaded when a request first names it."""
    max_logprobs: int = Field(default=20, ge=-1)
    """The most log-probabilities that a request may ask for at a position; -1 is the whole vocabulary."""
    enable_auto_tool_choice: bool = False
    """Let the model decide whether to call a tool. It needs tool_call_parser."""
    tool_call_parser: (
        Literal[
            "gemma4", "granite", "hermes", "llama3_json", "mistral", "openai", "phi4_mini_json", "pythonic",
            "qwen3_coder", "qwen3_xml",
        ]
        | None
    ) = None  # fmt: skip
    """How the model writes tool calls, under vLLM's name for that form."""
    reasoning_parser: Literal["gemma4", "granite", "mistral", "openai_gptoss", "qwen3"] | None = None
    """Separates a chat answer's reasoning from its content, under vLLM's name for the model's form."""
    default_chat_template_kwargs: JsonObject | None = None
    """Variables for the chat template, as a JSON object. A request's chat_template_kwargs replace them key by key."""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets a message's content as a string or as parts, unless a request says."""
    trust_request_chat_template: bool = True
    """Let a request bring its own chat_template, which runs under caps on time and memory."""

    @field_validator("reasoning_parser", mode="before")
    @classmethod
    def _name_reasoning_parser(cls, name: Any) -> Any:
        """DeepSeek-R1's distilled models and QwQ write the same tags as Qwen3."""
        return "qwen3" if name == "deepseek_r1" else name

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _listed_names(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) and not value.startswith("[") else _as_list(value)

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _listed_modules(cls, value: Any) -> Any:
        items = _as_list(value)
        return [_as_module(item) for item in items] if isinstance(items, list) else items

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        if self.lora_modules or self.lora_root:
            if "enable_lora" in self.model_fields_set and not self.enable_lora:
                raise ValueError("lora_modules and lora_root need enable_lora")
            self.enable_lora = True
        names = [*self.base_names, *(module.name for module in self.lora_modules)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {repeated[0]!r} is given to more than one model or adapter")
        return self

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.enable_auto_tool_choice and self.tool_call_parser is None:
            raise ValueError("enable_auto_tool_choice needs a tool_call_parser, such as hermes")
        parsers = (self.tool_call_parser, self.reasoning_parser)
        if None not in parsers and (self.tool_call_parser == "openai") != (self.reasoning_parser == "openai_gptoss"):
            raise ValueError("tool_call_parser=openai and reasoning_parser=openai_gptoss go only with each other")
        return self

    @property
    def base_names(self) -> list[str]:
        return self.served_model_name or [self.model]


class ServerOptions(ServiceOptions):
    """The `args` of the Serve application."""

    api_key: list[SecretStr] = Field(default_factory=list)
    """Keys that clients must send as a bearer token (default: OUTRIDER_API_KEY or VLLM_API_KEY, else none)."""
    allow_runtime_lora_updating: bool = False
    """Switch on the routes that load and unload adapters, as VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 does."""
    enable_scale_out: bool = False
    """Switch on /inference/v1/generate, which takes and returns token ids. The name is vLLM's."""
    server_dev_mode: bool = False
    """Switch on /pause, /sleep, /server_info and the other routes for trainers, as VLLM_SERVER_DEV_MODE=1 does."""
    enable_responses_api_store: bool = False
    """Store what /v1/responses answers, for all replicas to read, as VLLM_ENABLE_RESPONSES_API_STORE=1 does."""
    max_stored_responses: int = Field(default=4096, ge=1)
    """How many of the newest responses enable_responses_api_store keeps."""
    max_stored_response_bytes: int = Field(default=2**28, ge=1)
    """How much memory the stored responses and their inputs may take together, on Ray's head."""
    disable_fastapi_docs: bool = False
    """Do not serve /docs and /openapi.json."""
    disable_log_requests: bool = False
    """Do not log a line for each request."""
    log_prompts: bool = False
    """Include the prompt in that line."""
    max_adapter_labels: int = Field(default=128, ge=0)
    """How many adapters have vllm:adapter_* series of their own on each replica. Any others are counted together."""
    record_answers: str | None = Field(default=None, min_length=1)
    """Store a sample of users' prompts and answers in this folder or S3 prefix, to train drafts on (default: off)."""
    max_recorded_answers: int = Field(default=4096, ge=1)
    """How many of the newest answers record_answers keeps for each adapter, and for the base model."""

    allowed_origins: list[str] = Field(default_factory=list)
    """The origins of web pages that may call the server. CORS is off until this or one of the next three is set."""
    allowed_methods: list[str] = Field(default_factory=list)
    """The methods that such pages may use (default: all)."""
    allowed_headers: list[str] = Field(default_factory=list)
    """The headers that such pages may send (default: all)."""
    allow_credentials: bool = False
    """Let such pages send cookies and other credentials."""

    num_replicas: int = Field(default=1, ge=1)
    """How many engines serve, or the fewest when max_replicas is set. vLLM's data_parallel_size means the same."""
    max_replicas: int | None = Field(default=None, ge=1)
    """Scale with the load, up to this many engines."""
    num_ingress_replicas: int | None = Field(default=None, ge=0)
    """How many processes route requests by adapter and prompt (default: 2 with several engines, else 0 for none)."""
    max_queued_requests: int | None = Field(default=None, ge=0)
    """How many prompts may wait at one engine before it answers 429 (default: 4 batches, and at least 1024)."""
    queue_timeout_s: float | None = Field(default=None, gt=0)
    """Answer 429 to a request that has not begun after this long (default: it waits for as long as its client)."""
    drain_timeout_s: float | None = Field(default=None, ge=0)
    """How long a replica that is being removed may finish its requests (default: from max_model_len)."""

    @field_validator("allowed_origins", "allowed_methods", "allowed_headers", mode="before")
    @classmethod
    def _listed_for_cors(cls, value: Any) -> Any:
        """vLLM's flags take the whole list as one word of JSON."""
        words = value if isinstance(value, list) else [value]
        try:
            return [item for word in words for item in (_as_list(word) if isinstance(word, str) else [word])]
        except ValueError:
            raise ValueError(f"{value!r} is not a list for CORS, such as '[\"https://example.com\"]'") from None

    @field_validator("api_key", mode="before")
    @classmethod
    def _listed_keys(cls, value: Any) -> Any:
        keys = value if isinstance(value, list) else [value]
        keys = [key.get_secret_value() if isinstance(key, SecretStr) else key for key in keys]
        if not all(isinstance(key, str) and key for key in keys):
            raise ValueError("each api_key must be a non-empty string; in YAML, put it in quotes")
        return keys

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in _TRUE:
            self.allow_runtime_lora_updating = True
        if os.environ.get("VLLM_SERVER_DEV_MODE", "").lower() in _TRUE:
            self.server_dev_mode = True
        if os.environ.get("VLLM_ENABLE_RESPONSES_API_STORE", "").lower() in _TRUE:
            self.enable_responses_api_store = True
        for name in ("max_stored_responses", "max_stored_response_bytes"):
            if name in self.model_fields_set and not self.enable_responses_api_store:
                raise ValueError(f"{name} needs enable_responses_api_store")
        if self.allow_runtime_lora_updating and self.lora_root is None:
            raise ValueError("loading adapters at run time needs lora_root, the only place they may be read from")
        if "max_recorded_answers" in self.model_fields_set and self.record_answers is None:
            raise ValueError("max_recorded_answers needs record_answers, the place where the answers are stored")
        self.api_key = self.api_keys()
        if self.max_replicas is not None and self.max_replicas < self.num_replicas:
            raise ValueError(f"max_replicas={self.max_replicas} is below num_replicas={self.num_replicas}")
        return self

    def api_keys(self) -> list[SecretStr]:
        """Returns the keys from the option or else the environment. Each replica calls it, to see its own node's."""
        key = os.environ.get("OUTRIDER_API_KEY") or os.environ.get("VLLM_API_KEY")
        return self.api_key or ([SecretStr(key)] if key else [])

    @property
    def num_ingresses(self) -> int:
        if self.num_ingress_replicas is not None:
            return self.num_ingress_replicas
        return 2 if (self.max_replicas or self.num_replicas) > 1 else 0

    @property
    def queue_limit(self) -> int:
        return max(1024, 4 * self.max_num_seqs) if self.max_queued_requests is None else self.max_queued_requests

    @property
    def drain_s(self) -> float:
        """The drain timeout. Its default allows for the longest answer at a slow pace, within one to ten minutes."""
        if self.drain_timeout_s is not None:
            return self.drain_timeout_s
        return min(600, max(60, (self.max_model_len or 6000) / _SLOW_TOKENS_PER_S))


class ServeCommandOptions(ServerOptions):
    """The options of `outrider serve`, which also starts the HTTP proxy. A Serve config file sets that up itself."""

    _is_from_flags: ClassVar[bool] = True

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port to listen on."""


class BatchOptions(ServiceOptions):
    """The options of the batch job."""

    _is_from_flags: ClassVar[bool] = True

    input_file: str = Field(min_length=1)
    """The requests, as JSON Lines: a path or an S3 URL."""
    output_file: str = Field(min_length=1)
    """Where the answers go: a path or an S3 URL. The resume state is kept beside it."""
    replicas: int = Field(default=1, ge=1)
    """How many engines share the work. vLLM's data_parallel_size means the same."""
    max_failure_rate: float = Field(default=0.1, ge=0, le=1)
    """Exit with status 3 if a larger share of the lines fails."""
    checkpoint_interval_s: float = Field(default=10, ge=0)
    """How often finished lines are saved."""
    max_attempts: int = Field(default=1, ge=1)
    """How often to run the job while it fails in a way that may pass, which is what exit status 1 stands for."""
