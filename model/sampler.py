"""Chooses tokens: the argmax of the processed logits over the temperature, plus the shared noise.

Draft and target both choose this way, so a guess is right exactly when it equals the target's token. Probabilities are
summed as integers, which gives the same total in any order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.messages import Draw, Sampling, TokenLogprobs
from .kernels.noise import noise_key
from .kernels.operands import Choice
from .kernels.reference import Kernels

_UNIT = 2.0**40  # the likeliest token's weight; the sum over a vocabulary of millions still fits int64
_NUCLEUS_GUESS = 256


def _weights(logits: Tensor, peak: Tensor) -> Tensor:
    return ((logits - peak).exp() * _UNIT).long()


def _restrict(row: Tensor, draw: Draw) -> None:
    sampling, output = draw.sampling, draw.output_ids
    if sampling.allowed_token_ids:
        allowed = torch.tensor(sampling.allowed_token_ids, device=row.device)
        kept = row[allowed]
        row.fill_(-torch.inf)[allowed] = kept
    banned = [word[-1] for word in sampling.bad_words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
    if draw.output_position < sampling.min_tokens:
        banned += sampling.held_token_ids
    if banned:
        row[torch.tensor(banned, device=row.device)] = -torch.inf


def _bias(row: Tensor, draw: Draw) -> None:
    sampling = draw.sampling
    if sampling.logit_bias:
        token_ids, biases = zip(*sampling.logit_bias, strict=True)
        row[torch.tensor(token_ids, device=row.device)] += row.new_tensor(biases)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(list({*draw.prompt_ids, *draw.output_ids}), device=row.device)
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if draw.output_ids and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = torch.tensor(draw.output_ids, device=row.device).unique(return_counts=True)
        row[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty


def _truncate(row: Tensor, sampling: Sampling) -> None:
    """Each cut is a threshold, so tokens that tie stay or go together."""
    peak = row.max()
    if not peak.isfinite():
        return
    if sampling.min_p:
        row.masked_fill_((row - peak).exp() < sampling.min_p, -torch.inf)
    if 0 < sampling.top_k < len(row):
        row.masked_fill_(row < row.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        needed = sampling.top_p * int(_weights(row, peak).sum())
        for count in (min(_NUCLEUS_GUESS, len(row)), len(row)):  # sort everything only if the few will not do
            best = row.topk(count).values
            num_short = int((_weights(best, peak).cumsum(0).double() < needed).sum())
            if num_short < count:
                row.masked_fill_(row < best[num_short], -torch.inf)
                return


def choose(logits: Tensor, draws: Sequence[Draw], kernels: Kernels) -> list[Choice]:
    """One token for each row. It overwrites the logits."""
    keys: list[tuple[int, int] | None] = []
    for row, draw in zip(logits, draws, strict=True):
        sampling = draw.sampling
        _restrict(row, draw)
        _bias(row, draw)
        if sampling.temperature:
            row /= sampling.temperature
            _truncate(row, sampling)
        keys.append(noise_key(sampling.seed, draw.sample_index, draw.output_position) if sampling.temperature else None)
    return kernels.choose(logits, keys)


def token_logprobs(logits: Tensor, token_id: int, num_top: int) -> TokenLogprobs:
    """From one row of raw logits. A negative num_top asks for the whole vocabulary."""
    peak = logits.max()
    logprobs = logits - peak - (_weights(logits, peak).sum().double() / _UNIT).log().float()
    top = logprobs.topk(len(logits) if num_top < 0 else min(num_top, len(logits)))
    rank = int((logprobs > logprobs[token_id]).sum()) + 1
    return TokenLogprobs(float(logprobs[token_id]), rank, tuple(top.indices.tolist()), tuple(top.values.tolist()))
