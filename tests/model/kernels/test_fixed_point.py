"""The matmul in 16-bit integers, which serves bf16 weights on a processor without bf16 products."""

import pytest
import torch

from outrider.model.kernels.select import open_native, runnable_native_back_ends


@pytest.fixture(scope="module")
def fixed(kernels):
    if kernels.name not in ("avx2", "avx512_vnni"):
        pytest.skip(f"{kernels.name} does not multiply in fixed point")
    return kernels


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def row_errors(y, x, matrix):
    exact = x.double() @ matrix.double().T
    return (y - exact).norm(dim=1) / exact.norm(dim=1)


@pytest.mark.parametrize("depth", [576, 2048, 8192])
@pytest.mark.parametrize("outlier", [1, 30, 3000])
def test_the_error_is_far_below_that_of_rounding_the_inputs_to_bfloat16(fixed, depth, outlier):
    x = normal(16, depth)
    x[:, 5::300] *= outlier
    matrix = (normal(256, depth) * (normal(256, depth + 1)[:, 1:] / 2).exp()).bfloat16()  # These have heavy tails.
    error = row_errors(fixed.linear(x, fixed.pack(matrix)), x, matrix)
    rounded = row_errors(x.bfloat16().double() @ matrix.double().T, x, matrix)
    assert error.mean() < rounded.mean() / 5


@pytest.mark.parametrize(("outlier", "bound"), [(400, 0.002), (4000, 0.015)])
def test_an_outlier_without_weights_costs_precision_in_proportion_to_its_size(fixed, outlier, bound):
    x = normal(16, 2048)
    x[:, 5] = outlier
    matrix = normal(256, 2048).bfloat16()
    matrix[:, 5] = 0
    assert row_errors(fixed.linear(x, fixed.pack(matrix)), x, matrix).mean() < bound


def test_nearly_every_weight_keeps_its_exact_value(fixed):
    matrix = (normal(64, 2048) * 10 ** torch.linspace(-20, 20, 64)[:, None]).bfloat16()
    stored = fixed.embed(torch.arange(64), fixed.pack(matrix))
    assert (stored == matrix).float().mean() > 0.95
    assert ((stored - matrix.float()).abs() <= matrix.float().abs().amax(1, keepdim=True) / 2**13).all()


@pytest.mark.parametrize("num_rows", [1, 13])
def test_no_sum_overflows_where_the_inputs_equal_the_weights(fixed, num_rows):
    """Each row has its norm in another number of places, and each scale lies somewhere else between two powers of 2."""
    lengths = torch.tensor([1, 2, 3, 4, 5, 64, 255, 256, 512]).repeat_interleave(128)
    sizes = 1 + torch.arange(len(lengths)) % 128 / 128
    matrix = ((torch.arange(512) < lengths[:, None]) * sizes[:, None]).bfloat16()
    weight = fixed.pack(matrix)
    for x in matrix[::128].float():
        x = torch.stack([x, -x] * 7)[:num_rows]
        torch.testing.assert_close(fixed.linear(x, weight), x @ matrix.float().T, atol=0, rtol=5e-4)


def test_inputs_of_any_size_keep_their_precision(fixed):
    x = normal(7, 300) * torch.tensor([1e-28, 1e-20, 1e-8, 1, 1e8, 1e20, 1e30])[:, None]
    matrix = normal(64, 300).bfloat16()
    weight = fixed.pack(matrix)
    assert (row_errors(fixed.linear(x, weight), x, matrix) < 4e-4).all()
    assert not fixed.linear(torch.zeros(1, 300), weight).any()
    assert not fixed.linear(x[:4], fixed.pack(torch.zeros_like(matrix))).any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("at", [0, 300, 600])
def test_a_value_that_is_not_finite_spoils_its_own_row_or_output_alone(fixed, bad, at):
    x, matrix = normal(3, 601), normal(5, 601).bfloat16()
    x[1, at] = matrix[2, at] = bad
    is_spoilt = (torch.arange(3)[:, None] == 1) | (torch.arange(5) == 2)
    assert torch.equal(fixed.linear(x, fixed.pack(matrix)).isnan(), is_spoilt)


def test_the_vector_width_changes_no_bit(fixed):
    if fixed.name == "avx2" or "avx2" not in runnable_native_back_ends():
        pytest.skip("there is no other back end to compare with")
    narrow = open_native("avx2", 1)
    x, matrix = normal(20, 1100), normal(150, 1100).bfloat16()
    assert torch.equal(fixed.linear(x, fixed.pack(matrix)), narrow.linear(x, narrow.pack(matrix)))
