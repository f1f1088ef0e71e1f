"""What an adapter_config.json means for inference. An option is served, harmless, or refused by name."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from ..core.errors import AdapterError, OutriderError
from ..core.model_spec import HEAD
from ..core.settings import Settings

# These describe the training run, or matter only beside an option that is refused.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode",
    "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "loftq_config", "eva_config",
    "corda_config", "lora_ga_config", "astra_config",
    "fan_in_fan_out",  # PEFT itself turns it off for linear layers
}  # fmt: skip
_SWITCHED_OFF: tuple[object, ...] = (None, False, [], {})
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    # Any other start altered the base weights, so the adapter does not fit the stock ones.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class PeftConfig(Settings):
    _error: ClassVar[type[OutriderError]] = AdapterError
    _kind: ClassVar[str] = "adapter_config.json field"

    peft_type: Literal["LORA"]
    r: int = Field(default=8, ge=1)
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None  # every supported family calls them "layers"

    @model_validator(mode="before")
    @classmethod
    def _sort_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("peft_type") != "LORA":
            raise ValueError(f"peft_type={given.get('peft_type')!r} is not supported; only LORA is")
        for key, value in given.items():
            if key in cls.model_fields or key in _HARMLESS:
                continue
            if value not in _PLAIN_VALUES.get(key, _SWITCHED_OFF):
                raise ValueError(f"the option {key}={value!r} is not supported")
        return {key: value for key, value in given.items() if key in cls.model_fields and value is not None}

    def targets(self, module: str) -> bool:
        if self.exclude_modules and _matches(self.exclude_modules, module):
            return False
        if self.target_modules in (None, "all-linear"):
            return module != HEAD
        assert self.target_modules is not None
        if not _matches(self.target_modules, module):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers or isinstance(self.target_modules, str) or module in self.target_modules:
            return True
        return any(module.startswith(f"model.layers.{layer}.") for layer in layers)

    def rank_of(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.r))

    def scale_of(self, module: str) -> float:
        lora_rank = self.rank_of(module)
        alpha = _look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(lora_rank) if self.use_rslora else lora_rank)


def _fullmatch(pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise AdapterError(f"adapter_config.json has the invalid pattern {pattern!r}: {error}") from None


def _matches(selector: list[str] | str, module: str) -> bool:
    if isinstance(selector, str):
        return _fullmatch(selector, module)
    return any(f".{module}".endswith(f".{entry}") for entry in selector)


def _look_up(patterns: dict[str, Any], module: str, default: float) -> float:
    return next((value for key, value in patterns.items() if _fullmatch(rf"(?:.*\.)?(?:{key})", module)), default)
