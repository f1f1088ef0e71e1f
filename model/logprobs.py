"""Computes log-probabilities and ranks from raw logits. Only a table of the whole vocabulary sorts it."""

import torch
from torch import Tensor

from ..core.messages import TokenLogprobs
from .kernels.operands import UNIT_WEIGHT
from .kernels.reference.sampling import integer_weights


class LogprobTables:
    """The log-probabilities of some rows. Making it only queues work on the device."""

    def __init__(self, logits: Tensor, token_ids: Tensor, listed: int | Tensor) -> None:
        """`listed` is the number of likeliest tokens to list, negative for all of them, or else the ids to list."""
        peak = logits.amax(dim=1, keepdim=True)
        width = logits.shape[1]
        totals = integer_weights(logits, peak).sum(dim=1, keepdim=True)
        logprobs = (logits - peak).sub_((totals.double() / UNIT_WEIGHT).log().float())
        own = logprobs.gather(1, token_ids[:, None])
        if isinstance(listed, int):
            top_logprobs, top_ids = logprobs.topk(width if listed < 0 else min(listed, width))
            ranked = [own]
        else:
            top_ids = listed.expand(len(logits), -1)
            top_logprobs = logprobs.gather(1, top_ids)
            ranked = [own, *top_logprobs.split(1, dim=1)]
        ranks = [(logprobs > column).sum(dim=1, keepdim=True) + 1 for column in ranked]
        # The fields travel in one copy. float64 holds both the ids and the values exactly.
        fields = torch.cat([field.double() for field in (own, top_ids, top_logprobs, *ranks)], dim=1)
        self._fields = fields.to("cpu", non_blocking=True)
        self._num_listed = top_ids.shape[1]

    def read(self, index: int) -> TokenLogprobs:
        """Returns one row's table. The caller must have waited for the device."""
        row = self._fields.numpy()[index].tolist()
        values_at = 1 + self._num_listed
        rank_at = values_at + self._num_listed
        return TokenLogprobs(
            row[0],
            int(row[rank_at]),
            tuple(map(int, row[1:values_at])),
            tuple(row[values_at:rank_at]),
            tuple(map(int, row[rank_at + 1 :])),
        )
