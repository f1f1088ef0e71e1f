"""This check of the LoRA kernel serves every back end."""

import torch

from outrider.core.model_spec import SILU
from outrider.model.kernels.operands import LoraStack, RowSlots


def check_lora(kernels, slots, depth, widths, ranks, dtype, has_factors, tolerance=2e-4):
    """Compares a fused projection's deltas with float64, and some rows' bits with those they get in smaller batches.

    `ranks` lists, for each slot, the rank of each part. An activation in the same call must change no bit either.
    """
    device = kernels.device
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    stack = LoraStack.empty(len(ranks), max(1, *map(max, ranks)), depth, widths, dtype, device)
    stack.ranks[:] = torch.tensor(ranks)
    stack.scales[:] = normal(*stack.scales.shape)
    factors = normal(len(ranks), 2, sum(widths)) if has_factors else None
    x = normal(len(slots), depth)
    before = normal(len(slots), sum(widths))
    slots = torch.tensor(slots, device=device)
    expected = before.double()
    for slot, own_ranks in enumerate(ranks):
        rows = slots == slot
        parts = zip(stack.a[slot], stack.b[slot].split(widths, 1), expected.split(widths, 1), strict=True)
        for (a, b, outputs), lora_rank, scale in zip(parts, own_ranks, stack.scales[slot], strict=True):
            a[:] = b[:] = 0 if lora_rank else torch.nan  # A part that the adapter does not target may hold anything.
            a[:lora_rank] = normal(lora_rank, depth) * depth**-0.5
            b[:lora_rank] = normal(lora_rank, b.shape[1]) / 4
            outputs[rows] += scale * x[rows].double() @ a[:lora_rank].double().T @ b[:lora_rank].double()
        if has_factors:
            expected[rows] = expected[rows] * factors[slot, 0] + factors[slot, 1]

    def run(rows):
        y = before[rows].clone()
        kernels.add_lora(y, x[rows].clone(), stack, RowSlots(slots[rows].clone()), factors)
        return y

    y = run(slice(None))
    torch.testing.assert_close(y.double(), expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(y[slots < 0], before[slots < 0])
    for rows in (slice(0, 1), slice(-5, None)):
        assert torch.equal(run(rows), y[rows])
    if sum(widths) % 2 == 0:
        activated = kernels.gated_lora(before.clone(), x, stack, RowSlots(slots), factors, SILU)
        assert torch.equal(activated, kernels.activate(y, SILU, dtype))
