"""Sizes the two KV pools from one memory budget, and checks that everything fits before anything is loaded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.config import EngineConfig, SchedulerConfig, StepLimits
from ..core.errors import ConfigError

logger = logging.getLogger(__name__)

_DEFAULT_CPU_KV_BYTES = 4 * 2**30
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_MAX_GPU_BLOCKS = 2**20  # Without a cap, a tiny model on a large GPU would make the scheduler's lists huge.


@dataclass(frozen=True, slots=True)
class GpuLoad:
    """The memory of one GPU after the profiling pass. Each figure covers all the workers on that GPU."""

    where: str  # This names the GPU in errors.
    available_bytes: int  # gpu_memory_utilization leaves this after the weights, adapter slots and NCCL's buffers.
    working_bytes: int  # The largest step and the CUDA graphs need this much.
    block_bytes: int  # One block in each of its pools takes this much.


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.3g} GiB"


def check_fits(where: str, weights: int, kv: int, available: int) -> None:
    """Refuses weights and KV pools that exceed the available memory. All sizes are in bytes."""
    if weights + kv > available:
        raise ConfigError(
            f"too little memory on {where}: {_gib(available)} is available, but the weights need {_gib(weights)} and "
            f"the KV pools {_gib(kv)}; lower kv_cache_memory_bytes, or use a smaller dtype or more devices"
        )


def _requested_blocks(config: EngineConfig, num_ranks: int) -> tuple[int | None, int]:
    """Returns the number of blocks that the options ask for, or None, and the size of one block.

    That size is the sum over `num_ranks` target ranks and the draft, since both pools have the same number of blocks.
    """
    options = config.options
    block_bytes = config.target.block_bytes(options.tensor_parallel_size) * num_ranks
    block_bytes += config.draft.block_bytes(1) if config.draft else 0
    if options.num_gpu_blocks_override is None and options.kv_cache_memory_bytes is not None:
        return options.kv_cache_memory_bytes // block_bytes, block_bytes
    return options.num_gpu_blocks_override, block_bytes


def count_blocks(config: EngineConfig) -> int:
    """Returns the number of blocks in each pool on CPU, where one budget covers all ranks and the draft."""
    options = config.options
    requested, block_bytes = _requested_blocks(config, options.tensor_parallel_size)
    most_usable = options.max_num_seqs * config.target.max_blocks_per_sequence
    return min(_DEFAULT_CPU_KV_BYTES // block_bytes, most_usable) if requested is None else requested


def count_gpu_blocks(config: EngineConfig, gpus: Sequence[GpuLoad]) -> int:
    """Returns the number of blocks in each pool on GPUs. By default, it is as many as the fullest GPU can hold."""
    count, _ = _requested_blocks(config, 1)
    if count is None:
        fitting = [(gpu.available_bytes - gpu.working_bytes) // gpu.block_bytes for gpu in gpus if gpu.block_bytes]
        count = max(1, min(_MAX_GPU_BLOCKS, *fitting))
    for gpu in gpus:
        if gpu.working_bytes + count * gpu.block_bytes > gpu.available_bytes:
            raise ConfigError(
                f"too little memory on {gpu.where}: gpu_memory_utilization={config.options.gpu_memory_utilization:g} "
                f"leaves {_gib(gpu.available_bytes)} beside the weights, but the largest step and the graphs need "
                f"{_gib(gpu.working_bytes)} and the KV pools {_gib(count * gpu.block_bytes)}; raise it, lower "
                f"max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes, or set enforce_eager"
            )
    return count


def step_limits(config: EngineConfig, device: str) -> StepLimits:
    options = config.options
    draft_spec = config.draft_spec
    return StepLimits(
        num_tokens=options.max_num_batched_tokens or _DEFAULT_STEP_TOKENS[device],
        num_sequences=options.max_num_seqs,
        draft_tokens=draft_spec.max_tokens if draft_spec else 0,
        shares_states=draft_spec is not None and draft_spec.reads_states,
    )


def scheduler_config(
    config: EngineConfig, num_blocks: int, device: str, draft_has_device: bool = False
) -> SchedulerConfig:
    """Returns the scheduler's settings. A default max_model_len is lowered to what the pool holds."""
    options = config.options
    max_model_len = config.target.max_model_len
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
        max_num_batched_tokens=step_limits(config, device).num_tokens,
        enable_prefix_caching=options.enable_prefix_caching,
        max_loras=config.target.max_loras,
        speculation=options.speculation,
        draft_spec=config.draft_spec,
        draft_has_device=draft_has_device,
    )
