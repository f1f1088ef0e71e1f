"""The engine's options, declared once: `LLM` arguments and command-line flags both come from here."""

import logging
import os
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, field_validator, model_validator

from .errors import ConfigError
from .model_spec import ModelSpec
from .quantization import QuantizationName
from .settings import Settings
from .vllm_spellings import parse_json, parse_size, sort_options

logger = logging.getLogger(__name__)

MAX_SPECULATIVE_TOKENS = 128
DEFAULT_SPECULATIVE_TOKENS = 8
DEFAULT_MAX_DRAFTS = 4
_LOOKUP_METHODS = ("ngram", "suffix")
METHODS_WITHOUT_DRAFT = (*_LOOKUP_METHODS, "none")  # The other methods are in model/drafts/registry.py.
_MTP_ALIASES = ("qwen3_next_mtp", "qwen3_5_mtp")
_UNSERVED_METHODS = ("eagle", "medusa", "ngram_gpu")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

# These options are short for keys of speculative_config. All but the last are vLLM's, from before it had that.
FLAT_SPECULATIVE_OPTIONS = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_max_model_len": "max_model_len",
    "speculative_draft_tensor_parallel_size": "draft_tensor_parallel_size",
    "speculative_disable_by_batch_size": "disable_by_batch_size",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "max_drafts": "max_drafts",
}
FIELDS_WITHOUT_EFFECT = ("swap_space", "disable_custom_all_reduce", "use_v2_block_manager", "trust_remote_code")

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

_NameOrPath = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]
JsonObject = Annotated[dict[str, Any], BeforeValidator(parse_json)]


def within_limits(option: str, given: int | None, limits: dict[str, int]) -> int:
    """Returns the option's value, which defaults to the lowest limit. `limits` are keyed by their names in errors."""
    for name, limit in limits.items():
        if given is not None and given > limit:
            raise ConfigError(f"{option}={given} is above {name}, {limit}")
    return given or min(limits.values())


