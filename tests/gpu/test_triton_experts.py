"""These tests compare the Triton kernels for experts with float64, and a row's bits between batches."""

from dataclasses import replace

import pytest
import torch

from outrider.core.messages import Sampling
from outrider.core.model_spec import SILU
from outrider.model.kernels.gpu import matmul
from outrider.model.kernels.select import open_triton
from outrider.model.quantization.rounding import to_int8
from support import reference
from support.environment import DEVICE
from support.experts import Operands, check_a_row_that_is_not_finite, check_lora, check_matmul, check_routing_and_sum
from support.triton_engine import Setup
from support.tuned import save_full_adapter
from support.zoo import prompt_ids

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # The interpreter's bf16 `dot` is wrong.


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("sizes", "width", "is_plain"), [((3, 5, 3), 520, False), ((3, 4, 1), 9, True), slow((27, 48, 40), 9, False)]
)
def test_routing_and_the_weighted_sum_match_float64(kernels, sizes, width, is_plain):
    check_routing_and_sum(Operands(kernels, *sizes), width, is_plain, not is_plain, not is_plain)


@pytest.mark.parametrize(
    ("dtype", "num_rows", "is_per_pair", "int8"),
    [(HALF, 3, True, True), slow(HALF, 75, False, False), slow(torch.float32, 40, True, False)],
)
def test_the_grouped_matmul_matches_float64(device, dtype, num_rows, is_per_pair, int8):
    operands = Operands(open_triton(device, dtype), num_rows, num_experts=3, per_token=2)
    check_matmul(operands, 90, 140, dtype, is_per_pair, int8, has_bias=not is_per_pair)


@pytest.mark.parametrize("int8", [False, slow(True)])
def test_neither_a_split_nor_a_fused_activation_changes_a_bit(device, int8):
    kernels = open_triton(device, HALF)
    operands = Operands(kernels, num_rows=2, num_experts=3, per_token=2)
    matrices = operands.normal(3, 40, 528, spread=0.04).to(HALF)
    experts = [[replace(to_int8(matrix), rounds_inputs=False) if int8 else matrix] for matrix in matrices]
    x = operands.normal(2, 528)
    routing = operands.route(slice(None))
    inputs = (x, kernels.pack_experts(experts, 3), routing, operands.normal(3, 40))
    assert matmul.plan(x, 40, False, kernels.tiles.matmul[0], kernels.tiles, routing).grid[2] > 1
    y = kernels.unsplit().expert_linear(*inputs)
    assert torch.equal(kernels.expert_linear(*inputs), y)
    assert torch.equal(kernels.gated_expert_linear(*inputs, SILU), kernels.activate(y, SILU, HALF))


@pytest.mark.parametrize(
    ("dtype", "num_rows", "depth", "width", "is_per_pair", "lora_rank"),
    [(HALF, 5, 40, 20, False, 3), slow(HALF, 20, 530, 140, True, 16), slow(torch.float32, 7, 40, 20, False, 3)],
)
def test_lora_on_experts_matches_float64(device, dtype, num_rows, depth, width, is_per_pair, lora_rank):
    tolerance = max(2e-4, 8 * torch.finfo(dtype).eps)  # The product with A is rounded to the dtype.
    operands = Operands(open_triton(device, dtype), num_rows, num_experts=3, per_token=2, tolerance=tolerance)
    check_lora(operands, depth, width, dtype, is_per_pair, lora_rank)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_logits_that_are_not_finite_choose_real_experts_and_give_nan(kernels):
    check_a_row_that_is_not_finite(kernels)


@pytest.mark.slow
def test_the_graphs_of_one_adapter_on_experts_serve_the_next_in_its_slot(kernels, zoo, tmp_path):
    model = zoo.model("gpt-oss", num_hidden_layers=1, num_local_experts=3)
    prompt = prompt_ids(3)
    setup = Setup(kernels, model, max_loras=1)
    setup.planned = replace(setup.planned, max_loras=1)
    num_captures = []
    for lora_rank in (2, 5):
        folder = save_full_adapter(model, tmp_path / str(lora_rank), r=lora_rank, target_modules=[])
        [answer] = setup.generate((prompt, Sampling(), folder), length=3)
        assert answer.token_ids == reference.greedy(model, prompt, 3, folder)
        num_captures.append(setup.workers.target.graphs.num_captures)
    assert num_captures[0] == num_captures[1] > 0
