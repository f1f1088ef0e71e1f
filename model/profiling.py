"""The dummy steps that a GPU worker runs at its start, to measure its peak memory and to capture its CUDA graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from ..core.cache_layout import PoolSizes
from ..core.config import AnyDraftConfig, StepLimits
from ..core.messages import (
    Chunk,
    DraftBatch,
    DraftItem,
    Sampling,
    SamplingMetadata,
    StateRows,
    StepTag,
    VerifyBatch,
    VerifyItem,
)
from ..core.model_spec import ModelSpec, Role
from . import host
from .adapters.weights import Adapter, Floats, LoraMatrices
from .draft_runner import DraftRunner
from .graphs import SIZES
from .layout import Layout
from .step_sampler import LOGIT_ROWS
from .target_runner import TargetRunner

_TAG = StepTag(-1, 0)
# Top-p and log-probabilities make the sampler use the most memory.
_COSTLIEST_SAMPLING = SamplingMetadata(Sampling(temperature=1.0, top_p=0.9, logprobs=1), 0, 0)
_GREEDY_SAMPLING = SamplingMetadata(Sampling(), 0, 0)
# Only the largest graph's working memory is measured, since the others share it. This allowance covers their nodes,
# inputs and outputs.
OTHER_GRAPHS_BYTES = 2**29


def _chunks(num_tokens: int, num_sequences: int, longest: int, block_size: int) -> list[Chunk]:
    """Splits the tokens into chunks of nearly equal length. All of them write into the pools' first blocks and slot."""
    count = max(min(num_sequences, num_tokens), -(-num_tokens // longest))
    lengths = [(num_tokens + index) // count for index in range(count)]
    return [Chunk((0,) * length, 0, tuple(range(-(-longest // block_size)))) for length in lengths]


def _verify(
    runner: TargetRunner,
    num_tokens: int,
    longest: int,
    limits: StepLimits,
    slot: int | None = None,
    metadata: SamplingMetadata = _COSTLIEST_SAMPLING,
) -> None:
    chunks = _chunks(num_tokens, limits.num_sequences, longest, runner.decoder.config.block_size)
    items = [
        VerifyItem(chunk, min(len(chunk.token_ids) - 1, LOGIT_ROWS // len(chunks)), metadata, slot,
                   shares_states=limits.shares_states)
        for chunk in chunks
    ]  # fmt: skip
    runner.verify(VerifyBatch(_TAG, tuple(items)))


def _working_bytes(
    runner: TargetRunner | DraftRunner, num_blocks: int, num_tokens: int, step: Callable[[int], object]
) -> int:
    """Returns the memory that `step(num_tokens)` and the graphs need, apart from the weights and the KV pool."""
    has_graphs = runner.graphs.holds(1)
    runner.allocate_cache(PoolSizes(num_blocks, num_blocks, num_states=1))
    # A graph keeps its memory, so the largest is captured first, and the eager step's peak is measured on top of it.
    sizes = sorted({min(SIZES[-1], num_tokens), num_tokens}) if has_graphs else [num_tokens]
    peak = host.peak_gpu_bytes(lambda: [step(size) for size in sizes])
    runner.allocate_cache(PoolSizes.uniform(0))
    return peak + OTHER_GRAPHS_BYTES * has_graphs


def target_working_bytes(runner: TargetRunner, limits: StepLimits) -> int:
    config = runner.decoder.config
    longest = min(config.max_model_len, limits.num_tokens)
    num_blocks = -(-longest // config.block_size)
    step = partial(_verify, runner, longest=longest, limits=limits)
    runner.decoder.working_bytes = _working_bytes(runner, num_blocks, limits.num_tokens, step)
    return runner.decoder.working_bytes


def _block_rows(config: AnyDraftConfig) -> int:
    """Returns the positions that a block drafter fills after its chunk, or 0 for any other drafter."""
    return config.spec.num_lookahead and config.spec.num_lookahead + 1


def _draft_sizes(config: AnyDraftConfig, limits: StepLimits) -> tuple[int, int, int]:
    """Returns the length of the draft's longest chunk, its block size, and the tokens of its largest step."""
    if not config.spec.has_cache:  # It then reads only the newest token of each sequence.
        return 1, 1, min(limits.num_tokens, limits.num_sequences)
    longest = config.spec.max_model_len - _block_rows(config)
    return min(longest, limits.num_tokens), config.block_size, limits.num_tokens


def _propose(
    runner: DraftRunner,
    num_tokens: int,
    longest: int,
    block_size: int,
    limits: StepLimits,
    metadata: SamplingMetadata = _COSTLIEST_SAMPLING,
) -> None:
    states = np.zeros((longest, runner.config.state_width), np.float32)

    def item(chunk: Chunk) -> DraftItem:
        length = len(chunk.token_ids)
        count = min(limits.draft_tokens, longest + 1 - length) if runner.config.spec.has_cache else limits.draft_tokens
        chunk = chunk.replace(block_table=chunk.block_table + (0,) * _block_rows(runner.config))
        return DraftItem(chunk, count, (StateRows(states, range(length)),) if states.size else (), metadata)

    chunks = _chunks(num_tokens, limits.num_sequences, longest, block_size)
    runner.propose(DraftBatch(_TAG, tuple(map(item, chunks))))


def draft_working_bytes(runner: DraftRunner, limits: StepLimits) -> int:
    longest, block_size, num_tokens = _draft_sizes(runner.config, limits)
    step = partial(_propose, runner, longest=longest, block_size=block_size, limits=limits)
    return _working_bytes(runner, -(-longest // block_size), num_tokens, step)


def _graph_sizes(num_tokens: int) -> list[int]:
    """Returns the sizes to capture. The largest comes first, so that the smaller graphs can reuse its memory."""
    return sorted({min(size, num_tokens) for size in SIZES}, reverse=True)


def capture_draft_graphs(runner: DraftRunner, pools: PoolSizes, limits: StepLimits) -> None:
    """Captures every graph that a call within the limits can need."""
    if not runner.graphs.holds(1):
        return
    longest, block_size, num_tokens = _draft_sizes(runner.config, limits)
    limits = replace(limits, draft_tokens=min(limits.draft_tokens, runner.model.num_stages))
    sizes = _graph_sizes(num_tokens)
    if block_rows := _block_rows(runner.config):  # These numbers of sequences fill each size of graph with blocks.
        sizes += [size // block_rows for size in reversed(SIZES) if 0 < size // block_rows <= num_tokens]
    num_blocks = pools.num_window_blocks if runner.graphs.layout.window else pools.num_blocks
    with runner.graphs.pinning(sizes[0]):
        # The sampler has one graph with top-k and top-p, and one without.
        for metadata, size in product((_COSTLIEST_SAMPLING, _GREEDY_SAMPLING), sizes):
            _propose(runner, size, min(longest, num_blocks * block_size), block_size, limits, metadata)


def usual_modules(spec: ModelSpec) -> list[str]:
    """Returns the modules of PEFT's "all-linear". Experts are left out, since adapters mostly leave them alone."""
    projections = Layout(spec).projections().items()
    return [
        name for name, module in projections if module.expert is None and module.role not in (Role.HEAD, Role.ROUTER)
    ]


def _usual_adapter(spec: ModelSpec) -> Adapter:
    def zeros(*shape: int) -> Floats:
        return np.zeros(shape, np.float32)

    projections = Layout(spec).projections()
    modules = {}
    for name in usual_modules(spec):
        out_features, in_features = projections[name].shape
        modules[name] = LoraMatrices(zeros(1, in_features), zeros(out_features, 1), 1.0)
    return Adapter(modules, digest="")


def capture_target_graphs(runner: TargetRunner, limits: StepLimits) -> None:
    """Captures the graphs for the base model and for `usual_modules`. Other adapters get theirs on first use."""
    if not runner.graphs.holds(1):
        return
    decoder = runner.decoder
    sizes = _graph_sizes(limits.num_tokens)
    slots: list[int | None] = [None]
    if decoder.config.max_loras:
        # The scheduler loads an adapter into a slot before it uses that slot, so no request sees this dummy.
        decoder.load_adapter(0, _usual_adapter(decoder.config.spec))
        decoder.cover_with(0)
        slots.insert(0, 0)
    with runner.graphs.pinning(sizes[0]):
        for size, slot in product(sizes, slots):
            _verify(runner, size, 1, limits, slot)
    if decoder.group.size > 1:  # This compiles the argmax over one rank's share of the vocabulary.
        _verify(runner, 1, 1, limits, metadata=_GREEDY_SAMPLING)
