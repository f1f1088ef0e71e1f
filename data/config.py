"""The arguments of `ray.data.llm`'s vLLM processor, and what each of them means for Outrider's engine."""

import logging
import math
import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from ..api import storage
from ..core.errors import ConfigError, name_some
from ..core.options import EngineOptions
from ..core.settings import Settings, unknown_name

logger = logging.getLogger(__name__)

_MAX_DEFAULT_BATCHES = 128  # Each concurrent batch takes a thread.


class _Stage(Settings):
    """The keys of a stage's config. The stages all run in the engine's map actor, so their resources have no effect."""

    _kind: ClassVar[str] = "stage key"

    enabled: bool = True
    model_source: str | None = None
    batch_size: int | None = None
    concurrency: int | tuple[int, int] | None = None
    runtime_env: dict[str, Any] | None = None
    num_cpus: float | None = None
    memory: float | None = None


class _ChatStage(_Stage):
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Bundle(Settings):
    _kind: ClassVar[str] = "bundle resource"

    CPU: float = Field(default=0, ge=0)
    GPU: Literal[0, 1] = 0


class _Placement(Settings):
    """The part of `placement_group_config` that the engine's own placement can express."""

    _kind: ClassVar[str] = "placement_group_config key"

    bundle_per_worker: _Bundle | None = None
    bundles: list[_Bundle] | None = None
    strategy: Literal["PACK"] = "PACK"

    def as_options(self, num_ranks: object) -> dict[str, Any]:
        bundles = self.bundles or []
        if self.bundle_per_worker is not None and self.bundles is None:
            bundle = self.bundle_per_worker
        elif self.bundle_per_worker is None and len(bundles) == num_ranks and all(b == bundles[0] for b in bundles):
            bundle = bundles[0]
        else:
            raise ConfigError(
                f"placement_group_config needs bundle_per_worker, or else {num_ranks} equal bundles, one for each rank"
            )
        return {"cpus_per_rank": bundle.CPU or None, "device": "cuda" if bundle.GPU else "cpu"}


def _stage_keys(name: str, given: object) -> dict[str, Any]:
    """Returns the keys of a stage that is given as a bool, a dict or one of Ray's config objects."""
    match given:
        case bool():
            return {"enabled": given}
        case dict():
            return given
        case BaseModel():
            return given.model_dump()
    raise ConfigError(f"{name} must be a bool, a dict or a stage config, not {type(given).__name__}")


@dataclass(frozen=True, slots=True)
class RowSettings:
    """How the map actors turn a row into a request."""

    base_name: str  # A row whose `model` is this runs without an adapter.
    adapter_root: str | None
    applies_template: bool
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]
    tokenizes: bool
    detokenizes: bool
    max_pending_requests: int | None  # None means no limit.
    continues_on_error: bool


