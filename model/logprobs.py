"""Computes log-probabilities, ranks and sampling masks from logits. Only a table of the whole vocabulary sorts it."""

from itertools import count, islice
from math import inf

import torch
from torch import Tensor

from ..core.messages import TokenLogprobs
from .kernels.operands import UNIT_WEIGHT
from .kernels.reference.sampling import integer_weights


def _log_softmax(logits: Tensor) -> Tensor:
    """Sums the probabilities as integers, so that a row's result does not depend on the rows beside it."""
    peak = logits.amax(dim=1, keepdim=True)
    totals = integer_weights(logits, peak).sum(dim=1, keepdim=True)
    return (logits - peak).sub_((totals.double() / UNIT_WEIGHT).log().float())


def _with_lowest_excluded_ids(top_ids: tuple[int, ...], top_values: tuple[float, ...]) -> tuple[int, ...]:
    """Gives the places at minus infinity to the lowest ids. `topk` may break that tie differently in another batch."""
    if not top_values or top_values[-1] != -inf:
        return top_ids
    possible = top_ids[: top_values.index(-inf)]
    taken = set(possible)
    excluded = (token_id for token_id in count() if token_id not in taken)
    return (*possible, *islice(excluded, len(top_ids) - len(possible)))


class LogprobTables:
    """The log-probabilities of some rows. Making it only queues work on the device."""

    def __init__(
        self, logits: Tensor, token_ids: Tensor, listed: int | Tensor, as_logits: bool, with_masks: bool
    ) -> None:
        """`listed` is the number of likeliest tokens to list, negative for all of them, or else the ids to list."""
        width = logits.shape[1]
        values = logits if as_logits else _log_softmax(logits)
        own = values.gather(1, token_ids[:, None])
        if isinstance(listed, int):
            top_values, top_ids = values.topk(width if listed < 0 else min(listed, width))
            ranked = [own]
        else:
            top_ids = listed.expand(len(logits), -1)
            top_values = values.gather(1, top_ids)
            ranked = [own, *top_values.split(1, dim=1)]
        ranks = [(values > column).sum(dim=1, keepdim=True) + 1 for column in ranked]
        # The fields travel in one copy. float64 holds both the ids and the values exactly.
        fields = torch.cat([field.double() for field in (own, top_ids, top_values, *ranks)], dim=1)
        self._fields = fields.to("cpu", non_blocking=True)
        self._num_listed = top_ids.shape[1]
        # Listing the ids on the device would wait for it, because their number differs from row to row.
        self._masks = (logits > -inf).to("cpu", non_blocking=True) if with_masks else None

    def read(self, index: int) -> TokenLogprobs:
        """Returns one row's table. The caller must have waited for the device."""
        row = self._fields.numpy()[index].tolist()
        values_at = 1 + self._num_listed
        rank_at = values_at + self._num_listed
        top_ids = tuple(map(int, row[1:values_at]))
        top_values = tuple(row[values_at:rank_at])
        top_ranks = tuple(map(int, row[rank_at + 1 :]))
        return TokenLogprobs(
            row[0],
            int(row[rank_at]),
            top_ids if top_ranks else _with_lowest_excluded_ids(top_ids, top_values),
            top_values,
            top_ranks,
            () if self._masks is None else tuple(self._masks.numpy()[index].nonzero()[0].tolist()),
        )
