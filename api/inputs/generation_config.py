"""Reads sampling defaults and end tokens from generation_config.json."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, RequestError, name_some
from ...core.files import read_json
from ...core.sampling_params import SamplingParams
from ...model.families.wrappers import text_keys

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
_SAMPLING_ONLY = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
# These settings can change what transformers generates, and are not served.
_UNSERVED = (
    *_SAMPLING_ONLY, "num_beams", "guidance_scale", "encoder_repetition_penalty", "penalty_alpha", "min_length",
    "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing", "bad_words_ids",
    "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings", "dola_layers",
    "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "watermarking_config",
)  # fmt: skip
# A value of 1 turns these off. The prompt counts towards `min_length`, and it has at least one token.
_OFF_AT_ONE = ("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty", "min_length")
# Early releases of transformers wrote these defaults of theirs into config.json, where they state no choice.
_OLD_DEFAULTS = {"do_sample": False, "top_k": 50, "top_p": 1, "temperature": 1, "repetition_penalty": 1}


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # It holds only the fields that the file sets.
    end_token_ids: frozenset[int]
    refusal: str | None = None  # If the file has settings that are not served, this message names them.

    def check_served(self) -> None:
        if self.refusal:
            raise ConfigError(self.refusal)


def end_token_ids(given: Any, path: Path) -> frozenset[int]:
    """Returns the ids in an `eos_token_id` value, which is None, one id or a list. `path` is for the error."""
    ends = [end for end in (given if isinstance(given, list) else [given]) if end is not None]
    if not all(isinstance(end, int) for end in ends):
        raise ConfigError(f"{path}: eos_token_id must be an id or a list of ids")
    return frozenset(ends)


def _is_on(key: str, value: Any) -> bool:
    if key.endswith("_token_id"):
        return value is not None
    return bool(value) and not (key in _OFF_AT_ONE and value == 1)


def _has_effect(key: str, values: dict[str, Any], end_tokens: list[str]) -> bool:
    """True if a setting that is on changes what transformers generates, given the file's other settings."""
    if key in _SAMPLING_ONLY:
        return bool(values.get("do_sample"))
    if key == "penalty_alpha":  # It selects contrastive search.
        return not values.get("do_sample") and values.get("top_k") not in (0, 1)
    if key == "stop_strings":
        stops = values[key] if isinstance(values[key], list) else [values[key]]
        return any(stop not in end_tokens for stop in stops)
    return True


def _refusal(values: dict[str, Any], path: Path, end_tokens: list[str]) -> str | None:
    """Returns a message that names the settings which would change the text and are not served, if there are any."""
    switched_on = [key for key in _UNSERVED if _is_on(key, values.get(key))]
    if idle := [key for key in switched_on if not _has_effect(key, values, end_tokens)]:
        logger.warning("Ignoring settings of %s that have no effect: %s", path, name_some(idle))
    if not (unserved := [f"{key}={values[key]!r}" for key in switched_on if key not in idle]):
        return None
    return (
        f"{path} sets {name_some(unserved)}, which is not supported; generation_config='vllm' ignores the "
        "file's sampling settings, and generation_config=PATH reads them from another file"
    )


def _overridden_fields(overrides: dict[str, Any]) -> dict[str, Any]:
    """Checks `override_generation_config`, and returns its values under the names of `SamplingParams`."""
    if others := overrides.keys() - _FIELDS.keys():
        raise ConfigError(f"override_generation_config cannot set {sorted(others)}; it takes {', '.join(_FIELDS)}")
    sampling = {_FIELDS[key]: value for key, value in overrides.items() if value is not None}
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise ConfigError(f"override_generation_config: {error}") from None
    return sampling


def read_generation_defaults(
    model_folder: Path, choice: str, tokenizer: Any, overrides: dict[str, Any] | None = None
) -> GenerationDefaults:
    """Reads the defaults. `choice` is "auto", "vllm" or a path that replaces the model's own file."""
    overridden = _overridden_fields(overrides or {})
    outer = read_json(model_folder / "config.json")
    # A multimodal model leaves to its text model the settings that it does not state.
    model_config = text_keys(outer) | {key: value for key, value in outer.items() if value is not None}
    if (path := model_folder / GENERATION_CONFIG).is_file():
        values = read_json(path)
    else:  # As in transformers, the model's config then holds the settings.
        path = model_folder / "config.json"
        values = {key: value for key, value in model_config.items() if value != _OLD_DEFAULTS.get(key)}
    if choice not in ("auto", "vllm"):
        path = Path(os.path.expanduser(choice))
        path = path / GENERATION_CONFIG if path.is_dir() else path
        values = {"eos_token_id": values.get("eos_token_id"), **read_json(path, ConfigError)}

    ends = values.get("eos_token_id")
    if ends is None:
        ends = model_config.get("eos_token_id")
    end_ids = end_token_ids(ends, path) | end_token_ids(tokenizer.eos_token_id, path)
    if choice == "vllm":
        return GenerationDefaults(overridden, end_ids)

    sampling = {field: values[key] for key, field in _FIELDS.items() if values.get(key) is not None}
    if values.get("do_sample") is False:
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None
    end_tokens = tokenizer.convert_ids_to_tokens([end for end in end_ids if 0 <= end < len(tokenizer)])
    return GenerationDefaults(sampling | overridden, end_ids, _refusal(values, path, end_tokens))
