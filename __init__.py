"""Speculative LLM inference on Ray, for one base model and many LoRA adapters."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .vllm_paths import PathFinder

if TYPE_CHECKING:
    from .api.async_llm import AsyncLLM, AsyncLLMEngine
    from .api.llm import LLM
    from .api.outputs import CompletionOutput, Logprob, RequestOutput
    from .core.engine_args import AsyncEngineArgs, EngineArgs
    from .core.errors import (
        AdapterError,
        ConfigError,
        EngineError,
        ModelError,
        OutriderError,
        RequestError,
        StorageError,
    )
    from .core.lora_request import LoRARequest
    from .core.prompt_types import TextPrompt, TokensPrompt
    from .core.sampling_params import RequestOutputKind, SamplingParams
    from .core.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "AdapterError",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConfigError",
    "EngineArgs",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OutriderError",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StorageError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Resolved on first use, so that a worker or a script that wants one layer does not import Ray and transformers.
_HOMES = {
    "api.async_llm": ["AsyncLLM", "AsyncLLMEngine"],
    "api.llm": ["LLM"],
    "api.outputs": ["CompletionOutput", "Logprob", "RequestOutput"],
    "core.engine_args": ["AsyncEngineArgs", "EngineArgs"],
    "core.errors": [
        "AdapterError",
        "ConfigError",
        "EngineError",
        "ModelError",
        "OutriderError",
        "RequestError",
        "StorageError",
    ],
    "core.lora_request": ["LoRARequest"],
    "core.prompt_types": ["TextPrompt", "TokensPrompt"],
    "core.sampling_params": ["RequestOutputKind", "SamplingParams"],
    "core.structured_outputs": ["StructuredOutputsParams"],
}

sys.meta_path.append(PathFinder())


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
