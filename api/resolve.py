"""Resolves the options against the models' small files, so that most mistakes are found before Ray starts."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.config import EngineConfig, RunnerConfig
from ..core.errors import ConfigError
from ..core.model_spec import ModelSpec
from ..core.options import EngineOptions
from ..model import hub
from ..model.hf_config import read_spec
from .chat import install_template
from .generation_config import GenerationDefaults, read_generation_defaults
from .tokenization import check_same_tokens, has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resolved:
    config: EngineConfig
    tokenizer: Any
    defaults: GenerationDefaults


def resolve(options: EngineOptions, log_idle_options: bool = True) -> Resolved:
    if log_idle_options:
        options.log_idle_options()
    source, folder = hub.resolve(options.model, options.revision)
    spec = read_spec(folder, options.model)
    spec.check_divides(options.tensor_parallel_size)
    target = RunnerConfig(
        source,
        spec,
        _dtype(options, spec),
        _length("max_model_len", options.max_model_len, {"the model's limit": spec.max_positions}),
        options.block_size,
        max_loras=options.max_loras if options.enable_lora else 0,
        max_lora_rank=options.max_lora_rank,
    )

    tokenizer_name = options.tokenizer or options.model
    tokenizer_folder = folder if tokenizer_name == options.model else hub.resolve(tokenizer_name)[1]
    tokenizer = load_tokenizer(tokenizer_folder, tokenizer_name)
    if options.chat_template is not None:
        install_template(tokenizer, options.chat_template)
    defaults = read_generation_defaults(folder, options.generation_config, tokenizer.eos_token_id)

    draft = None
    if options.speculation.method == "draft_model":
        draft = _resolve_draft(options, target, tokenizer, tokenizer_folder)
    return Resolved(EngineConfig(options, target, draft, tokenizer.backend_tokenizer.to_str()), tokenizer, defaults)


def _resolve_draft(
    options: EngineOptions, target: RunnerConfig, tokenizer: Any, tokenizer_folder: Path
) -> RunnerConfig:
    speculation = options.speculation
    assert speculation.model is not None
    source, folder = hub.resolve(speculation.model, speculation.revision)
    spec = read_spec(folder, speculation.model)
    if not has_tokenizer(folder):
        logger.warning("The draft %s has no tokenizer, so it is assumed to share the target's", speculation.model)
    elif folder != tokenizer_folder:
        check_same_tokens(load_tokenizer(folder, speculation.model), tokenizer, speculation.model)
    limits = {"the draft's limit": spec.max_positions, "the target's max_model_len": target.max_model_len}
    max_model_len = _length("speculative_config's max_model_len", speculation.max_model_len, limits)
    return RunnerConfig(
        source, spec, _dtype(options, spec), max_model_len, options.block_size, speculation.quantization
    )


def _dtype(options: EngineOptions, spec: ModelSpec) -> str:
    return spec.stored_dtype if options.dtype == "auto" else options.dtype


def _length(option: str, given: int | None, limits: dict[str, int]) -> int:
    for name, limit in limits.items():
        if given is not None and given > limit:
            raise ConfigError(f"{option}={given} is above {name}, {limit}")
    return given or min(limits.values())
