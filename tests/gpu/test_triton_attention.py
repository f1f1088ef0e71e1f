"""These tests compare Triton's attention with float64, under the options that Llama does not use."""

from dataclasses import replace

import pytest
import torch

from outrider.model.kernels.select import open_triton
from support.attention_cases import CASES, check_attention, check_block_attention, check_fp8_rounding

QUICK = ("sinks-in-a-window", "proportional", "fp8")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in CASES]
)
def test_an_option_matches_float64_in_any_step(device, name):
    check_attention(open_triton(device, torch.float16), CASES[name], torch.float16, tolerance=6e-3)


@pytest.mark.slow
def test_a_block_attends_to_later_positions_within_its_spans(device):
    check_block_attention(open_triton(device, torch.float16), torch.float16, tolerance=6e-3)


def test_an_fp8_cache_rounds_to_nearest_and_saturates(kernels):
    check_fp8_rounding(kernels)


@pytest.mark.slow
def test_a_large_step_has_the_bits_of_small_ones_under_every_option(kernels):
    case = replace(CASES["sinks-in-a-window"], heads=2, kv_heads=1, has_query_scales=True, rotary_dim=16)
    check_attention(kernels, replace(case, window=21, length=70))
