"""These tests compare each CPU back end's attention with float64, under the options that Llama does not use."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.attention_cases import CASES, Case, check_attention, check_block_attention, check_fp8_rounding


@pytest.mark.parametrize("name", CASES)
def test_an_option_matches_float64_in_any_step(kernels, name):
    check_attention(kernels, CASES[name])


def test_a_block_attends_to_later_positions_within_its_spans(kernels):
    check_block_attention(kernels)


def test_an_fp8_cache_rounds_to_nearest_and_saturates(kernels):
    check_fp8_rounding(kernels)


@pytest.mark.slow
def test_a_large_step_over_an_fp8_cache_has_the_bits_of_small_ones(kernels):
    check_attention(kernels, Case(heads=2, block_size=16, length=210, is_fp8=True))


@settings(max_examples=35)
@given(
    st.builds(
        Case,
        heads=st.sampled_from([2, 6, 14]),
        head_dim=st.sampled_from([12, 40, 64]),
        rotary_dim=st.sampled_from([None, 6, 12]),
        pairs=st.sampled_from([None, 0, 2]),
        scale=st.sampled_from([None, 0.4]),
        has_sinks=st.booleans(),
        has_query_scales=st.booleans(),
        window=st.sampled_from([0, 1, 6, 17]),
        block_size=st.sampled_from([1, 5, 16, 27]),
        length=st.integers(1, 60),
        is_fp8=st.booleans(),
    )
)
def test_the_options_combine(kernels, case):
    check_attention(kernels, case)
