"""The Triton back end's cuts, masks and argmax over a part of the vocabulary."""

import pytest

from support import sampler_cases

SLOW_SHAPES = [pytest.param(*shape, marks=pytest.mark.slow) for shape in ((60, 250), (12, 9000))]


@pytest.mark.parametrize(("num_rows", "width"), [(2, 1), (12, 200), (3, 4500), *SLOW_SHAPES])
def test_the_cuts_keep_the_tokens_that_sorting_keeps(kernels, num_rows, width):
    sampler_cases.check_cuts(kernels, *sampler_cases.random_rows(width, num_rows, width))


def test_a_row_without_a_finite_maximum_gives_no_token_after_its_cuts(kernels):
    sampler_cases.check_rows_without_a_finite_maximum(kernels, 4100)


def test_a_mask_bans_tokens_in_its_own_row(kernels):
    sampler_cases.check_masks(kernels, 4101)


def test_a_shard_gives_its_winner_with_the_exact_noise(kernels):
    sampler_cases.check_shard(kernels, 2100)
