"""Sizes all pools from one memory budget, and checks that everything fits before anything is loaded."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.cache_layout import CacheLayout, PoolSizes
from ..core.config import EngineConfig, SchedulerConfig, StepLimits
from ..core.draft_pool import DraftRoom
from ..core.errors import ConfigError
from .pool_sizes import MAX_BLOCKS, TYPICAL_TOKENS, UNLIMITED, PoolSizer

logger = logging.getLogger(__name__)

_DEFAULT_CPU_KV_BYTES = 4 * 2**30
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_DEFAULT_CPU_STATES_PER_SEQUENCE = 8  # The default budget keeps no more snapshots than that.
_STATES_PER_KEPT_SLOT = 8  # One state slot in this many is kept for snapshots.
_UNKNOWN_DRAFT_SHARE = 4  # A draft that is not known at start is taken to cache this many times less than the target.
_DRAFT_STATES_PER_SEQUENCE = 3


@dataclass(frozen=True, slots=True)
class GpuLoad:
    """The memory of one GPU after the profiling pass. Each figure covers all the workers on that GPU."""

    where: str  # This names the GPU in errors.
    available_bytes: int  # gpu_memory_utilization leaves this after the weights, adapter slots and NCCL's buffers.
    working_bytes: int  # The largest step and the CUDA graphs need this much.
    layouts: Sequence[CacheLayout]


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.3g} GiB"


def check_fits(where: str, weights: int, kv: int, available: int) -> None:
    """Refuses weights and KV pools that exceed the available memory. All sizes are in bytes."""
    if weights + kv > available:
        raise ConfigError(
            f"too little memory on {where}: {_gib(available)} is available, but the weights need {_gib(weights)} and "
            f"the KV pools {_gib(kv)}; lower kv_cache_memory_bytes, or use quantization, a smaller dtype or more "
            "devices"
        )


def pool_bytes(layouts: Sequence[CacheLayout], sizes: PoolSizes, block_size: int) -> int:
    return sum(layout.pool_bytes(sizes, block_size) for layout in layouts)


def _layouts(config: EngineConfig, num_ranks: int) -> list[CacheLayout]:
    """Returns the layouts of that many target ranks and of the draft."""
    ranks = [config.target.cache_layout(config.options.tensor_parallel_size)] * num_ranks
    return [*ranks, draft_layout(config)] if config.draft or config.max_drafts else ranks


def draft_layout(config: EngineConfig) -> CacheLayout:
    """Returns the shared draft's layout, or else one that sets memory aside for the pool of the own drafts."""
    if config.draft is not None:
        return config.draft.cache_layout()
    target = config.target.cache_layout()
    return CacheLayout(full_bytes=(target.full_bytes + target.window_bytes) // _UNKNOWN_DRAFT_SHARE)


def reserved_draft_bytes(config: EngineConfig) -> int:
    """Returns what a GPU's pools leave for own drafts. They leave nothing unless the user has set max_drafts."""
    if config.draft is None or config.options.speculation.max_drafts is None:
        return 0
    return config.max_drafts * config.draft.model_bytes(1)


def draft_room(config: EngineConfig, sizes: PoolSizes, device: str, working_bytes: int = 0) -> DraftRoom:
    """Returns the room for own drafts beside the target's pools, which have these sizes."""
    options = config.options
    if config.draft is not None:
        return DraftRoom(sizes, working_bytes=working_bytes)
    num_states = min(sizes.num_blocks, _DRAFT_STATES_PER_SEQUENCE * options.max_num_seqs)
    most = PoolSizes(sizes.num_blocks, sizes.num_blocks, num_states)
    if options.num_gpu_blocks_override is not None:
        return DraftRoom(most, working_bytes=working_bytes)
    set_aside = draft_layout(config).pool_bytes(sizes, options.block_size)
    if device == "cpu":  # The target's pools may have left more of the budget than that.
        budget = options.kv_cache_memory_bytes or _DEFAULT_CPU_KV_BYTES
        set_aside += budget - pool_bytes(_layouts(config, options.tensor_parallel_size), sizes, options.block_size)
    return DraftRoom(most, set_aside, working_bytes)


def _requested_sizes(config: EngineConfig, sizer: PoolSizer, layouts: Sequence[CacheLayout]) -> PoolSizes | None:
    """Returns the sizes that the options ask for, if they do. A budget in bytes covers all these layouts."""
    options = config.options
    if options.num_gpu_blocks_override is not None:
        return sizer.overridden(options.num_gpu_blocks_override)
    if (budget := options.kv_cache_memory_bytes) is None:
        return None
    return sizer.within(
        lambda sizes: pool_bytes(layouts, sizes, options.block_size) <= budget, PoolSizes.uniform(UNLIMITED)
    )


def size_cpu_pools(config: EngineConfig) -> PoolSizes:
    """Returns the pools' sizes on CPU, where one budget covers all ranks and the draft."""
    options = config.options
    sizer = PoolSizer(config, step_limits(config, "cpu").num_tokens)
    layouts = _layouts(config, options.tensor_parallel_size)
    most_blocks = options.max_num_seqs * config.target.max_blocks_per_sequence
    return _requested_sizes(config, sizer, layouts) or sizer.within(
        lambda sizes: pool_bytes(layouts, sizes, options.block_size) <= _DEFAULT_CPU_KV_BYTES,
        PoolSizes(most_blocks, most_blocks, _DEFAULT_CPU_STATES_PER_SEQUENCE * options.max_num_seqs),
    )


def size_gpu_pools(config: EngineConfig, gpus: Sequence[GpuLoad]) -> PoolSizes:
    """Returns the pools' sizes on GPUs. By default, they are as large as the fullest GPU allows."""
    options = config.options

    def fits(gpu: GpuLoad, sizes: PoolSizes) -> bool:
        return gpu.working_bytes + pool_bytes(gpu.layouts, sizes, options.block_size) <= gpu.available_bytes

    sizer = PoolSizer(config, step_limits(config, "cuda").num_tokens)
    if (sizes := _requested_sizes(config, sizer, _layouts(config, 1))) is None:
        largest = sizer.within(lambda sizes: all(fits(gpu, sizes) for gpu in gpus), PoolSizes.uniform(MAX_BLOCKS))
        sizes = largest if largest.num_blocks else PoolSizes.uniform(1)
    for gpu in gpus:
        if not fits(gpu, sizes):
            pools = _gib(pool_bytes(gpu.layouts, sizes, options.block_size))
            raise ConfigError(
                f"too little memory on {gpu.where}: gpu_memory_utilization={options.gpu_memory_utilization:g} "
                f"leaves {_gib(gpu.available_bytes)} beside the weights, but the largest step and the graphs need "
                f"{_gib(gpu.working_bytes)} and the KV pools {pools}; raise it, lower "
                f"max_num_batched_tokens, max_num_seqs or kv_cache_memory_bytes, or set enforce_eager"
            )
    return sizes


def step_limits(config: EngineConfig, device: str) -> StepLimits:
    options = config.options
    draft_spec = config.draft_spec
    return StepLimits(
        num_tokens=options.max_num_batched_tokens or _DEFAULT_STEP_TOKENS[device],
        num_sequences=options.max_num_seqs,
        draft_tokens=draft_spec.max_tokens if draft_spec else 0,
        shares_states=draft_spec is not None and draft_spec.reads_states,
    )


def _runs_ahead(device: str) -> bool:
    """A CPU's step is so long that the host's share is not worth a wasted row after a stop, or a later admission."""
    setting = os.environ.get("OUTRIDER_RUN_AHEAD") or ("0" if device == "cpu" else "1")
    if setting not in ("0", "1"):
        raise ConfigError(f"OUTRIDER_RUN_AHEAD={setting!r} is not 0 or 1")
    return setting == "1"


def scheduler_config(
    config: EngineConfig, sizes: PoolSizes, device: str, draft_has_device: bool = False
) -> SchedulerConfig:
    """Returns the scheduler's settings. A default max_model_len is lowered to what the pool holds."""
    options = config.options
    num_blocks = sizes.num_blocks
    max_model_len = config.target.max_model_len
    budgeted = _layouts(config, options.tensor_parallel_size if device == "cpu" else 1)
    state_bytes = sum(layout.state_bytes for layout in budgeted)
    layout = config.target.cache_layout(options.tensor_parallel_size)
    if (capacity := num_blocks * options.block_size) < max_model_len:
        if options.max_model_len is not None or capacity < 2:
            beside = f"beside one sequence's recurrent state of {_gib(state_bytes)}, " if state_bytes else ""
            raise ConfigError(
                f"too little KV memory: {beside}{num_blocks} blocks hold {capacity} tokens, but max_model_len is "
                f"{max_model_len}; lower it, or raise kv_cache_memory_bytes or num_gpu_blocks_override"
            )
        may_get_more = layout.is_hybrid and options.num_gpu_blocks_override is None and capacity > TYPICAL_TOKENS
        logger.warning(
            "max_model_len is %d, what the KV pool holds, instead of the model's %d%s",
            capacity,
            max_model_len,
            ". Set it to get more, at the cost of fewer sequences at once" if may_get_more else "",
        )
        max_model_len = capacity
    # If a long queue could take every slot, no snapshot would last, and no prompt would get a prefix hit.
    kept_slots = sizes.num_states // _STATES_PER_KEPT_SLOT if options.enable_prefix_caching else 0
    max_num_seqs = options.max_num_seqs
    if layout.state_bytes and sizes.num_states - kept_slots < max_num_seqs:
        max_num_seqs = sizes.num_states - kept_slots
        logger.warning(
            "At most %d of max_num_seqs=%d sequences can run at once, since each has a recurrent state of %s",
            max_num_seqs,
            options.max_num_seqs,
            _gib(state_bytes),
        )
    return SchedulerConfig(
        num_blocks=num_blocks,
        block_size=options.block_size,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=step_limits(config, device).num_tokens,
        enable_prefix_caching=options.enable_prefix_caching,
        max_loras=config.target.max_loras,
        speculation=options.speculation,
        draft_spec=config.draft_spec,
        draft_has_device=draft_has_device,
        layout=layout,
        draft_layout=config.draft.cache_layout() if config.draft else CacheLayout(),
        num_window_blocks=sizes.num_window_blocks,
        num_states=sizes.num_states,
        runs_ahead=_runs_ahead(device),
    )