class OutriderProcessorConfig(Settings):
    """The fields of Ray's `vLLMEngineProcessorConfig`. docs/data.md says what each of them does here."""

    _kind: ClassVar[str] = "processor option"

    model_source: str = Field(min_length=1)
    engine_kwargs: dict[str, Any] = Field(default_factory=dict)
    task_type: Literal["generate"] = "generate"
    dynamic_lora_loading_path: str | None = Field(default=None, min_length=1)
    should_continue_on_error: bool = False

    concurrency: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    batch_size: PositiveInt = 32
    max_concurrent_batches: PositiveInt = 8
    max_tasks_in_flight_per_actor: PositiveInt | None = None
    max_pending_requests: int | None = None

    accelerator_type: str | None = None
    placement_group_config: dict[str, Any] | None = None
    runtime_env: dict[str, Any] | None = None
    log_engine_metrics: bool = True

    chat_template_stage: Any = True
    tokenize_stage: Any = True
    detokenize_stage: Any = True
    prepare_multimodal_stage: Any = False

    @field_validator("model_source", "dynamic_lora_loading_path", mode="before")
    @classmethod
    def _path_as_text(cls, given: object) -> object:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        fewest, most = self.pool_size
        if fewest > most:
            raise ConfigError(f"concurrency={self.concurrency} has its minimum above its maximum")
        if _stage_keys("prepare_multimodal_stage", self.prepare_multimodal_stage).get("enabled", True):
            raise ConfigError("prepare_multimodal_stage cannot be enabled: only text is supported")
        if self.dynamic_lora_loading_path is not None:
            storage.open_store(self.dynamic_lora_loading_path)  # This refuses a kind of URL that cannot be read.
        self._stages()
        self.engine_options()
        return self

    @property
    def pool_size(self) -> tuple[int, int]:
        """The fewest and the most engines."""
        return self.concurrency if isinstance(self.concurrency, tuple) else (self.concurrency, self.concurrency)

    def _stages(self) -> tuple[_ChatStage, _Stage, _Stage]:
        stages = (
            _ChatStage(**_stage_keys("chat_template_stage", self.chat_template_stage)),
            _Stage(**_stage_keys("tokenize_stage", self.tokenize_stage)),
            _Stage(**_stage_keys("detokenize_stage", self.detokenize_stage)),
        )
        tokenizer = str(self.engine_kwargs.get("tokenizer") or self.model_source)
        for stage in stages:
            if stage.enabled and stage.model_source not in (None, tokenizer):
                raise ConfigError(
                    f"a stage has model_source={stage.model_source!r}, but all stages use the engine's tokenizer, "
                    f"{tokenizer!r}; set tokenizer in engine_kwargs"
                )
        return stages

    def engine_options(self) -> EngineOptions:
        """Returns the options of each engine: `engine_kwargs`, and what the other fields say about the engine."""
        given = {key: value for key, value in self.engine_kwargs.items() if value is not None}
        if (task := given.pop("task_type", "generate")) != "generate":
            raise ConfigError(f"engine_kwargs has task_type={task!r}, but only 'generate' is supported")

        implied: dict[str, Any] = {"model": self.model_source, "accelerator_type": self.accelerator_type}
        if self.placement_group_config is not None:
            implied |= _Placement(**self.placement_group_config).as_options(given.get("tensor_parallel_size", 1))
        for key, value in implied.items():
            if value is not None and given.setdefault(key, value) != value:
                raise ConfigError(f"engine_kwargs has {key}={given[key]!r}, but the processor's config means {value!r}")
        if os.path.isdir(self.model_source):  # The map actors may have another working directory.
            given["model"] = os.path.abspath(self.model_source)
        if self.dynamic_lora_loading_path is not None:
            given.setdefault("enable_lora", True)

        options = EngineOptions(**given)
        if self.pool_size[1] > 1 and options.draft_placement == "auto" and not options.wants_another_gpu_type:
            options.draft_placement = "shared"  # A GPU that looks spare to one engine may be the next one's.
        return options

    def row_settings(self, builder_kwargs: dict[str, Any]) -> RowSettings:
        for key in builder_kwargs.keys() - {"chat_template_kwargs"}:
            raise ConfigError(unknown_name("builder_kwargs key", str(key), ["chat_template_kwargs"]))
        given = _ChatStage(chat_template_kwargs=builder_kwargs.get("chat_template_kwargs"))
        chat, tokenize, detokenize = self._stages()
        root = self.dynamic_lora_loading_path
        return RowSettings(
            base_name=self.model_source,
            adapter_root=root and storage.absolute(root),
            applies_template=chat.enabled,
            chat_template=chat.chat_template,
            chat_template_kwargs=(given.chat_template_kwargs or {}) | (chat.chat_template_kwargs or {}),
            tokenizes=tokenize.enabled,
            detokenizes=detokenize.enabled,
            max_pending_requests=max(self.max_pending_requests or 0, 0) or None,
            continues_on_error=self.should_continue_on_error,
        )

    def concurrent_batches(self, max_num_seqs: int) -> int:
        """Returns `max_concurrent_batches`, whose default grows until the batches can keep the engine full.

        A batch keeps its place until its longest answer ends, so the batches must hold more rows than can run at once.
        With several engines the margin is smaller, because rows that wait in one engine cannot move to another.
        """
        if "max_concurrent_batches" in self.model_fields_set:
            return self.max_concurrent_batches
        num_rows = max_num_seqs * (4 if self.pool_size[1] == 1 else 2)
        return max(self.max_concurrent_batches, min(math.ceil(num_rows / self.batch_size), _MAX_DEFAULT_BATCHES))

    def log_idle_options(self) -> None:
        """Logs a warning for the given options that have no effect. The engines log those in `engine_kwargs`."""
        idle: set[str] = set()
        if self.log_engine_metrics and "log_engine_metrics" in self.model_fields_set:
            idle.add("log_engine_metrics")
        for stage in self._stages():
            resources = ("batch_size", "concurrency", "runtime_env", "num_cpus", "memory")
            idle |= {f"a stage's {key}" for key in resources if getattr(stage, key) is not None}
        if idle:
            logger.warning("These options have no effect in Outrider: %s", name_some(idle, limit=len(idle)))
