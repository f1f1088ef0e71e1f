"""A batch job's identity: everything that must be unchanged for a later run to keep its answers."""

from typing import Any

from ...api.adapters.source import digest_at, locate
from ...api.engine.identity import identify_model
from ...api.engine.resolve import Resolved
from ...api.openai.served_models import under_root
from ...core.errors import AdapterError
from ...core.service_options import BatchOptions


def adapter_digest(options: BatchOptions, resolved: Resolved, name: str) -> str | None:
    """Returns the digest of the files that this name refers to, or None if they are not an adapter for the model."""
    listed = {module.name: locate(module.path) for module in options.lora_modules}
    try:
        location = listed.get(name) or (options.lora_root and under_root(options.lora_root, name))
        return digest_at(location, resolved.config) if location else None
    except (AdapterError, UnicodeEncodeError):  # No path holds a lone surrogate.
        return None


def identify(options: BatchOptions, resolved: Resolved) -> dict[str, Any]:
    """Returns the job's identity.

    Settings that change only the speed are left out, so a job that ran out of memory can resume with a smaller batch.
    """
    content_format = options.chat_template_content_format
    return {
        **identify_model(resolved),
        "max_model_len": options.max_model_len,
        "served_model_name": options.base_names,
        "lora_modules": sorted(module.name for module in options.lora_modules),
        # The defaults of the next five are stored as None, so that they match a saved state that lacks the key.
        "batch_invariant": None if options.batch_invariant else False,
        "logprobs_mode": None if options.logprobs_mode == "raw_logprobs" else options.logprobs_mode,
        "enable_auto_tool_choice": options.enable_auto_tool_choice or None,
        "default_chat_template_kwargs": options.default_chat_template_kwargs or None,
        "chat_template_content_format": None if content_format == "auto" else content_format,
        **options.model_dump(include={"tool_call_parser", "reasoning_parser"}),
        **options.model_dump(include={"seed", "tensor_parallel_size", "lora_root", "max_lora_rank", "max_logprobs"}),
    }
