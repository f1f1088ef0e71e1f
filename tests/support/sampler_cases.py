"""Checks of the sampler's kernels, which every back end must pass, and the sorting statement of the cuts."""

import random

import numpy as np
import torch

from outrider.model.kernels.noise import gumbel, noise_key
from outrider.model.kernels.operands import NO_NOISE, NO_TOKEN


def cut_by_sorting(scores, settings):
    """Returns the scores after their temperature, min-p, top-k and top-p."""
    temperature, min_p, top_k, top_p = settings[:, :, None].unbind(1)
    scores = scores / temperature.float()
    width = scores.shape[1]
    peak = scores.amax(dim=1, keepdim=True)
    scores.masked_fill_((scores - peak).exp() < min_p.float(), -torch.inf)
    best = scores.sort(dim=1, descending=True).values
    floor = best.gather(1, top_k.masked_fill(top_k <= 0, width).clamp(max=width).long() - 1)
    sums = ((best.masked_fill(best < floor, -torch.inf) - peak).exp() * 2.0**40).long().cumsum(1).double()
    num_short = (sums < top_p * sums[:, -1:]).sum(dim=1, keepdim=True).clamp(max=width - 1)
    return scores.masked_fill_(scores < torch.where(top_p < 1, best.gather(1, num_short), floor), -torch.inf)


def random_rows(seed, num_rows, width):
    """Returns scores and settings. The rows are peaked or flat, and have ties, both zeros and banned tokens."""
    choice = random.Random(seed).choice
    scores = torch.randn(num_rows, width, generator=torch.Generator().manual_seed(seed))
    settings = []
    for row in scores:
        row.mul_(choice([0, 1e-6, 0.5, 3, 3, 3, 40, 1e30]))
        if grid := choice([0, 0, 1, 8]):
            row.mul_(grid).round_().div_(grid)
        if offset := choice([0, 0, -50, 1e4]):
            row.add_(offset)
        row[1 : choice([1, 1, width // 2, width - 3])] = -torch.inf
        min_p = choice([0, 0, 0, 0, 1e-35, 1e-4, 0.05, 1])
        top_k = choice([0, 0, 0, -1, 1, 5, 50, width // 2, width - 1, width, 2**31 - 1])
        top_p = choice([1, 1, 1e-9, 0.3, 0.5, 0.9, 0.95, 0.999, 1 - 1e-12])
        settings.append((choice([1, 1, 0.01, 0.7, 2]), min_p, top_k, top_p))
    return scores, torch.tensor(settings, dtype=torch.float64)


def check_cuts(kernels, scores, settings):
    scores = scores.to(kernels.device)
    settings = settings.to(kernels.device)
    expected = cut_by_sorting(scores, settings)
    kernels.scale_and_cut(scores, settings, with_cuts=True)
    assert settings[(scores != expected).any(dim=1)].tolist() == []


def check_rows_without_a_finite_maximum(kernels, width):
    scores = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    scores[0, 5] = torch.nan
    scores[1, -1] = torch.inf
    scores[2] = -torch.inf
    scores = scores.to(kernels.device)
    kernels.scale_and_cut(scores, kernels.upload([(0.5, 0.01, 9, 0.9)] * 4, np.float64), with_cuts=True)
    assert [choice.token_id == NO_TOKEN for choice in kernels.choose(scores, [(1, 2)] * 4)] == [True, True, True, False]


def check_masks(kernels, width):
    allowed = np.random.default_rng(width).random((2, width)) < 0.5
    expected = torch.ones(4, width)
    expected[[3, 1]] = torch.where(torch.from_numpy(allowed), 1.0, -torch.inf)
    scores = torch.ones(4, width, device=kernels.device)
    masks = kernels.upload(np.packbits(allowed, axis=1, bitorder="little"), np.uint8)
    kernels.mask_tokens(scores, kernels.upload([3, 1]), masks)
    assert torch.equal(scores.cpu(), expected)


def check_shard(kernels, width):
    first_id = 1001
    keys = torch.tensor([NO_NOISE, *(noise_key(0, 0, row) for row in range(5))])
    noise = gumbel(keys, first_id + width)[:, first_id:]
    noise[0] = 0
    scores = 3 * torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    scores[3] = scores[3] * 1e-7 - noise[3]  # Every token is within rounding of the winner.
    scores[4] = -torch.inf
    scores[5, 7] = torch.nan
    best, columns = (scores + noise)[:4].max(dim=1)
    token_ids, _, maxima = kernels.shard_argmax(scores.to(kernels.device), keys.to(kernels.device), first_id)
    assert token_ids.tolist() == [*(first_id + columns).tolist(), NO_TOKEN, NO_TOKEN]
    assert maxima.tolist() == [*best.tolist(), -torch.inf, torch.inf]
