"""Resolves the options against the models' small files, so that most mistakes are found before Ray starts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...core.config import EagleConfig, EngineConfig, MlpConfig, ModelConfig, RunnerConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ConfigError
from ...core.model_spec import ModelSource, ModelSpec
from ...core.options import DEFAULT_SPECULATIVE_TOKENS, EngineOptions
from ...model import hub
from ...model.drafts import speculator_config
from ...model.hf_config import read_spec
from ..inputs.chat import install_template
from ..inputs.generation_config import GenerationDefaults, read_generation_defaults
from ..inputs.tokenization import check_same_tokens, has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resolved:
    config: EngineConfig
    tokenizer: Any
    defaults: GenerationDefaults


def resolve(options: EngineOptions, log_idle_options: bool = True) -> Resolved:
    if log_idle_options:
        options.log_idle_options()
        if options.load_format == "dummy":
            logger.warning("load_format='dummy' uses random weights, so the text is meaningless")
    source, folder = _locate(options, options.model, options.revision)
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
        enforce_eager=options.enforce_eager,
    )

    tokenizer_name = options.tokenizer or options.model
    tokenizer_folder = folder if tokenizer_name == options.model else hub.resolve(tokenizer_name)[1]
    tokenizer = load_tokenizer(tokenizer_folder, tokenizer_name)
    if options.chat_template is not None:
        install_template(tokenizer, options.chat_template)
    defaults = read_generation_defaults(folder, options.generation_config, tokenizer.eos_token_id)

    draft, draft_spec = None, None
    if options.speculation.runs_draft:
        draft, draft_spec = _resolve_draft(options, target, tokenizer, tokenizer_folder)
    config = EngineConfig(
        options, target, draft, draft_spec, tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id
    )
    return Resolved(config, tokenizer, defaults)


def _resolve_draft(
    options: EngineOptions, target: RunnerConfig, tokenizer: Any, tokenizer_folder: Path
) -> tuple[ModelConfig, DraftSpec]:
    speculation, name = options.speculation, options.speculation.model
    assert name is not None
    source, folder = _locate(options, name, speculation.revision)
    method = speculator_config.recognize(folder, name, speculation.method)
    given, quantization = speculation.num_speculative_tokens, speculation.quantization
    is_eager = options.enforce_eager or speculation.enforce_eager

    def longest(own_limit: int) -> int:
        limits = {"the draft's limit": own_limit, "the target's max_model_len": target.max_model_len}
        return _length("speculative_config's max_model_len", speculation.max_model_len, limits)

    if method == "mlp_speculator":
        mlp = speculator_config.read_mlp(folder, name, target.spec)
        count = _length(
            "num_speculative_tokens", given, {f"the number of stages (n_predict) of {name}": mlp.num_stages}
        )
        limits = DraftSpec(method, longest(target.spec.max_positions), count, has_cache=False, reads_states=True)
        return MlpConfig(source, mlp, target.dtype, quantization, is_eager), limits

    if method == "eagle3":
        spec, eagle = speculator_config.read_eagle(folder, name, target.spec)
        make: Callable[..., RunnerConfig] = partial(EagleConfig, eagle=eagle, target_source=target.source)
        dtype, given, taps = target.dtype, given or eagle.num_tokens, eagle.tapped_layers
    else:
        spec = read_spec(folder, name)
        make, dtype, taps = RunnerConfig, _dtype(options, spec), ()
        if not has_tokenizer(folder):
            logger.warning("The draft %s has no tokenizer, so it is assumed to share the target's", name)
        elif folder != tokenizer_folder:
            check_same_tokens(load_tokenizer(folder, name), tokenizer, name)
    length = longest(spec.max_positions)
    config = make(source, spec, dtype, length, options.block_size, quantization, enforce_eager=is_eager)
    return config, DraftSpec(
        method, config.max_model_len, given or DEFAULT_SPECULATIVE_TOKENS, reads_states=bool(taps), tapped_layers=taps
    )


def _locate(options: EngineOptions, name: str, revision: str | None) -> tuple[ModelSource, Path]:
    source, folder = hub.resolve(name, revision)
    return replace(source, is_dummy=options.load_format == "dummy"), folder


def _dtype(options: EngineOptions, spec: ModelSpec) -> str:
    return spec.stored_dtype if options.dtype == "auto" else options.dtype


def _length(option: str, given: int | None, limits: dict[str, int]) -> int:
    for name, limit in limits.items():
        if given is not None and given > limit:
            raise ConfigError(f"{option}={given} is above {name}, {limit}")
    return given or min(limits.values())
