"""The draft's whole loop as one graph. Each token feeds the next pass on the device, and all are read at the end."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from ..core.messages import DraftBatch, Drafted, DraftItem, Sampling
from . import sampler
from .batch import NO_ADAPTERS, Batch
from .drafts.base import DraftModel
from .graphs import Graphs
from .kernels.operands import NO_NOISE, PADDING, Rows
from .kernels.reference import Kernels

_IDLE = (PADDING, *NO_NOISE)


def fits(message: DraftBatch, graphs: Graphs) -> bool:
    """Penalties and the like are worked out on the host from the tokens so far, so they need a pause at each one."""
    draws = [item.draw for item in message.items if item.draw]
    num_rows = sum(len(item.chunk.token_ids) for item in message.items)
    return graphs.holds(num_rows) and bool(draws) and not any(map(sampler.has_edits, draws))


def _schedule(item: DraftItem, num_passes: int) -> list[tuple[int, int, int]]:
    """For each pass, the position of the token that it reads last, and the key of its noise."""
    assert item.draw is not None
    last, count = item.chunk.start + len(item.chunk.token_ids) - 1, min(num_passes, item.max_tokens)
    own = [(last + depth, *(sampler.key_of(item.draw, depth) or NO_NOISE)) for depth in range(count)]
    return own + [_IDLE] * (num_passes - count)


def _loop(
    model: DraftModel,
    kernels: Kernels,
    with_cuts: bool,
    batch: Batch,
    places: Tensor,  # [2, num_chains]: each chain's last row in the batch, and its sequence
    schedules: Tensor,  # [num_chains, num_passes, 3]
    shaping: Tensor,
    states: Tensor | None = None,
) -> list[Tensor]:
    found: list[tuple[Tensor, Tensor]] = []
    for depth, schedule in enumerate(schedules.unbind(1)):
        if depth:
            rows = Rows(schedule[:, 0].contiguous(), places[1], batch.rows.block_tables)
            batch = Batch(found[-1][0].clamp(0, model.vocab_size - 1), rows, NO_ADAPTERS, [])
        hidden = model.forward(batch, states, depth)
        hidden = hidden if depth else hidden[places[0]]
        logits = model.logits(hidden, depth)
        sampler.shape(logits, shaping, with_cuts)
        found.append(kernels.argmax(logits, schedule[:, 1:].contiguous()))
        states = None if states is None else hidden
    return [torch.stack([torch.stack(parts, dim=1) for parts in zip(*found, strict=True)], dim=1)]


def _cut(item: DraftItem, token_ids: Sequence[float], chances: Sequence[float]) -> Drafted:
    kept = list(takewhile(item.is_known, map(int, token_ids[: item.max_tokens])))
    count = next((index + 1 for index, token_id in enumerate(kept) if token_id in item.stop_at), len(kept))
    return Drafted(tuple(kept[:count]), tuple(chances[:count]))


def run(
    message: DraftBatch, batch: Batch, states: Sequence[Tensor], model: DraftModel, kernels: Kernels, graphs: Graphs
) -> tuple[Drafted, ...]:
    """`states` holds the target's, or nothing."""
    chains = {index: item for index, item in enumerate(message.items) if item.draw}
    num_passes, missing = message.expected_passes(), graphs.padded(len(chains)) - len(chains)
    samplings = [item.draw.sampling for item in message.items if item.draw]
    with_cuts = any(map(sampler.has_cuts, samplings))
    [results] = graphs.run(
        ("loop", with_cuts),
        partial(_loop, model, kernels, with_cuts),
        batch,
        kernels.upload([[batch.ends[index] - 1 for index in chains] + [0] * missing, [*chains] + [0] * missing]),
        kernels.upload([_schedule(item, num_passes) for item in chains.values()] + [[_IDLE] * num_passes] * missing),
        sampler.shaping(samplings + [Sampling()] * missing, kernels),
        *states,
    )
    drafts = {index: _cut(chains[index], *own) for index, own in zip(chains, results.tolist(), strict=False)}
    return tuple(drafts.get(index, Drafted()) for index in range(len(message.items)))
