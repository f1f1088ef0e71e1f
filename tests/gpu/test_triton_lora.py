"""These tests compare the Triton kernels for LoRA with float64, and a row's bits between batches."""

import pytest
import torch

from outrider.model.kernels.gpu.groups import most_tiles
from outrider.model.kernels.select import open_triton
from support.environment import DEVICE
from support.lora import check_lora

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # The interpreter's bf16 `dot` is wrong.


@pytest.mark.parametrize(
    ("dtype", "depth", "has_factors"),
    [(HALF, 528, True), pytest.param(torch.float32, 70, False, marks=pytest.mark.slow)],
)
def test_lora_matches_float64_in_any_batch(device, dtype, depth, has_factors):
    slots = [2, -1, 0, 1, 0, *[2] * 17, 0]  # One slot fills more than a tile, and the last slot has no row.
    ranks = [[3, 0, 5], [0, 0, 0], [20, 16, 0], [1, 1, 1]]
    tolerance = max(2e-4, 16 * torch.finfo(dtype).eps)  # The product with A is rounded to the dtype.
    check_lora(open_triton(device, dtype), slots, depth, [100, 40, 22], ranks, dtype, has_factors, tolerance)


def test_the_grid_has_as_many_tiles_as_the_worst_grouping_needs():
    for num_rows in range(1, 14):
        sizes = [(a, b, num_rows - a - b) for a in range(num_rows + 1) for b in range(num_rows + 1 - a)]
        assert most_tiles(torch.empty(num_rows), torch.empty(3 + 1), 4) == max(
            sum(-(-size // 4) for size in groups) for groups in sizes
        )
