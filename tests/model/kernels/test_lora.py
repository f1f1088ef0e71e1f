"""These tests compare the LoRA kernel of each CPU back end with float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from support.lora import check_lora


@given(
    slots=st.lists(st.integers(-1, 2), min_size=1, max_size=12),
    depth=st.integers(1, 100),
    widths=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    lora_rank=st.integers(1, 20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    has_factors=st.booleans(),
)
def test_lora_matches_float64_in_any_batch(kernels, slots, depth, widths, lora_rank, dtype, has_factors):
    ranks = [own[: len(widths)] for own in ([lora_rank, 0, 3], [0, 0, 0], [9, lora_rank, 8])]
    check_lora(kernels, slots, depth, widths, ranks, dtype, has_factors)
