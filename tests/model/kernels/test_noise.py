"""These tests pin the sampling noise, because a change to it changes every seeded text."""

import math

import pytest
import torch
from scipy import stats

from outrider.model.kernels.noise import gumbel, noise_key, uniform

# Each vector has (seed, sample index, output position), a token id, and the hash in plain unsigned 32-bit arithmetic.
VECTORS = [
    ((0, 0, 0), 0, 0x326C302C),
    ((7, 0, 0), 1, 0xA4E77C94),
    ((7, 1, 0), 1, 0xFBB33938),
    ((7, 0, 1), 1, 0x2682829E),
    ((-5, 3, 100000), 151935, 0xFEF05301),
    ((18446744073709551615, 0, 9), 49151, 0xC4F5EA9E),
]


@pytest.mark.parametrize(("counter", "token_id", "word"), VECTORS)
def test_the_noise_matches_its_test_vectors(counter, token_id, word):
    keys = torch.tensor([noise_key(*counter)])
    expected = (word + 0.5) / 2**32
    assert uniform(keys, token_id + 1)[0, token_id].item() == expected
    assert gumbel(keys, token_id + 1)[0, token_id].item() == pytest.approx(-math.log(-math.log(expected)), rel=1e-6)


def test_the_noise_is_uniform_and_independent_along_each_input():
    counters = [(n, 0, 0) for n in range(1, 200)] + [(0, n, 0) for n in range(1, 200)] + [(0, 0, n) for n in range(200)]
    values = uniform(torch.tensor([noise_key(*counter) for counter in counters]), 4096)
    assert stats.kstest(values.flatten(), "uniform").pvalue > 0.001
    for a, b in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
        assert stats.pearsonr(a.flatten(), b.flatten()).pvalue > 0.001
