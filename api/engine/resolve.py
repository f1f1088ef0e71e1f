"""Resolves the options against the models' small files, so that most mistakes are found before Ray starts."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.config import AnyDraftConfig, EngineConfig, RunnerConfig, longest_proposal
from ...core.errors import ModelError, StorageError, name_some
from ...core.files import read_json
from ...core.model_spec import AttentionSpec, LongRopeScaling, ModelSource, ModelSpec
from ...core.options import EngineOptions, within_limits
from ...core.quantization import on_load_method
from ...model import hf_overrides, hub
from ...model.adapters.files import LORA_FILES
from ...model.drafts.context import DraftContext
from ...model.drafts.registry import check_method, find_drafter
from ...model.families.wrappers import is_wrapped
from ...model.hf_config import read_config, spec_of_file
from ..inputs.chat import install_template
from ..inputs.generation_config import GenerationDefaults, read_generation_defaults
from ..inputs.tokenization import TOKENIZER_FILES, check_same_tokens, has_tokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resolved:
    """The config for the engine, and what the caller's process keeps to build requests."""

    config: EngineConfig
    tokenizer: Any
    defaults: GenerationDefaults


def resolve(options: EngineOptions, log_idle_options: bool = True, needs_defaults: bool = True) -> Resolved:
    """Fetches and checks the configs and the tokenizer. It fetches no weights.

    Without `needs_defaults`, a generation config that is not served fails only the calls that take their settings
    from it.
    """
    check_method(options.speculation)
    if log_idle_options:
        options.log_idle_options()
        if options.load_format == "dummy":
            logger.warning("load_format='dummy' uses random weights, so the text is meaningless")
    source, folder = _locate(options, options.model, options.revision, is_draft=False)
    options, spec = _read_target(options, folder, log_idle_options)
    spec.check_divides(options.tensor_parallel_size)
    max_model_len = options.max_model_len or spec.default_max_model_len
    dtype = options.dtype_for(spec)
    target = RunnerConfig(
        source,
        spec,
        dtype,
        within_limits("max_model_len", max_model_len, {"the model's limit": spec.max_positions}),
        options.block_size,
        on_load_method(options.quantization or "none", spec, options.model),
        max_loras=options.max_loras if options.enable_lora else 0,
        max_lora_rank=options.max_lora_rank,
        enforce_eager=options.enforce_eager,
        kv_cache_dtype=options.kv_cache_dtype_for(dtype),
        logprobs_mode=options.logprobs_mode,
    )

    if log_idle_options:
        _log_if_long_factors(target)

    tokenizer_name = options.tokenizer or options.model
    tokenizer_folder = folder if tokenizer_name == options.model else _locate_tokenizer(tokenizer_name)
    tokenizer = load_tokenizer(tokenizer_folder, tokenizer_name)
    if options.chat_template is not None:
        install_template(tokenizer, options.chat_template)
    defaults = read_generation_defaults(
        folder, options.generation_config, tokenizer, options.override_generation_config
    )
    if needs_defaults:
        defaults.check_served()

    draft = None
    if options.speculation.has_shared_draft:
        draft = _resolve_draft(options, target, folder, tokenizer, tokenizer_folder, log_idle_options)
    target = replace(target, max_proposal=longest_proposal(options.speculation, draft.spec if draft else None))
    config = EngineConfig(options, target, draft, tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id)
    return Resolved(config, tokenizer, defaults)


def _log_if_wrapped(raw: dict[str, Any], name: str) -> None:
    if is_wrapped(raw):
        logger.warning("%s is a multimodal model. Only its text model is served, without images or audio", name)


def _log_if_long_factors(target: RunnerConfig) -> None:
    mixers = [layer.mixer for layer in target.spec.layers]
    for scaling in {mixer.rope.scaling for mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.rope}:
        if isinstance(scaling, LongRopeScaling) and scaling.is_long(target.max_model_len):
            logger.warning(
                "At this max_model_len, LongRoPE's long factors apply to every text, so short texts differ from "
                "transformers' results. max_model_len=%d keeps the short factors",
                scaling.original_max_positions,
            )


def _read_target(options: EngineOptions, folder: Path, logs: bool) -> tuple[EngineOptions, ModelSpec]:
    """Returns the target's spec, and the options with `hf_overrides` as JSON values, which can be stored and sent."""
    name = options.model
    raw = read_config(folder)
    idle = []
    if options.hf_overrides:
        overrides = hf_overrides.as_keys(options.hf_overrides, raw, name)
        options = options.model_copy(update={"hf_overrides": overrides})
        idle = hf_overrides.idle_keys(raw, overrides, name) if overrides else ["the function"]
        raw = hf_overrides.overridden(raw, overrides, name)
    spec = spec_of_file(raw, name)
    if logs:
        _log_if_wrapped(raw, name)
    if logs and idle:
        logger.warning("These hf_overrides have no effect on %s: %r", name, name_some(idle))
    return options, spec


def _resolve_draft(
    options: EngineOptions,
    target: RunnerConfig,
    target_folder: Path,
    tokenizer: Any,
    tokenizer_folder: Path,
    logs: bool,
) -> AnyDraftConfig:
    speculation = options.speculation
    name = speculation.model or options.model
    if speculation.drafts_from_target and speculation.revision is None:
        source = target.source
        folder = target_folder
    else:
        source, folder = _locate(options, name, speculation.revision, is_draft=True)
    context = DraftContext(name, source, folder, read_json(folder / "config.json"), target, options)
    drafter = find_drafter(context)
    config = drafter.configure(context)
    if logs and not speculation.drafts_from_target:
        _log_if_wrapped(context.hf_config, name)
    if drafter.has_own_tokenizer:
        if not has_tokenizer(folder):
            logger.warning("The draft %s has no tokenizer, so it is assumed to share the target's", name)
        elif folder != tokenizer_folder:
            check_same_tokens(load_tokenizer(folder, name), tokenizer, name)
    return config


def _locate(options: EngineOptions, name: str, revision: str | None, is_draft: bool) -> tuple[ModelSource, Path]:
    """Returns where the workers will find a model, and the local folder that holds its small files."""
    source, folder = hub.resolve(name, revision)
    is_dummy = options.load_format == "dummy"
    if (folder / "adapter_config.json").is_file():
        # With `enable_lora`, one folder may be both the model and an adapter. A draft's weights change only the speed.
        _check_no_adapter(name, source, folder, only_warn=options.enable_lora or is_draft or is_dummy)
    return replace(source, is_dummy=is_dummy), folder


def _locate_tokenizer(name: str) -> Path:
    """Returns the folder of the `tokenizer` option. A repository that holds only a tokenizer has no config.json."""
    try:
        return hub.resolve(name)[1]
    except StorageError:
        raise
    except ModelError:
        return hub.snapshot(name, None, list(TOKENIZER_FILES), "tokenizer")


def _check_no_adapter(name: str, source: ModelSource, folder: Path, only_warn: bool) -> None:
    """Refuses a model that transformers would load with an adapter on it. A config without weights is harmless."""
    advice = "serve an adapter on its base model, with lora_modules or a LoRARequest"
    if not (folder / "config.json").is_file():
        raise ModelError(f"{name} is a LoRA adapter and not a model; {advice}")
    if (weights := next((file for file in LORA_FILES if hub.has_file(source, file)), None)) is None:
        return
    found = f"{name} holds {weights} beside the model, and transformers would apply it"
    if not only_warn:
        raise ModelError(
            f"{found}. With enable_lora, the model is served without it, and lora_modules or a LoRARequest can name "
            "the same folder"
        )
    logger.warning("%s. The model is loaded without it.", found)
