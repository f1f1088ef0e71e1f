"""Sizes the two KV pools from one memory budget, and checks that everything fits before anything is loaded."""

import logging
from math import prod

from ..core.config import DraftConfig, EagleConfig, EngineConfig, MlpConfig, SchedulerConfig
from ..core.errors import ConfigError
from ..core.model_spec import DTYPE_BYTES

logger = logging.getLogger(__name__)

_DEFAULT_CPU_KV_BYTES = 4 * 2**30
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
GPU_WORKING_BYTES = 2**30  # left free for activations, logits and NCCL's buffers


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.3g} GiB"


def block_bytes(model: DraftConfig, world_size: int) -> int:
    """On one worker."""
    if isinstance(model, MlpConfig):
        return 0
    return model.spec.kv_bytes_per_token(model.dtype, world_size) * model.block_size


def model_bytes(model: DraftConfig, world_size: int) -> int:
    """Roughly, the weights and adapter slots on one worker."""
    if isinstance(model, MlpConfig | EagleConfig):
        shapes = model.spec.tensor_shapes() if isinstance(model, MlpConfig) else model.eagle.tensor_shapes(model.spec)
        return sum(map(prod, shapes.values())) * DTYPE_BYTES[model.dtype]
    sides = sum(p.in_features + p.out_features for p in model.spec.projections().values())
    slots = model.max_loras * model.max_lora_rank * sides * DTYPE_BYTES[model.dtype]
    return model.spec.weight_bytes(model.dtype) // world_size + slots


def check_fits(where: str, weights: int, kv: int, available: int) -> None:
    if weights + kv > available:
        raise ConfigError(
            f"too little memory on {where}: {_gib(available)} is available, but the weights need {_gib(weights)} and "
            f"the KV pools {_gib(kv)}; lower kv_cache_memory_bytes, or use a smaller dtype or more devices"
        )


def count_blocks(config: EngineConfig, gpu_budget: int | None = None) -> int:
    """Blocks in each pool. The budget covers all ranks on CPU, and one rank on GPUs; either way also the draft."""
    options = config.options
    if options.num_gpu_blocks_override is not None:
        return options.num_gpu_blocks_override
    size = options.tensor_parallel_size
    pair = block_bytes(config.target, size) * (size if gpu_budget is None else 1)
    pair += block_bytes(config.draft, 1) if config.draft else 0
    if options.kv_cache_memory_bytes is not None:
        return options.kv_cache_memory_bytes // pair
    ever_needed = options.max_num_seqs * -(-config.target.max_model_len // options.block_size)
    return min(_DEFAULT_CPU_KV_BYTES // pair, ever_needed) if gpu_budget is None else max(0, gpu_budget) // pair


def scheduler_config(config: EngineConfig, num_blocks: int, device: str) -> SchedulerConfig:
    options, max_model_len = config.options, config.target.max_model_len
    if (capacity := num_blocks * options.block_size) < max_model_len:
        if options.max_model_len is not None or capacity < 2:
            raise ConfigError(
                f"too little KV memory: {num_blocks} blocks hold {capacity} tokens, but max_model_len is "
                f"{max_model_len}; lower it, or raise kv_cache_memory_bytes or num_gpu_blocks_override"
            )
        logger.warning(
            "max_model_len is %d, what the KV pool holds, instead of the model's %d", capacity, max_model_len
        )
        max_model_len = capacity
    return SchedulerConfig(
        num_blocks=num_blocks,
        block_size=options.block_size,
        max_model_len=max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens or _DEFAULT_STEP_TOKENS[device],
        enable_prefix_caching=options.enable_prefix_caching,
        max_loras=config.target.max_loras,
        speculation=options.speculation,
        drafter=config.drafter,
    )
