"""Identifies what decides a model's answers, so that a resumed run can tell whether any of it has changed."""

import hashlib
from pathlib import Path
from typing import Any

from ...core.errors import ModelError
from ...core.model_spec import ModelSource
from ...model.hub import fetch_weights
from .. import storage
from .resolve import Resolved


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def identify_weights(source: ModelSource) -> str:
    """Returns a string that changes whenever the model's weights or its config do."""
    if source.hub is not None:
        return f"{source.name}@{source.hub.commit}"
    # A folder is identified by its content, because its path and times change whenever it is copied into a container.
    digests = []
    for path in (Path(source.name, "config.json"), *fetch_weights(source)):
        with storage.explaining(f"read {path}", ModelError), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest(" ".join(digests))


def identify_model(resolved: Resolved) -> dict[str, Any]:
    """Returns JSON values under the names by which an error message reports a change. Runs store them."""
    target = resolved.config.target
    defaults = resolved.defaults
    stored = target.spec.quantization
    return {
        "model weights": ("dummy " if target.source.is_dummy else "") + identify_weights(target.source),
        "tokenizer": digest(resolved.config.tokenizer_json),
        "chat_template": digest(str(resolved.tokenizer.chat_template)),
        "generation_config": {**defaults.sampling, "end_token_ids": sorted(defaults.end_token_ids)},
        "dtype": target.dtype,
        # The defaults of the rest are stored as None, so that they match a saved state that lacks the key.
        "hf_overrides": resolved.config.options.hf_overrides or None,
        "quantization": None if target.quantization == "none" else target.quantization,
        "quantization_config": stored and digest(stored.config_json),  # It may come from a file beside config.json.
        "kv_cache_dtype": None if target.kv_cache_dtype == "auto" else target.kv_cache_dtype,
    }
