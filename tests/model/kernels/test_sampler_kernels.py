"""The CPU back ends' cuts, masks and argmax over a part of the vocabulary."""

import pytest
import torch

from outrider.model.kernels.reference.sampling import integer_weights
from support import sampler_cases


@pytest.mark.parametrize(("num_rows", "width"), [(10, 1), (150, 37), (150, 1500), (8, 50_003)])
def test_the_cuts_keep_the_tokens_that_sorting_keeps(kernels, num_rows, width):
    sampler_cases.check_cuts(kernels, *sampler_cases.random_rows(width, num_rows, width))


def test_a_cut_that_hangs_on_the_last_bit_of_an_exponential_keeps_them_too(kernels):
    row = 2 * torch.randn(200, generator=torch.Generator().manual_seed(0))
    best = row.sort(descending=True).values
    sums = integer_weights(best, best[0]).cumsum(0).double()
    settings = [(1, 0, 0, top_p) for top_p in (sums[:60] / sums[-1]).tolist()]
    settings += [(1, min_p, 0, 1) for min_p in (best[:60] - best[0]).exp().tolist()]
    sampler_cases.check_cuts(kernels, row.repeat(len(settings), 1), torch.tensor(settings, dtype=torch.float64))


def test_a_row_without_a_finite_maximum_gives_no_token_after_its_cuts(kernels):
    sampler_cases.check_rows_without_a_finite_maximum(kernels, 1030)


@pytest.mark.parametrize("width", [5, 1003])
def test_a_mask_bans_tokens_in_its_own_row(kernels, width):
    sampler_cases.check_masks(kernels, width)


def test_a_shard_gives_its_winner_with_the_exact_noise(kernels):
    sampler_cases.check_shard(kernels, 2100)
