"""Reads sampling defaults and end tokens from generation_config.json."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, RequestError
from ...core.files import read_json
from ...core.sampling_params import SamplingParams

GENERATION_CONFIG = "generation_config.json"
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # It holds only the fields that the file sets.
    end_token_ids: frozenset[int]


def end_token_ids(given: Any, path: Path) -> frozenset[int]:
    """Returns the ids in an `eos_token_id` value, which is None, one id or a list. `path` is for the error."""
    ends = [end for end in (given if isinstance(given, list) else [given]) if end is not None]
    if not all(isinstance(end, int) for end in ends):
        raise ConfigError(f"{path}: eos_token_id must be an id or a list of ids")
    return frozenset(ends)


def read_generation_defaults(model_folder: Path, choice: str, tokenizer_end: int | None) -> GenerationDefaults:
    """Reads the defaults. `choice` is "auto", "vllm" or a path that replaces the model's own file."""
    path = model_folder / GENERATION_CONFIG
    values = read_json(path) if path.is_file() else {}
    if choice not in ("auto", "vllm"):
        path = Path(os.path.expanduser(choice))
        path = path / GENERATION_CONFIG if path.is_dir() else path
        values = {"eos_token_id": values.get("eos_token_id"), **read_json(path, ConfigError)}

    ends = values.get("eos_token_id")
    if ends is None:
        ends = read_json(model_folder / "config.json").get("eos_token_id")

    sampling = {}
    if choice != "vllm":
        sampling = {field: values[key] for key, field in _FIELDS.items() if values.get(key) is not None}
        if values.get("do_sample") is False:
            sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None
    return GenerationDefaults(sampling, end_token_ids(ends, path) | end_token_ids(tokenizer_end, path))
