"""Runs the draft's loop on a GPU. Each token feeds the next pass on the device, and all are read at the end.

A pass replays two graphs, one for the layers and one for the head and the sampler. Neither depends on how many passes
a call has, so there are few enough of them to capture at start.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from ..core.messages import DraftBatch, DraftItem, DraftOutput, Sampling
from . import sampler
from .batch import Batch, RowAdapters, continued_tables
from .drafts.base import DraftModel
from .graphs import Graphs
from .kernels.operands import NO_NOISE, PADDING, Rows
from .kernels.reference import Kernels
from .logit_edits import has_edits

_IDLE = (PADDING, *NO_NOISE)


def fits(message: DraftBatch, graphs: Graphs) -> bool:
    """True if the call can run here. Penalties and the like need each token on the host, so they cannot."""
    metadata = [item.metadata for item in message.items if item.metadata]
    num_rows = sum(len(item.chunk.token_ids) for item in message.items)
    return graphs.holds(num_rows) and bool(metadata) and not any(map(has_edits, metadata))


def stage_of(model: DraftModel, depth: int) -> int:
    """Returns the depth that the drafter is told. Passes beyond its last stage repeat that stage."""
    return min(depth, model.num_stages - 1)


def forward(model: DraftModel, graphs: Graphs, depth: int, batch: Batch, *states: Tensor) -> Tensor:
    """Runs the layers of one pass. The result lasts until the next graph is replayed."""
    stage = stage_of(model, depth)

    def layers(batch: Batch, states: Tensor | None = None) -> list[Tensor]:
        return [model.forward(batch, states, stage)]

    [hidden] = graphs.run_batch(("layers", stage), layers, batch, *states)
    return hidden


def _sample(
    model: DraftModel, kernels: Kernels, stage: int, with_cuts: bool, hidden: Tensor, keys: Tensor, shaping: Tensor
) -> list[Tensor]:
    """Returns [num_rows, 2] for each token with its confidence, and the ids that the next pass reads."""
    logits = model.logits(hidden, stage)
    kernels.scale_and_cut(logits, shaping, with_cuts)
    token_ids, confidences = kernels.argmax(logits, keys)
    return [torch.stack([token_ids, confidences], dim=1), token_ids.clamp(0, model.vocab_size - 1)]


def _schedule(item: DraftItem, num_passes: int) -> list[tuple[int, int, int]]:
    """Returns, for each pass, the position of the token that it reads last, and the key of its noise."""
    assert item.metadata is not None
    last, count = item.chunk.start + len(item.chunk.token_ids) - 1, min(num_passes, item.max_tokens)
    own = [(last + depth, *(sampler.key_of(item.metadata, depth) or NO_NOISE)) for depth in range(count)]
    return own + [_IDLE] * (num_passes - count)


def cut(item: DraftItem, token_ids: Sequence[float], confidences: Sequence[float]) -> DraftOutput:
    """Returns the item's guesses up to a stop token, and before any that its vocabulary lacks."""
    kept = list(takewhile(item.is_known, map(int, token_ids[: item.max_tokens])))
    count = next((index + 1 for index, token_id in enumerate(kept) if token_id in item.stop_token_ids), len(kept))
    return DraftOutput(tuple(kept[:count]), tuple(confidences[:count]))


def run(
    message: DraftBatch, batch: Batch, states: Sequence[Tensor], model: DraftModel, kernels: Kernels, graphs: Graphs
) -> tuple[DraftOutput, ...]:
    """Guesses the planned number of tokens for each item. `states` holds the target's hidden states, or is empty."""
    chains = {index: item for index, item in enumerate(message.items) if item.metadata}
    num_passes = message.planned_tokens or max(item.max_tokens for item in chains.values())
    num_rows = graphs.padded(len(chains))
    missing = num_rows - len(chains)
    samplings = [item.metadata.sampling for item in message.items if item.metadata]
    with_cuts = any(map(sampler.has_cuts, samplings))
    shaping = sampler.shaping(samplings + [Sampling()] * missing, kernels)
    last_rows = kernels.upload([batch.ends[index] - 1 for index in chains] + [0] * missing)
    sequences = kernels.upload([*chains] + [0] * missing)
    schedules = [_schedule(item, num_passes) for item in chains.values()] + [[_IDLE] * num_passes] * missing
    no_adapters = RowAdapters(batch.adapters.slots[:num_rows], frozenset())
    tables = continued_tables(batch.rows.block_tables, graphs.layout)

    choices, token_ids = [], batch.token_ids
    for depth, schedule in enumerate(kernels.upload(schedules).unbind(1)):  # Each is [num_rows, 3].
        if depth:
            batch = Batch(token_ids, Rows(schedule[:, 0], sequences, tables), no_adapters, [])
        hidden = forward(model, graphs, depth, batch, *states)
        if depth == 0:
            hidden = hidden[last_rows]
        if states:
            states = [hidden.clone()]
        stage = stage_of(model, depth)
        sample = partial(_sample, model, kernels, stage, with_cuts)
        choice, token_ids = graphs.run(("sampler", stage, with_cuts), sample, hidden, schedule[:, 1:], shaping)
        choices.append(choice.clone())

    results = torch.stack(choices, dim=2).tolist()  # [num_rows, 2, num_passes]
    drafts = {index: cut(chains[index], *own) for index, own in zip(chains, results, strict=False)}
    return tuple(drafts.get(index, DraftOutput()) for index in range(len(message.items)))
