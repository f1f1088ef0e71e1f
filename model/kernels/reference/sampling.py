"""The kernels that choose tokens. Probabilities are summed as integers, which gives the same total in any order."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import noise
from ..operands import NO_NOISE, NO_TOKEN, UNIT_WEIGHT, Choice
from .base import BaseKernels

_DIGIT_BITS = 11


def integer_weights(scores: Tensor, peak: Tensor) -> Tensor:
    """Returns the softmax's numerators as int64, where the peak gets UNIT_WEIGHT."""
    return ((scores - peak).exp_().mul_(UNIT_WEIGHT)).long()


def _radix_search(scores: Tensor, amounts: Tensor, needed: float) -> Tensor:
    """Returns the highest score for which the amounts of the tokens at or above it add up to `needed`."""
    bits = (scores + 0.0).view(torch.int32).long()  # The sum turns -0.0 into 0.0.
    keys = torch.where(bits < 0, bits + 2**32, 2**31 - 1 - bits)  # A higher score has a lower key.
    above = 0
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digits = (keys >> shift) & (2**_DIGIT_BITS - 1)
        histogram = amounts.new_zeros(2**_DIGIT_BITS).index_add_(0, digits, amounts)
        digit = int(((above + histogram.cumsum(0)).double() < needed).sum())
        above += int(histogram[:digit].sum())
        inside = (digits == digit).nonzero()[:, 0]
        scores, keys, amounts = scores[inside], keys[inside], amounts[inside]
    return scores[0]


def cut_row(row: Tensor, min_p: float, top_k: float, top_p: float) -> None:
    """Applies min-p, top-k and top-p to one row of scores."""
    peak = row.max()
    if not peak.isfinite():
        return
    if min_p:
        row.masked_fill_((row - peak).exp_() < min_p, -torch.inf)
    if 0 < top_k < len(row):
        row.masked_fill_(row < _radix_search(row, torch.ones_like(row, dtype=torch.int64), top_k), -torch.inf)
    if top_p < 1:
        weights = integer_weights(row, peak)
        row.masked_fill_(row < _radix_search(row, weights, top_p * int(weights.sum())), -torch.inf)


class SamplingKernels(BaseKernels):
    """The sampler's kernels, in the order in which they apply. Their scores are [num_rows, vocab_size] float32."""

    def mask_tokens(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Sets the scores that a mask forbids to -inf, in the listed rows.

        masks: [len(rows), ceil(vocab_size / 8)] uint8, with a bit for each allowed token, the lowest first.
        """
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
        for row, mask in zip(rows.tolist(), masks, strict=True):
            scores[row].masked_fill_((mask[:, None] & bits).flatten()[: scores.shape[1]] == 0, -torch.inf)

    def scale_and_cut(self, scores: Tensor, settings: Tensor, with_cuts: bool) -> None:
        """Divides each row by its temperature, and sets the scores that min-p, top-k and then top-p drop to -inf.

        settings: [num_rows, 4] float64, those four in that order. `with_cuts` is False only if no row has a cut.
        Each cut is a threshold, so tokens that tie stay or go together. A row without a finite maximum is not cut.
        """
        for row, (temperature, min_p, top_k, top_p) in zip(scores, settings.tolist(), strict=True):
            if temperature != 1:
                row.div_(temperature)
            if min_p or top_k > 0 or top_p < 1:
                cut_row(row, min_p, top_k, top_p)

    def shard_argmax(self, scores: Tensor, keys: Tensor, first_id: int) -> tuple[Tensor, Tensor, Tensor]:
        """Does what `argmax` does for the part of a vocabulary that starts at `first_id`.

        The third result is each winner's score with its noise, by which the parts compare. A NaN counts as infinity.
        """
        noisy = (keys[:, 0] >= 0).nonzero()[:, 0]
        if len(noisy):
            scores = scores.clone()
            for part in noisy.split(8):  # The noise passes through float64, so only a few rows get it at a time.
                scores[part] += noise.gumbel(keys[part], scores.shape[1], first_id)
        best, columns = scores.max(dim=1)
        token_ids = (first_id + columns).masked_fill(~best.isfinite(), NO_TOKEN)
        return token_ids, 1 / (scores - best[:, None]).exp_().sum(dim=1), best.masked_fill(best.isnan(), torch.inf)

    def argmax(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Does what `choose` does, but leaves the token ids and probabilities on the device. keys: [num_rows, 2]"""
        return self.shard_argmax(scores, keys, 0)[:2]

    def choose(self, scores: Tensor, keys: Sequence[tuple[int, int] | None]) -> list[Choice]:
        """Samples each row's token: the argmax of its scores plus its key's noise. The lowest id wins a tie.

        A row whose key is None gets no noise, which is greedy decoding.
        """
        columns = self.argmax(scores, self.upload([key or NO_NOISE for key in keys]))
        return [Choice(int(token_id), probability) for token_id, probability in torch.stack(columns, 1).tolist()]

    def queue_read(self, token_ids: Tensor) -> Callable[[], list[int]]:
        """Returns a function that waits for all that is queued on the device by now, and then returns the ids.

        Any thread may call it. It does not wait for work that is queued later, as `tolist` would.
        """
        if not token_ids.is_cuda:
            return token_ids.tolist
        copy = token_ids.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(token_ids.device).record_event()

        def read() -> list[int]:
            copied.synchronize()
            return copy.tolist()

        return read
