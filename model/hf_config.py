"""Reads a model's config.json into a ModelSpec through its family, and refuses a model that is not supported."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import ModelError
from ..core.files import read_json
from ..core.model_spec import ModelSpec, QuantizationSpec
from .families.registry import FAMILIES
from .quantization.registry import open_format

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


def _auto_config() -> Any:
    """Imports transformers only when a config is read. The workers and the doctor import this module without it."""
    from transformers import AutoConfig

    return AutoConfig


def read_spec(folder: Path, name: str) -> ModelSpec:
    """Reads the config in a model's folder. Errors call the model `name`."""
    raw = read_json(folder / "config.json")
    return _read(raw, name, lambda: _auto_config().from_pretrained(folder, trust_remote_code=False))


def spec_of(raw: dict[str, Any], name: str) -> ModelSpec:
    """Reads a config that is nested in another, such as the one for a speculator's layers."""
    return _read(raw, name, lambda: _auto_config().for_model(**raw))


def _read(raw: dict[str, Any], name: str, load_config: Callable[[], Any]) -> ModelSpec:
    try:
        _check_architecture(raw)
        _check_sizes(raw)
        quantization = _read_quantization(raw)
        config = load_config()
        # transformers may change the model_type, so the family is looked up after loading.
        return replace(FAMILIES[config.model_type].read_spec(config), quantization=quantization)
    except Exception as error:  # transformers' validation has error types of its own.
        raise ModelError(f"cannot run {name}: {' '.join(str(error).split())}") from None


def _check_architecture(raw: dict[str, Any]) -> None:
    model_type = raw.get("model_type")
    family = FAMILIES.get(str(model_type))
    architectures = raw.get("architectures")
    if family is None or (architectures and family.architecture not in architectures):
        raise ValueError(
            f"architecture {architectures or model_type} (model_type {model_type!r}) is not supported; "
            f"choose from {', '.join(known.architecture for known in FAMILIES.values())}"
        )


def _check_sizes(raw: dict[str, Any]) -> None:
    for key in _SIZES:
        if raw.get(key) is not None and not (isinstance(raw[key], int) and raw[key] > 0):
            raise ValueError(f"{key} must be a positive integer, not {raw[key]!r}")


def _read_quantization(raw: dict[str, Any]) -> QuantizationSpec | None:
    if not (config := raw.get("quantization_config")):
        return None
    quantization = QuantizationSpec(str(config.get("quant_method", config)), json.dumps(config, sort_keys=True))
    open_format(quantization)  # An unsupported format or setting is refused here, before any worker starts.
    return quantization
