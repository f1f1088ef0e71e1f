"""Times a few synthetic steps at start, as the first data of the cost model.

Traffic alone may never show what a small step costs, or tell a draft's passes from its rows. The steps write into
blocks and a state slot that no sequence holds yet.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import numpy as np

from ...core.config import SchedulerConfig
from ...core.messages import (
    SHARED_DRAFT,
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
from .cost_model import BlockDraftCost, CostModel, DraftCost, Size

_TAG = StepTag(-1, 0)
_GREEDY = SamplingMetadata(Sampling(), 0, 0)
# In both lists, the first call only warms the worker up.
_ROW_COUNTS = (1, 1, 8, 64, 512)
_DRAFT_CALLS = ((1, 1), (1, 1), (1, 3), (16, 1))  # Each is (sequences, passes).
_READ_ROWS = 32
_CLEARLY_SLOWER = 1.3  # A step this much slower than one row shows what rows cost, so no larger one is run.

_Reply = TypeVar("_Reply", DraftReply, VerifyReply)


async def _time(call: Callable[[], Awaitable[_Reply]], clock: Callable[[], float]) -> tuple[_Reply, float]:
    started = clock()
    reply = await call()
    return await _time(call, clock) if reply.has_captured else (reply, clock() - started)


async def calibrate(
    costs: CostModel, config: SchedulerConfig, target: Target, draft: Draft | None, clock: Callable[[], float]
) -> None:
    costs.target.layout = config.layout
    if config.speculation.method == "none" or not config.speculation.adaptive:
        return
    drafter = config.draft_spec
    num_blocks = _num_blocks(config)
    table = tuple(range(num_blocks))
    longest = min(config.max_model_len, config.max_num_batched_tokens, num_blocks * config.block_size)
    shares_states = drafter is not None and drafter.reads_states

    samples: list[tuple[Size, float]] = []
    for num_rows in _ROW_COUNTS:
        item = VerifyItem(Chunk((0,) * min(num_rows, longest), 0, table), metadata=_GREEDY, shares_states=shares_states)
        batch = VerifyBatch(_TAG, (item,))
        verified, seconds = await _time(partial(target.verify, batch), clock)
        samples.append((costs.target.size(batch), seconds))
        if len(samples) > 2 and samples[-1][1] > _CLEARLY_SLOWER * samples[1][1]:
            break
    costs.target.start_from(samples[1:])
    if draft is not None and drafter is not None:
        await _calibrate_draft(costs, config, draft, SHARED_DRAFT, verified.states, clock)


async def calibrate_first_draft(
    costs: CostModel, config: SchedulerConfig, draft: Draft, digest: str, state_width: int, clock: Callable[[], float]
) -> None:
    """Times the own draft that has set up the draft's pool, before any sequence has blocks in that."""
    if config.speculation.adaptive:
        await _calibrate_draft(costs, config, draft, digest, np.zeros((1, state_width), np.float32), clock)


def _num_blocks(config: SchedulerConfig) -> int:
    return min(config.num_blocks, config.pool_sizes.num_window_blocks, -(-max(_ROW_COUNTS) // config.block_size))


async def _calibrate_draft(
    costs: CostModel, config: SchedulerConfig, draft: Draft, draft_id: str, states: object, clock: Callable[[], float]
) -> None:
    drafter = config.draft_spec
    assert drafter is not None
    num_blocks = _num_blocks(config)
    table = tuple(range(num_blocks))
    costs.draft = BlockDraftCost() if drafter.num_lookahead else DraftCost()
    costs.draft.tokens_per_pass = drafter.tokens_per_pass
    samples: list[tuple[Size, float]] = []
    rows = (StateRows(states, range(1)),) if drafter.reads_states else ()
    longest_draft = min(drafter.max_model_len, config.max_model_len, num_blocks * config.block_size)
    calls = []
    for num_sequences, num_passes in _DRAFT_CALLS:
        count = min(num_passes * drafter.tokens_per_pass, drafter.max_tokens, longest_draft)
        item = DraftItem(Chunk((0,), 0, table), count, rows, _GREEDY, draft_id=draft_id)
        calls.append(DraftBatch(_TAG, (item,) * num_sequences))
    if drafter.num_lookahead:  # A call that only reads tells the price of a prompt's rows from that of the blocks.
        length = min(_READ_ROWS, longest_draft)
        item = DraftItem(Chunk((0,) * length, 0, table), states=rows * length, draft_id=draft_id)
        calls.append(DraftBatch(_TAG, (item,)))
    for call in calls:
        drafted, seconds = await _time(partial(draft.propose, call), clock)
        samples.append((costs.draft.size(call, drafted), seconds))
    costs.draft.start_from(samples[1:])