class SpeculativeConfig(Settings):
    """The keys of `speculative_config`."""

    _kind: ClassVar[str] = "speculative_config key"

    method: str | None = None  # A named method runs alone. `check_method` in model/drafts/registry.py checks it.
    model: _NameOrPath | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_SPECULATIVE_TOKENS)
    adaptive: bool = True
    disable_by_batch_size: int | None = Field(default=None, ge=1)
    max_model_len: int | None = Field(default=None, ge=1)
    quantization: QuantizationName = "auto"
    draft_tensor_parallel_size: int = Field(default=1, ge=1)
    draft_sample_method: Literal["probabilistic", "greedy"] = "probabilistic"
    rejection_sample_method: Literal["standard"] = "standard"
    enforce_eager: bool = False
    accelerator_type: str | None = Field(default=None, min_length=1)
    overlap: bool | Literal["auto"] = "auto"
    prompt_lookup_min: int | None = Field(default=None, ge=1)
    prompt_lookup_max: int | None = Field(default=None, ge=1)
    suffix_memory: bool = False
    suffix_decoding_max_tree_depth: int = Field(default=24, ge=1, le=1024)
    suffix_decoding_max_cached_requests: int = Field(default=10000, ge=0)
    max_drafts: int | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: Any) -> dict[str, Any]:
        """Translates vLLM's older spellings, and lets one n-gram length stand for both."""
        if not isinstance(given, dict):
            raise ValueError(f"speculative_config={given!r} must be a dict, or a JSON object")
        values = {key: value for key, value in given.items() if value is not None}
        if "tensor_parallel_size" in values:
            raise ValueError("speculative_config takes draft_tensor_parallel_size, not tensor_parallel_size")
        if "speculative_max_model_len" in values:
            old = values.pop("speculative_max_model_len")
            if values.setdefault("max_model_len", old) != old:
                raise ValueError("speculative_config has both max_model_len and its old name, with different values")
        if values.get("model") in ("ngram", "[ngram]"):
            del values["model"]
            values.setdefault("method", "ngram")
        if values.get("method") in _MTP_ALIASES:
            values["method"] = "mtp"
        for one, other in (("prompt_lookup_min", "prompt_lookup_max"), ("prompt_lookup_max", "prompt_lookup_min")):
            if one in values:
                values.setdefault(other, values[one])
        return values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.method in _LOOKUP_METHODS and self.model is not None:
            raise ValueError(
                f"the {self.method} method runs no draft, but speculative_config names the model {self.model!r}"
            )
        if self.method in _LOOKUP_METHODS and self.max_drafts:
            raise ValueError(f"the {self.method} method runs no draft, but max_drafts is {self.max_drafts}")
        if self.method == "suffix" and "suffix_memory" in self.model_fields_set and not self.suffix_memory:
            raise ValueError("the suffix method is the memory, so suffix_memory cannot be false")
        if (self.prompt_lookup_min or 0) > (self.prompt_lookup_max or 0):
            raise ValueError(
                f"prompt_lookup_min={self.prompt_lookup_min} exceeds prompt_lookup_max={self.prompt_lookup_max}"
            )
        return self

    @property
    def drafts_from_target(self) -> bool:
        """True if the draft is the MTP head that ships in the target's own checkpoint."""
        return self.method == "mtp" and self.model is None

    @property
    def runs_draft(self) -> bool:
        """True if the engine needs a draft actor."""
        return self.has_shared_draft or self.num_own_drafts > 0

    @property
    def num_own_drafts(self) -> int:
        """The most drafts of fine-tunes that are resident at once, which is `max_drafts` or its default."""
        if self.max_drafts is None:
            return DEFAULT_MAX_DRAFTS if self.has_shared_draft else 0
        return 0 if self.method == "none" else self.max_drafts

    @property
    def has_shared_draft(self) -> bool:
        """True if a draft is loaded at start, for all requests that have none of their own."""
        return self.drafts_from_target or (self.model is not None and self.method != "none")

    @property
    def remembers(self) -> bool:
        """True if the suffix memory is on, which keeps text across requests."""
        return self.method == "suffix" or (self.suffix_memory and self.method != "none")

    @property
    def lookup_lengths(self) -> tuple[int, int] | None:
        """The shortest and the longest n-gram to look up in a request's own text, or None if that lookup is off."""
        if self.method == "ngram":
            return self.prompt_lookup_min or 5, self.prompt_lookup_max or 5
        # Short matches are often wrong, and pay only if the policy weighs them. So a draft of fixed length runs alone.
        if self.method is None and (self.adaptive or self.model is None):
            return self.prompt_lookup_min or 1, self.prompt_lookup_max or 8
        return None

    def unused_keys(self) -> list[str]:
        """Returns the keys that were given, but have no effect with these settings."""
        groups = [
            (self.has_shared_draft, ("model", "revision")),
            (self.runs_draft, ("max_model_len", "quantization", "draft_sample_method")),
            (self.runs_draft or not self.max_drafts, ("max_drafts",)),
            (self.runs_draft, ("enforce_eager", "accelerator_type", "overlap")),
            (self.lookup_lengths is not None, ("prompt_lookup_min", "prompt_lookup_max")),
            (self.remembers, ("suffix_decoding_max_tree_depth", "suffix_decoding_max_cached_requests")),
            (self.remembers or not self.suffix_memory, ("suffix_memory",)),
        ]
        return [key for is_used, keys in groups if not is_used for key in keys if key in self.model_fields_set]


