"""Checks a back end's kernels for experts against float64, and a row's bits between batches."""

from dataclasses import replace

import torch

from outrider.core.model_spec import SILU
from outrider.model.kernels.operands import PADDING, ExpertLora, ExpertLoras, Rows
from outrider.model.quantization.rounding import to_int8


class Operands:
    """Seeded random operands on a back end's device. They are exact in bf16, since a back end may round them."""

    def __init__(self, kernels, num_rows, num_experts, per_token, tolerance=2e-4):
        self.kernels = kernels
        self.per_token = per_token
        self.tolerance = tolerance
        self._generator = torch.Generator().manual_seed(num_rows + num_experts)
        self.logits = self.normal(num_rows, num_experts + 1)[:, :-1]  # Rounding makes some of them tie.
        self.logits[:, 0] += 2  # One expert gets most rows, and so several tiles of them.
        self.chosen = self.logits.sort(dim=1, descending=True, stable=True).indices[:, :per_token]
        self.positions = torch.arange(num_rows, device=kernels.device)

    def normal(self, *shape, spread=1.0):
        return (torch.randn(shape, generator=self._generator) * spread).bfloat16().float().to(self.kernels.device)

    def inputs(self, width, is_per_pair):
        return self.normal(len(self.logits), self.per_token if is_per_pair else 1, width)

    def route(self, rows, *options):
        positions = self.positions[rows].clone()
        return self.kernels.route(self.logits[rows], self.per_token, Rows(positions, positions, positions), *options)

    def check(self, run, expected, least_tolerance=0.0):
        """`run` takes a slice of the rows. The last two also run as a batch of their own, with one as padding."""
        whole = run(slice(None)).view(expected.shape)
        tolerance = max(self.tolerance, least_tolerance)
        torch.testing.assert_close(whole.double(), expected, atol=tolerance, rtol=tolerance)
        if len(whole) > 1:
            self.positions[-2] = PADDING
            assert torch.equal(run(slice(-2, None)).view_as(whole[-2:])[1], whole[-1])


def check_routing_and_sum(operands, width, renormalizes, has_scales, has_shared):
    num_rows, num_experts = operands.logits.shape
    scales = operands.normal(num_experts) if has_scales else None
    weights = operands.logits.double().softmax(1).gather(1, operands.chosen)
    weights = weights / weights.sum(1, keepdim=True) if renormalizes else weights
    weights = weights * scales[operands.chosen] if has_scales else weights
    y = operands.inputs(width, is_per_pair=True)
    shared = operands.normal(num_rows, width)
    gates = operands.normal(num_rows, 3)[:, 2:]

    def run(rows):
        routing = operands.route(rows, renormalizes, scales)
        is_padding = operands.positions[rows, None] == PADDING
        experts = operands.chosen[rows].masked_fill(is_padding, num_experts).flatten()
        assert torch.equal(routing.experts, experts)
        assert torch.equal(routing.order, experts.sort(stable=True).indices)
        assert routing.starts.tolist() == [int((experts < expert).sum()) for expert in range(num_experts + 1)]
        pairs = y[rows].masked_fill(is_padding[..., None], torch.nan).flatten(0, 1)
        total = operands.kernels.combine(pairs, routing, (shared[rows], gates[rows]) if has_shared else None)
        assert not total[is_padding[:, 0]].any()
        return total

    operands.check(run, (y * weights[..., None]).sum(1) + has_shared * shared * gates.double().sigmoid())


def check_matmul(operands, depth, width, dtype, is_per_pair, int8, has_bias):
    num_experts = operands.logits.shape[1]
    matrices = operands.normal(num_experts, width, depth, spread=depth**-0.5).to(dtype)
    experts = [matrix.chunk(2) for matrix in matrices]
    if int8:
        experts = [[replace(to_int8(part), rounds_inputs=False) for part in parts] for parts in experts]
        matrices = torch.stack([torch.cat([part.dequantize() for part in parts]) for parts in experts])
    weight = operands.kernels.pack_experts(iter(experts), num_experts)
    bias = operands.normal(num_experts, width)
    x = operands.inputs(depth, is_per_pair)

    def run(rows):
        routing = operands.route(rows)
        return operands.kernels.expert_linear(x[rows].flatten(0, 1), weight, routing, bias if has_bias else None)

    products = (matrices[operands.chosen].double() @ x.double()[..., None])[..., 0]
    is_fixed_point = weight.data.dtype is torch.int16
    operands.check(run, products + has_bias * bias[operands.chosen], 1e-3 * is_fixed_point)


def check_lora(operands, depth, width, dtype, is_per_pair, lora_rank):
    """The slots hold a LoRA, one with factors, factors alone, and an adapter that has been removed."""
    num_rows, num_experts = operands.logits.shape
    device = operands.kernels.device
    widths = [width // 2, width - width // 2]
    loras = ExpertLoras(4, lora_rank + 1, widths, dtype, device)
    for slot, own_rank in enumerate((lora_rank, lora_rank + 1, 0, 1)):
        a = operands.normal(num_experts, 2, own_rank, depth, spread=depth**-0.5).to(dtype)
        b = operands.normal(num_experts, own_rank, width, spread=lora_rank**-0.5).to(dtype)
        factors = operands.normal(num_experts, 2, width) if slot else None
        loras.put(slot, ExpertLora(a, b, operands.normal(num_experts, 2), factors))
    loras.remove(3)
    slots = (torch.arange(num_rows, device=device).flip(0) + 2) % 5 - 1
    x = operands.inputs(depth, is_per_pair)
    y = operands.inputs(width, is_per_pair=True)
    expected = y.double()
    for row, slot in enumerate(slots.tolist()):
        if lora := loras.by_slot.get(slot):
            experts = operands.chosen[row]
            outputs = expected[row]
            for part, (own, b) in enumerate(zip(outputs.split(widths, 1), lora.b.split(widths, 2), strict=True)):
                deltas = x[row, :, None].double() @ lora.a[experts, part].double().mT @ b[experts].double()
                own += deltas[:, 0] * lora.scales[experts, part, None]
            if lora.factors is not None:
                outputs.mul_(lora.factors[experts, 0]).add_(lora.factors[experts, 1])

    def run(rows):
        outputs = y[rows].flatten(0, 1).clone()
        routing = operands.route(rows)
        inputs = (x[rows].flatten(0, 1), loras, routing, slots[rows].clone())
        operands.kernels.add_expert_lora(outputs, *inputs)
        if width % 2 == 0:
            gate_up = y[rows].flatten(0, 1).clone()
            activated = operands.kernels.gated_expert_lora(gate_up, *inputs, SILU)
            is_real = routing.experts < num_experts
            assert torch.equal(activated[is_real], operands.kernels.activate(outputs, SILU, dtype)[is_real])
        return outputs

    operands.check(run, expected)


def check_a_row_that_is_not_finite(kernels):
    operands = Operands(kernels, num_rows=4, num_experts=5, per_token=3)
    operands.logits[0, 3] = torch.nan
    operands.logits[1] = torch.nan
    operands.logits[2] = -torch.inf
    routing = operands.route(slice(None))
    assert all(len(set(experts) & set(range(5))) == 3 for experts in routing.experts.view(4, 3).tolist())
    total = kernels.combine(operands.normal(12, 8), routing)
    assert total.isnan().all(dim=1).tolist() == [True, True, True, False]
