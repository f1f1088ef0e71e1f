"""Made-up steps at a GPU worker's start: the largest, to see what memory they take, and one for each graph."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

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
from ..core.model_spec import HEAD, ModelSpec
from . import host
from .adapters.weights import Adapter, Floats, LoraMatrices
from .draft_runner import DraftRunner
from .graphs import SIZES
from .target_runner import LOGIT_ROWS, TargetRunner

_TAG = StepTag(-1, 0)
_DEAREST_DRAW = SamplingMetadata(Sampling(temperature=1.0, top_p=0.9, logprobs=1), 0, 0)
_GREEDY_DRAW = SamplingMetadata(Sampling(), 0, 0)
# The largest graph's working memory is measured, and the others share it. This is for their nodes, inputs and outputs.
OTHER_GRAPHS_BYTES = 2**29


def _chunks(num_tokens: int, num_sequences: int, longest: int, block_size: int) -> list[Chunk]:
    """They all write into the pool's first blocks."""
    count = max(min(num_sequences, num_tokens), -(-num_tokens // longest))
    lengths = [(num_tokens + index) // count for index in range(count)]
    return [Chunk((0,) * length, 0, tuple(range(-(-longest // block_size)))) for length in lengths]


def _verify(runner: TargetRunner, num_tokens: int, longest: int, limits: StepLimits, slot: int | None = None) -> None:
    chunks = _chunks(num_tokens, limits.num_sequences, longest, runner.decoder.config.block_size)
    items = [
        VerifyItem(chunk, min(len(chunk.token_ids) - 1, LOGIT_ROWS // len(chunks)), _DEAREST_DRAW, slot,
                   shares_states=limits.shares_states)
        for chunk in chunks
    ]  # fmt: skip
    runner.verify(VerifyBatch(_TAG, tuple(items)))


def _working_bytes(
    runner: TargetRunner | DraftRunner, num_blocks: int, num_tokens: int, step: Callable[[int], object]
) -> int:
    has_graphs = runner.graphs.holds(1)
    runner.allocate_cache(num_blocks)
    # A graph keeps its memory, so it goes first, and the eager step comes on top of it.
    sizes = sorted({min(SIZES[-1], num_tokens), num_tokens}) if has_graphs else [num_tokens]
    peak = host.peak_gpu_bytes(lambda: [step(size) for size in sizes])
    runner.allocate_cache(0)
    return peak + OTHER_GRAPHS_BYTES * has_graphs


def target_working_bytes(runner: TargetRunner, limits: StepLimits) -> int:
    config = runner.decoder.config
    longest = min(config.max_model_len, limits.num_tokens)
    num_blocks = -(-longest // config.block_size)
    return _working_bytes(runner, num_blocks, limits.num_tokens, lambda size: _verify(runner, size, longest, limits))


def _draft_sizes(config: AnyDraftConfig, limits: StepLimits) -> tuple[int, int, int]:
    """Its longest chunk, its blocks' size and its largest step."""
    if not config.spec.has_cache:  # it reads one token of each sequence
        return 1, 1, min(limits.num_tokens, limits.num_sequences)
    return min(config.spec.max_model_len, limits.num_tokens), config.block_size, limits.num_tokens


def _propose(
    runner: DraftRunner,
    num_tokens: int,
    longest: int,
    block_size: int,
    limits: StepLimits,
    metadata: SamplingMetadata = _DEAREST_DRAW,
) -> None:
    states = np.zeros((longest, runner.config.state_width), np.float32)

    def item(chunk: Chunk) -> DraftItem:
        length = len(chunk.token_ids)
        count = min(limits.draft_tokens, longest + 1 - length) if runner.config.spec.has_cache else limits.draft_tokens
        return DraftItem(chunk, count, (StateRows(states, range(length)),) if states.size else (), metadata)

    runner.propose(DraftBatch(_TAG, tuple(map(item, _chunks(num_tokens, limits.num_sequences, longest, block_size)))))


def draft_working_bytes(runner: DraftRunner, limits: StepLimits) -> int:
    longest, block_size, num_tokens = _draft_sizes(runner.config, limits)
    step = partial(_propose, runner, longest=longest, block_size=block_size, limits=limits)
    return _working_bytes(runner, -(-longest // block_size), num_tokens, step)


def _graph_sizes(num_tokens: int) -> list[int]:
    """The largest comes first: smaller graphs can then use its memory, but it could not use theirs."""
    return sorted({min(size, num_tokens) for size in SIZES}, reverse=True)


def capture_draft_graphs(runner: DraftRunner, num_blocks: int, limits: StepLimits) -> None:
    """Captures every graph that a call within the limits can need."""
    if not runner.graphs.holds(1):
        return
    longest, block_size, num_tokens = _draft_sizes(runner.config, limits)
    limits = replace(limits, draft_tokens=min(limits.draft_tokens, runner.model.num_stages))
    sizes = _graph_sizes(num_tokens)
    with runner.graphs.pinning(sizes[0]):
        for metadata, size in product(
            (_DEAREST_DRAW, _GREEDY_DRAW), sizes
        ):  # the sampler has graphs with cuts and without
            _propose(runner, size, min(longest, num_blocks * block_size), block_size, limits, metadata)


def usual_modules(spec: ModelSpec) -> list[str]:
    """What PEFT's "all-linear" adapts in a dense model. Adapters on a model with experts mostly leave those alone."""
    return [name for name in spec.projections() if name != HEAD and (not spec.num_experts or ".self_attn." in name)]


def _usual_adapter(spec: ModelSpec) -> Adapter:
    def zeros(*shape: int) -> Floats:
        return np.zeros(shape, np.float32)

    projections = spec.projections()
    modules = {
        name: LoraMatrices(zeros(1, projections[name].in_features), zeros(projections[name].out_features, 1), 1.0)
        for name in usual_modules(spec)
    }
    return Adapter(modules, digest="")


def capture_target_graphs(runner: TargetRunner, limits: StepLimits) -> None:
    """Captures the base model's graphs and the usual adapter's. Other sets of modules get theirs when they are used."""
    if not runner.graphs.holds(1):
        return
    decoder, sizes = runner.decoder, _graph_sizes(limits.num_tokens)
    slots: list[int | None] = [None]
    if decoder.config.max_loras:
        # The scheduler uses no slot before it has loaded an adapter into it, so this one is never seen again.
        decoder.load_adapter(0, _usual_adapter(decoder.config.spec))
        decoder.cover_with(0)
        slots.insert(0, 0)
    with runner.graphs.pinning(sizes[0]):
        for size, slot in product(sizes, slots):
            _verify(runner, size, 1, limits, slot)