class EngineOptions(Settings):
    """The options of an engine. Each field's docstring is also the help of its flag."""

    _is_from_flags: ClassVar[bool] = False  # If True, messages spell vLLM's options as flags.
    _without_effect: list[str] = PrivateAttr(default_factory=list)  # These options of vLLM were given and left out.

    model: _NameOrPath
    """The target: a hub name or a folder."""
    revision: str | None = None
    """The target's branch, tag or commit on the hub."""
    tokenizer: _NameOrPath | None = None
    """Where to take the tokenizer from (default: the target)."""
    chat_template: _NameOrPath | None = None
    """A Jinja template, or a file that holds one, to use instead of the tokenizer's."""
    generation_config: _NameOrPath = "auto"
    """Sampling defaults: auto (the model's), vllm (neutral ones), or a generation_config.json or its folder."""
    override_generation_config: JsonObject | None = None
    """Sampling defaults that replace those of generation_config, as a JSON object."""
    load_format: Literal["auto", "dummy", "bitsandbytes"] = "auto"
    """dummy gives both models seeded random weights. bitsandbytes is accepted beside that quantization, as in vLLM."""
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = None
    """Values that replace those in the target's config.json, as a JSON object. LLM also takes a function."""
    language_model_only: bool = False
    """Accepted for compatibility with vLLM: a multimodal model is always served as its text model alone."""
    enable_sleep_mode: bool = False
    """Accepted for compatibility with vLLM: every engine can sleep."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights and KV caches (auto: as the target's config says)."""
    quantization: QuantizationName | None = None
    """Quantizes the target on load: int8, int4, fp8 or bitsandbytes. A quantized checkpoint needs no option."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"] = "auto"
    """The type of the target's KV cache: fp8, which fp8_e4m3 also names, or the model's own dtype."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the models run (auto: cuda if the Ray cluster has GPUs)."""
    seed: int | None = None
    """Seeds the generator that gives a seed to each request without one."""
    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens of prompt and output, such as 32k (default: auto, the model's limit or what the pool holds)."""
    enforce_eager: bool = False
    """On GPUs, run without CUDA graphs."""
    batch_invariant: bool = True
    """On GPUs, keep the text independent of the batch. Off, cuBLAS and NCCL's own all-reduce are used."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What logprobs holds: log-probabilities or logits, from before (raw) or after (processed) a request's settings."""
    return_sampling_mask: bool = False
    """Return the token ids that each token was sampled from, for requests with top_k. It needs processed_logprobs."""

    tensor_parallel_size: int = Field(default=1, ge=1)
    """How many ranks share the target."""
    cpus_per_rank: float | None = Field(default=None, ge=0.01)
    """CPUs that each target rank reserves and computes on (default: reserve 0.1, and use the whole node)."""
    gpus_per_rank: int | None = Field(default=None, ge=0, le=1)
    """GPUs that each target rank reserves (default: 1 on cuda). With device=cpu, 1 tries out a GPU placement."""
    accelerator_type: str | None = Field(default=None, min_length=1)
    """The target's kind of GPU, as Ray names it, such as A100. speculative_config has the same key for the draft."""
    draft_placement: Literal["auto", "separate", "shared"] = "auto"
    """Whether the draft has a device of its own, or shares rank 0's (auto: its own, if a GPU is left over)."""
    placement_timeout_s: float = Field(default=120.0, gt=0)
    """How long to wait for the cluster's resources."""
    worker_timeout_s: float = Field(default=30.0, ge=2)
    """How long an actor may leave a ping unanswered before it counts as frozen. A busy actor still answers."""
    max_restarts: int = Field(default=5, ge=0)
    """How often in a row the target, or the draft, is restarted after a fault."""

    max_num_seqs: int = Field(default=256, ge=1)
    """The most sequences that run at once."""
    max_num_batched_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in one step (default: 512 on CPU, 2048 on GPUs)."""
    block_size: int = Field(default=16, ge=1, le=1024)
    """The number of tokens in a KV block."""
    enable_prefix_caching: bool = True
    """Reuse the KV blocks of earlier requests that began with the same tokens."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's memory to use. It does not apply on CPU."""
    kv_cache_memory_bytes: int | None = Field(default=None, ge=1)
    """Memory for all KV blocks and recurrent states: in all on CPU (default: up to 4 GiB), or on each GPU."""
    num_gpu_blocks_override: int | None = Field(default=None, ge=1)
    """The number of blocks in each KV pool, on any device. It replaces the memory budget."""

    enable_lora: bool = False
    """Allow requests with adapters."""
    max_loras: int = Field(default=1, ge=1)
    """The number of adapter slots on the device, which is the most adapters in one step."""
    max_cpu_loras: int | None = Field(default=None, ge=1)
    """The most adapters in the host cache (default: 8, or max_loras if that is more)."""
    max_lora_rank: int = Field(default=16, ge=1, le=1024)
    """The highest rank that an adapter may have."""
    max_adapter_bytes: int | None = Field(default=None, ge=1)
    """The most that an adapter's files may hold (default: 4 GiB, or the model's size in float32 if that is more)."""

    speculative_config: SpeculativeConfig | None = None
    """The proposers' settings, as a JSON object (default: lookup in each request's own text)."""
    speculative_model: _NameOrPath | None = None
    """Short for speculative_config's model; [ngram] means n-gram lookup."""
    num_speculative_tokens: int | None = None
    """Short for speculative_config's num_speculative_tokens."""
    speculative_max_model_len: int | None = None
    """Short for speculative_config's max_model_len."""
    speculative_draft_tensor_parallel_size: int | None = None
    """Short for speculative_config's draft_tensor_parallel_size."""
    speculative_disable_by_batch_size: int | None = None
    """Short for speculative_config's disable_by_batch_size."""
    ngram_prompt_lookup_min: int | None = None
    """Short for speculative_config's prompt_lookup_min."""
    ngram_prompt_lookup_max: int | None = None
    """Short for speculative_config's prompt_lookup_max."""
    max_drafts: int | None = None
    """The most fine-tunes' own drafts that are loaded at once (default: 4 beside a shared draft, and otherwise 0)."""

    swap_space: float = Field(default=0, ge=0)
    """Ignored, for compatibility with vLLM: a preempted request is recomputed, never swapped."""
    disable_custom_all_reduce: bool = False
    """Ignored, for compatibility with vLLM: see batch_invariant."""
    use_v2_block_manager: bool = False
    """Ignored, for compatibility with vLLM: there is one block manager."""
    trust_remote_code: bool = False
    """Ignored, for compatibility with vLLM: no code from a model is ever run."""

    def __init__(self, /, **given: Any) -> None:
        """Takes vLLM's options too. One error names everything that is unknown, refused or wrong."""
        options = sort_options(given, type(self).model_fields, self._is_from_flags)
        try:
            super().__init__(**options.served)
        except ConfigError as error:
            if not options.problems:
                raise
            options.problems.append(str(error))
        if options.problems:
            # An unserved method is otherwise found only at start, where the list of draft methods is known.
            speculation = parse_json(options.served.get("speculative_config"))
            if isinstance(speculation, dict) and (method := speculation.get("method")) in _UNSERVED_METHODS:
                options.problems.append(f"the speculative method {method!r} is not supported")
            raise ConfigError("; ".join(options.problems))
        self._without_effect = options.without_effect

    @classmethod
    def _explain(cls, error: ValidationError) -> tuple[str, str | None]:
        """Returns the first error of every field in one message, and the name of the first field."""
        first: dict[Any, tuple[str, str | None]] = {}
        for problem in error.errors():
            first.setdefault(problem["loc"][:1], cls._describe(problem))
        messages, names = zip(*first.values(), strict=True)
        return "; ".join(messages), names[0]

    @model_validator(mode="before")
    @classmethod
    def _fold_flat_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Copies the options that are short for keys of speculative_config into it."""
        # None means "the default" in vLLM's signatures, and so does the word on its command line.
        optional = [name for name, field in cls.model_fields.items() if field.default is None]
        values = {
            key: value for key, value in given.items() if value is not None and (key not in optional or value != "None")
        }
        nested = parse_json(values.get("speculative_config", {}))
        if not isinstance(nested, dict):
            return values
        nested = dict(nested)
        for flat, key in FLAT_SPECULATIVE_OPTIONS.items():
            if flat in values and str(nested.setdefault(key, values[flat])) != str(values[flat]):
                raise ValueError(f"{flat}={values[flat]!r} contradicts speculative_config's {key}={nested[key]!r}")
        values["speculative_config"] = nested or None
        return values

    @field_validator("hf_overrides", mode="before")
    @classmethod
    def _parse_overrides(cls, overrides: object) -> object:
        overrides = parse_json(overrides)
        if not (isinstance(overrides, dict) or callable(overrides)):
            raise ValueError(f"hf_overrides={overrides!r} must be a dict, a JSON object or a function")
        return overrides

    @field_validator("max_num_batched_tokens", "kv_cache_memory_bytes", "max_adapter_bytes", mode="before")
    @classmethod
    def _parse_size(cls, size: object) -> object:
        return parse_size(size)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _parse_length(cls, length: object) -> object:
        """vLLM's auto and -1 ask for the longest context that fits, which is the default here."""
        return None if str(length).lower() in ("auto", "-1") else parse_size(length)

    @field_validator("dtype", mode="before")
    @classmethod
    def _name_dtype(cls, dtype: object) -> str:
        name = str(dtype).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise ValueError(f"max_cpu_loras={self.max_cpu_loras} is below max_loras={self.max_loras}")
        if self.load_format == "bitsandbytes" and self.quantization != "bitsandbytes":
            raise ValueError("load_format='bitsandbytes' needs quantization='bitsandbytes'")
        if self.return_sampling_mask and self.logprobs_mode != "processed_logprobs":
            raise ValueError(
                "return_sampling_mask needs logprobs_mode='processed_logprobs', whose values add up over a mask's ids"
            )
        if self.gpus_per_rank == 0 and self.device != "cpu":
            raise ValueError("gpus_per_rank=0 needs device='cpu'")
        if self.draft_placement == "shared" and self.wants_another_gpu_type:
            raise ValueError(
                f"draft_placement='shared' puts the draft on the target's GPU, but the draft's accelerator_type is "
                f"{self.speculation.accelerator_type!r} and the target's is {self.accelerator_type!r}"
            )
        draft_size = self.speculation.draft_tensor_parallel_size
        if draft_size not in (1, self.tensor_parallel_size):
            raise ValueError(
                f"draft_tensor_parallel_size={draft_size} must be 1 or the target's size, {self.tensor_parallel_size}"
            )
        return self

    @property
    def speculation(self) -> SpeculativeConfig:
        return self.speculative_config or SpeculativeConfig()

    @property
    def wants_another_gpu_type(self) -> bool:
        """True if the draft names another accelerator_type than the target."""
        return self.speculation.runs_draft and self.speculation.accelerator_type not in (None, self.accelerator_type)

    def dtype_for(self, spec: ModelSpec) -> str:
        """Returns the dtype to run a model in. As in vLLM, "auto" avoids float16 for a model that overflows it."""
        dtype = spec.stored_dtype if self.dtype == "auto" else self.dtype
        if dtype != "float16" or not spec.overflows_float16:
            return dtype
        if self.dtype != "auto":
            raise ConfigError(f"the activations of {spec.family} overflow float16; set dtype to bfloat16 or float32")
        logger.warning("%s is stored in float16, which its activations overflow. It runs in bfloat16", spec.family)
        return "bfloat16"

    def kv_cache_dtype_for(self, dtype: str) -> str:
        """Returns "fp8" or "auto" for a target that runs in this dtype."""
        if self.kv_cache_dtype.startswith("fp8"):
            return "fp8"
        if self.kv_cache_dtype not in ("auto", dtype):
            raise ConfigError(f"kv_cache_dtype={self.kv_cache_dtype!r} must be fp8 or the model's dtype, {dtype}")
        return "auto"

    def log_idle_options(self) -> None:
        """Logs a warning for the given options that have no effect."""
        given = [name for name in FIELDS_WITHOUT_EFFECT if name in self.model_fields_set]
        if unused := given + self._without_effect:
            logger.warning("These options have no effect in Outrider: %s", ", ".join(unused))
        if unused := self.speculation.unused_keys():
            method = self.speculation.method
            logger.warning(
                "The speculative %s does not use %s", f"method {method}" if method else "setup", ", ".join(unused)
            )
        if (size := self.speculation.draft_tensor_parallel_size) > 1:
            logger.warning("draft_tensor_parallel_size=%d is ignored: the draft runs on one device", size)
