"""Makes vLLM's import paths, such as `outrider.lora.request`, give the names that `outrider` itself exports."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = {
    "outrider.engine.arg_utils": ["AsyncEngineArgs", "EngineArgs"],
    "outrider.engine.async_llm_engine": ["AsyncLLMEngine"],
    "outrider.entrypoints.llm": ["LLM"],
    "outrider.inputs": ["TextPrompt", "TokensPrompt"],
    "outrider.inputs.data": ["TextPrompt", "TokensPrompt"],
    "outrider.logprobs": ["Logprob"],
    "outrider.lora.request": ["LoRARequest"],
    "outrider.outputs": ["CompletionOutput", "RequestOutput"],
    "outrider.sampling_params": ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"],
    "outrider.v1.engine.async_llm": ["AsyncLLM"],
}


class PathFinder:
    """An entry of `sys.meta_path` that makes those modules and their parents. A name is imported on first use."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not any(f"{module}.".startswith(f"{name}.") for module in _MODULES):
            return None
        loader: Any = self  # Subclassing importlib.abc.Loader would add to the time of every import.
        return ModuleSpec(name, loader, is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        names = _MODULES.get(module.__name__, [])

        def find(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(sys.modules["outrider"], name)

        vars(module).update(__all__=names, __getattr__=find)
