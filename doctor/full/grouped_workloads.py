"""These workloads of the stage `tiles` sort their rows into groups: one layer's LoRAs, and one layer's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.model_spec import ModelSpec, MoeSpec
from ...model.kernels.operands import LoraStack, RowSlots
from ...model.kernels.reference import Kernels
from ...model.kernels.reference.experts import group_pairs
from .. import models
from .scale import LORA_RANK
from .stage import Stage
from .workloads import Workload, count_copies

_NUM_SLOTS = 8


def loras(stage: Stage, spec: ModelSpec, num_rows: int) -> Workload:
    """Returns the LoRAs of a layer's four projections, for rows that take turns between some adapters."""
    shapes = list(models.layer_matrices(spec).values())
    num_slots = min(_NUM_SLOTS, num_rows)
    values_per_slot = LORA_RANK * sum(map(sum, shapes))
    weight_bytes = num_slots * values_per_slot * stage.dtype.itemsize

    def stack(outputs: int, inputs: int) -> LoraStack:
        a = stage.normal(num_slots, 1, LORA_RANK, inputs, spread=inputs**-0.5)
        b = stage.normal(num_slots, LORA_RANK, outputs)
        return LoraStack.full(a, b, torch.ones(num_slots, 1, device=stage.device), stage.kernels.upload([0, outputs]))

    stacks = [[stack(*shape) for shape in shapes] for _ in range(count_copies(stage, weight_bytes))]
    xs = [stage.normal(num_rows, inputs) for _, inputs in shapes]
    xs_float32 = [x.float() for x in xs]
    slots = torch.arange(num_rows, device=stage.device) % num_slots

    def run(kernels: Kernels, copy: int) -> list[Tensor]:
        rows = RowSlots(slots)
        ys = [torch.zeros(num_rows, outputs, device=stage.device) for outputs, _ in shapes]
        for y, x, own in zip(ys, xs if kernels.is_capturable else xs_float32, stacks[copy], strict=True):
            kernels.add_lora(y, x, own, rows)
        return ys

    def run_library(copy: int) -> list[Tensor]:
        """Gives all the rows one adapter, since torch has no kernel that mixes them."""
        return [F.linear(x, own.a[0, 0]) @ own.b[0] for x, own in zip(xs, stacks[copy], strict=True)]

    floor_s = stage.roofline.floor_s(weight_bytes, 2 * num_rows * values_per_slot)
    return Workload(num_rows, len(stacks), floor_s, run, "cublas", run_library)


def experts(stage: Stage, moe: MoeSpec, hidden_size: int, num_rows: int) -> Workload:
    """Returns the two matmuls of a layer's experts, with the pairs spread evenly over them."""
    shapes = [(2 * moe.intermediate_size, hidden_size), (hidden_size, moe.intermediate_size)]
    num_pairs = num_rows * moe.experts_per_token
    num_used = min(num_pairs, moe.num_experts)
    expert_values = sum(outputs * inputs for outputs, inputs in shapes)
    weight_bytes = num_used * expert_values * stage.dtype.itemsize
    matrices = [stage.normal(moe.num_experts, *shape, spread=shape[1] ** -0.5) for shape in shapes]
    weights = [stage.kernels.pack_experts(zip(stack), moe.num_experts) for stack in matrices]
    xs = [stage.normal(num_pairs, inputs) for _, inputs in shapes]
    xs_float32 = [x.float() for x in xs]
    pair_weights = torch.ones(num_rows, moe.experts_per_token, device=stage.device)
    # In a small step, each copy is a routing to other experts.
    firsts = range(0, moe.num_experts - num_used + 1, num_used)
    chosen = torch.arange(num_pairs, device=stage.device) % num_used
    routings = [group_pairs(pair_weights, first + chosen, moe.num_experts) for first in firsts]

    def run(kernels: Kernels, copy: int) -> list[Tensor]:
        inputs = xs if kernels.is_capturable else xs_float32
        return [kernels.expert_linear(x, weight, routings[copy]) for x, weight in zip(inputs, weights, strict=True)]

    def run_library(copy: int) -> list[Tensor]:
        used = slice(firsts[copy], firsts[copy] + num_used)
        batches = (x[: num_pairs - num_pairs % num_used].unflatten(0, (num_used, -1)) for x in xs)
        return [batch @ stack[used].mT for batch, stack in zip(batches, matrices, strict=True)]

    floor_s = stage.roofline.floor_s(weight_bytes, 2 * num_pairs * expert_values)
    return Workload(num_rows, len(routings), floor_s, run, "cublas", run_library)
