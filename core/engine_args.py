"""vLLM's container for an engine's options, which `AsyncLLM.from_engine_args` takes."""

from dataclasses import make_dataclass
from typing import Any

from . import vllm_options
from .options import FIELDS_WITHOUT_EFFECT, EngineOptions

# None stands for "not given", so an option without effect is logged only if the caller has set it.
_DEFAULTS = {
    name: None if field.is_required() or name in FIELDS_WITHOUT_EFFECT else field.default
    for name, field in EngineOptions.model_fields.items()
} | dict.fromkeys(sorted(vllm_options.NAMES - EngineOptions.model_fields.keys()))
_Fields: Any = make_dataclass("_Fields", [(name, Any, default) for name, default in _DEFAULTS.items()], repr=False)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A dataclass with a field for each option of Outrider and of vLLM. They are checked when an engine starts."""


class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that vLLM's asynchronous engine uses."""
