"""The lines that describe an engine once it has started."""

import logging

from ...core.config import EngineConfig, EngineInfo
from ...core.errors import name_some
from ...core.options import EngineOptions
from ...core.service_options import ServiceOptions

logger = logging.getLogger(__name__)

LAST_TOPIC = "adapters: "  # The summary's last line begins with this.
_MAX_NAMED_ADAPTERS = 8


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _kernels(config: EngineConfig, info: EngineInfo) -> str:
    target = config.target
    parts = [f"{info.kernels} on {info.device}", info.dtype]
    if (stored := target.spec.quantization) or target.quantization != "none":
        parts.append(f"{stored.method if stored else target.quantization} weights")
    if (size := config.options.tensor_parallel_size) > 1:
        parts.append(f"tensor parallel over {size} ranks")
    return ", ".join(parts)


def _kv_cache(config: EngineConfig, info: EngineInfo) -> str:
    in_fp8 = " in fp8" if config.target.kv_cache_dtype == "fp8" else ""
    return (
        f"{info.kv_cache_tokens:,} tokens{in_fp8}, enough for {_counted(info.num_full_requests, 'request')} of "
        f"max_model_len={info.max_model_len}; up to {_counted(info.max_num_seqs, 'sequence')} at once"
    )


def _proposer(config: EngineConfig) -> str:
    speculation = config.options.speculation
    sources = []
    if config.draft is not None:
        sources.append(f"{config.draft.spec.method} {config.draft.source.name}")
    if config.max_drafts and config.options.enable_lora:
        sources.append("adapters' own drafts")
    if speculation.lookup_lengths is not None:
        sources.append("ngram lookup")
    if speculation.remembers:
        sources.append("suffix memory")
    if not sources:
        return "none"
    length = "an adaptive length" if speculation.adaptive else "a fixed length"
    return f"{', '.join(sources)}; {length} of up to {_counted(config.max_proposal, 'token')}"


def _adapters(options: EngineOptions) -> str:
    if not options.enable_lora:
        return "off (see enable_lora)"
    parts = []
    if isinstance(options, ServiceOptions):
        if options.lora_modules:
            parts.append(name_some((repr(module.name) for module in options.lora_modules), _MAX_NAMED_ADAPTERS))
        if options.lora_root is not None:
            parts.append(f"any under {options.lora_root}")
    parts.append(f"{_counted(options.max_loras, 'slot')} of rank up to {options.max_lora_rank}")
    return "; ".join(parts)


def log_summary(config: EngineConfig, info: EngineInfo) -> None:
    logger.info("kernels: %s", _kernels(config, info))
    logger.info("KV cache: %s", _kv_cache(config, info))
    logger.info("proposer: %s", _proposer(config))
    logger.info("%s%s", LAST_TOPIC, _adapters(config.options))
