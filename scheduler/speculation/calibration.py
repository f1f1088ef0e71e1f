"""Times a few made-up steps at start.

Traffic alone may never show what a small step costs, or tell a draft's passes from its rows. The steps write into
blocks that no sequence holds yet.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from ...core.config import SchedulerConfig
from ...core.messages import (
    Chunk,
    DraftBatch,
    DraftItem,
    DraftReply,
    Sampling,
    SamplingMetadata,
    StateRows,
    StepTag,
    VerifyBatch,
    VerifyItem,
    VerifyReply,
)
from ..workers import Draft, Target
from .costs import Costs, Size

_TAG, _DRAW = StepTag(-1, 0), SamplingMetadata(Sampling(), 0, 0)
_ROW_COUNTS = (1, 1, 8, 64, 512)  # the first only warms the worker up
_DRAFT_CALLS = ((1, 1), (1, 1), (1, 3), (16, 1))  # sequences and tokens; likewise
_CLEARLY_SLOWER = 1.3

_Reply = TypeVar("_Reply", DraftReply, VerifyReply)


async def _time(call: Callable[[], Awaitable[_Reply]], clock: Callable[[], float]) -> tuple[_Reply, float]:
    started = clock()
    reply = await call()
    return await _time(call, clock) if reply.has_captured else (reply, clock() - started)


async def calibrate(
    costs: Costs, config: SchedulerConfig, target: Target, draft: Draft | None, clock: Callable[[], float]
) -> None:
    if config.speculation.method == "none" or not config.speculation.adaptive:
        return
    drafter, longest = config.draft_spec, min(config.max_model_len, config.max_num_batched_tokens)
    table = tuple(range(min(config.num_blocks, -(-max(_ROW_COUNTS) // config.block_size))))
    shares_states = drafter is not None and drafter.reads_states

    samples: list[tuple[Size, float]] = []
    for num_rows in _ROW_COUNTS:
        item = VerifyItem(Chunk((0,) * min(num_rows, longest), 0, table), metadata=_DRAW, shares_states=shares_states)
        batch = VerifyBatch(_TAG, (item,))
        verified, seconds = await _time(partial(target.verify, batch), clock)
        samples.append((costs.target.size(batch), seconds))
        if len(samples) > 2 and samples[-1][1] > _CLEARLY_SLOWER * samples[1][1]:
            break
    costs.target.start_from(samples[1:])
    if draft is None or drafter is None:
        return

    samples, rows = [], (StateRows(verified.states, range(1)),) if shares_states else ()
    for num_sequences, num_tokens in _DRAFT_CALLS:
        count = min(num_tokens, drafter.max_tokens, drafter.max_model_len, config.max_model_len)
        call = DraftBatch(_TAG, (DraftItem(Chunk((0,), 0, table), count, rows, _DRAW),) * num_sequences)
        drafted, seconds = await _time(partial(draft.propose, call), clock)
        samples.append((costs.draft.size(call, drafted), seconds))
    costs.draft.start_from(samples[1:])
