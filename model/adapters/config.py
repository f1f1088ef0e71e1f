"""Reads an adapter_config.json. Each of PEFT's options is either implemented, harmless or refused by name."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, model_validator

from ...core.errors import AdapterError, OutriderError
from ...core.settings import Settings
from ..tensor_names import BASE_PREFIX, under_prefix

# These options describe the training run, or matter only together with another option.
HARMLESS = {
    "base_model_name_or_path", "revision", "inference_mode",
    "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "loftq_config", "eva_config",
    "corda_config", "lora_ga_config", "astra_config", "modules_to_tie", "target_modules_to_tie",
    "fan_in_fan_out",  # PEFT itself turns this off for linear layers.
}  # fmt: skip
REFUSED = {
    "layer_replication": "it changes the model's layers",
    "megatron_config": "it is for Megatron's layers",
    "use_qalora": "it is for a quantized model",
    **dict.fromkeys(
        ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"),
        "it selects a variant of LoRA",
    ),
}
# Every option of this release of PEFT is a field of `PeftConfig`, or is in one of the two collections above.
CLASSIFIED_VERSION = (0, 22, 0)
_SWITCHED_OFF: tuple[object, ...] = (None, False, [], {})
# These values of `init_lora_weights` leave the base weights unchanged.
_SAFE_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_LAST_TRANSPOSING_VERSION = (0, 19, 0)
_LAYER_INDEX = re.compile(r"\.(\d+)\.")

_TokenIds = list[NonNegativeInt]


class PeftConfig(Settings):
    """The options of PEFT's LoraConfig that are implemented."""

    _error: ClassVar[type[OutriderError]] = AdapterError
    _kind: ClassVar[str] = "adapter_config.json field"

    peft_type: Literal["LORA"]
    peft_version: Any = None
    init_lora_weights: Any = True
    r: int = Field(default=8, ge=1)
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    target_modules: list[str] | str | None = None
    target_parameters: list[str] = Field(default_factory=list)
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None  # This is not needed: a model has one list of layers.
    use_dora: bool = False
    lora_bias: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"  # Any bias in the files is used, whatever this says.
    modules_to_save: list[str] = Field(default_factory=list)
    trainable_token_indices: _TokenIds | dict[str, _TokenIds] = Field(default_factory=list)
    ensure_weight_tying: bool = False
    alora_invocation_tokens: _TokenIds = Field(default_factory=list)
    task_type: Any = None  # This matters only for an activated LoRA.
    # Unsloth records the order of B's columns on stacked experts under these three keys.
    auto_mapping: Any = None
    lora_B_layout: Any = None
    unsloth_fused_expert_lora: Any = None
    # The methods take the bare text model's names. In the model that was trained, the decoder had this prefix.
    _prefix: str = BASE_PREFIX

    @model_validator(mode="before")
    @classmethod
    def _check_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("peft_type") != "LORA":
            raise ValueError(f"peft_type={given.get('peft_type')!r} is not supported; only LORA is")
        init = given.get("init_lora_weights")
        if (init.lower() if isinstance(init, str) else init) not in _SAFE_INITS:
            raise ValueError(
                f"the option init_lora_weights={init!r} is not supported: such a start may alter the base weights. "
                "PEFT converts the adapter if save_pretrained is given path_initial_model_for_weight_conversion"
            )
        # In a file from a classified release, an unknown key is a trainer's note. A newer release may act on it.
        version = given.get("peft_version")
        newer = unknown_options(given) if _release(version) > CLASSIFIED_VERSION else []
        reasons = REFUSED | dict.fromkeys(newer, f"its effect in PEFT {version} is not known")
        for key, value in given.items():
            if key in reasons and value not in _SWITCHED_OFF:
                raise ValueError(f"the option {key}={value!r} is not supported: {reasons[key]}")
        # A null stands for the default, except in the two numbers that set the scale, where it is an error.
        known = {key: value for key, value in given.items() if key in cls.model_fields}
        return {key: value for key, value in known.items() if value is not None or key in ("r", "lora_alpha")}

    def choose_prefix(self, prefixes: Iterable[str], modules: Iterable[str]) -> None:
        """Takes the first of the decoder's `prefixes` under which the config selects the most of these modules."""
        names = [name for module in modules for name in (module, f"{module}.weight")]

        def num_selected(prefix: str) -> int:
            trained = [under_prefix(name, prefix) for name in names]
            selectors = (self.target_modules or [], self.target_parameters)
            return sum(_matches(selector, name) for selector in selectors for name in trained)

        self._prefix = max(prefixes, key=num_selected)

    def _trained(self, name: str) -> str:
        return under_prefix(name, self._prefix)

    def targets(self, module: str, is_table: bool) -> bool:
        """True if PEFT puts a LoRA on this module. `is_table` is True for the embedding and the head."""
        if self.saves(module):
            return False
        module = self._trained(module)
        if self.exclude_modules and _matches(self.exclude_modules, module):
            return False
        if self.target_modules is None and self.target_parameters:
            return False
        if self.target_modules is None or str(self.target_modules).lower() == "all-linear":
            return not is_table
        if not _matches(self.target_modules, module):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers or isinstance(self.target_modules, str) or module in self.target_modules:
            return True
        index = _LAYER_INDEX.search(module)
        return index is not None and int(index[1]) in layers

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, self._trained(name))

    def saves(self, module: str) -> bool:
        """True if `modules_to_save` names this module, or a module that contains it."""
        return any(f".{entry}." in f".{self._trained(module)}." for entry in self.modules_to_save)

    def trained_tokens(self, table: str, is_embedding: bool) -> list[int]:
        """Returns the tokens whose rows of a table were trained. A plain list refers to the embedding."""
        given = self.trainable_token_indices
        if not isinstance(given, dict):
            return given if is_embedding else []
        return next((token_ids for name, token_ids in given.items() if _matches([name], self._trained(table))), [])

    @property
    def transposes_experts(self) -> bool:
        """True if the adapter comes from an early PEFT, which read stacked experts as [experts, in, out].

        Only those releases saved no version.
        """
        return _release(self.peft_version) <= _LAST_TRANSPOSING_VERSION

    def rank_of(self, name: str) -> int:
        return int(_look_up(self.rank_pattern, self._trained(name), self.r))

    def scale_of(self, name: str) -> float:
        lora_rank = self.rank_of(name)
        alpha = _look_up(self.alpha_pattern, self._trained(name), self.lora_alpha)
        return alpha / (math.sqrt(lora_rank) if self.use_rslora else lora_rank)


def unknown_options(given: dict[str, Any]) -> list[str]:
    """Returns the keys of an adapter_config.json that are not options of the classified release of PEFT."""
    return sorted(given.keys() - {*PeftConfig.model_fields, *HARMLESS, *REFUSED})


def _release(peft_version: object) -> tuple[int, ...]:
    """Returns the leading numbers of a version such as "0.18.1.dev0@1a2b3c". It is empty if there is no version."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(peft_version).partition("@")[0])[:3]))


def _fullmatch(pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise AdapterError(f"adapter_config.json has the invalid pattern {pattern!r}: {error}") from None


def _matches(selector: list[str] | str, module: str) -> bool:
    """Matches as PEFT does: a string is a regular expression, and a list holds the endings of names."""
    if isinstance(selector, str):
        return _fullmatch(selector, module)
    return any(f".{module}".endswith(f".{entry}") for entry in selector)


def _look_up(patterns: dict[str, Any], module: str, default: float) -> float:
    return next((value for key, value in patterns.items() if _fullmatch(rf"(?:.*\.)?(?:{key})", module)), default)
