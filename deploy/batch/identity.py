"""What must be the same for two runs to write one output between them."""

import hashlib
from pathlib import Path
from typing import Any

from ...api import storage
from ...api.openai.catalog import under_root
from ...api.resolve import Resolved
from ...core.errors import AdapterError
from ...core.model_spec import ModelSource
from ...core.service_options import BatchOptions
from ...model.adapter import read_adapter
from ...model.hub import fetch_weights


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _weights(source: ModelSource) -> str:
    if source.hub is not None:
        return f"{source.name}@{source.hub.commit}"
    # By content: a folder's path and times change whenever it is copied into a new container.
    digests = []
    for path in (Path(source.name, "config.json"), *fetch_weights(source)):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return _digest(" ".join(digests))


def adapter_digest(options: BatchOptions, resolved: Resolved, name: str) -> str | None:
    """Of the files that the name leads to now; None if they are no adapter for this model."""
    listed = {module.name: storage.absolute(module.path) for module in options.lora_modules}
    try:
        location = listed.get(name) or (options.lora_root and under_root(options.lora_root, name))
        if not location:
            return None
        with storage.adapter_folder(location) as folder:
            return read_adapter(folder, resolved.config.target).digest
    except AdapterError:
        return None


def identify(options: BatchOptions, resolved: Resolved, input_digest: str) -> dict[str, Any]:
    """Settings that change only the speed are left out, so a job that ran out of memory can resume with less."""
    target, defaults = resolved.config.target, resolved.defaults
    return {
        "input": input_digest,
        "model weights": _weights(target.source),
        "tokenizer": _digest(resolved.config.tokenizer_json),
        "chat_template": _digest(str(resolved.tokenizer.chat_template)),
        "generation_config": {**defaults.sampling, "end_token_ids": sorted(defaults.end_token_ids)},
        "dtype": target.dtype,
        "max_model_len": options.max_model_len,
        "served_model_name": options.base_names,
        "lora_modules": sorted(module.name for module in options.lora_modules),
        **options.model_dump(include={"seed", "tensor_parallel_size", "lora_root", "max_lora_rank", "max_logprobs"}),
    }
