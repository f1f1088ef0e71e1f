"""The stage `shapes` checks each kernel at a real model's shapes, against float64 and for batch invariance."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.model_spec import SILU, ModelSpec, MoeSpec
from ...model.kernels import noise
from ...model.kernels.operands import LoraStack, RowSlots
from .. import models
from . import elementwise
from .comparing import check_close, check_equal, in_graph
from .experts import Mixture
from .long_context import check_attention_variants, check_long_context
from .recurrence import check_recurrence
from .sampling import check_cuts
from .scale import LORA_RANK
from .stage import Stage

_COMPARED_ROWS = 64  # Only this many rows are compared with float64, which is slow on most cards.

# A case has two functions: the kernel's result for a slice of rows, and the float64 answer for a tensor of row indices.
Case = tuple[Callable[[slice], Tensor], Callable[[Tensor], Tensor]]


def exact_inputs(stage: Stage, width: int) -> Tensor:
    """Returns float32 rows that the model's dtype holds exactly, so a back end that rounds them loses nothing."""
    return stage.normal(stage.scale.step_tokens, width).float()


def _matmul(stage: Stage, outputs: int, inputs: int) -> Case:
    x = exact_inputs(stage, inputs)
    matrix = stage.normal(outputs, inputs, spread=inputs**-0.5)
    weight = stage.kernels.pack(matrix)
    return lambda rows: stage.kernels.linear(x[rows], weight), lambda rows: x[rows].double() @ matrix.double().T


def _norm(stage: Stage, spec: ModelSpec) -> Case:
    x, addend = exact_inputs(stage, spec.hidden_size), exact_inputs(stage, spec.hidden_size)
    gain = stage.normal(spec.hidden_size).float()
    return (
        lambda rows: stage.kernels.rms_norm(x[rows].clone(), gain, spec.final_norm.eps, addend[rows]),
        lambda rows: F.rms_norm((x + addend)[rows].double(), gain.shape, gain.double(), spec.final_norm.eps),
    )


def _norm_of_parts(stage: Stage, spec: ModelSpec, num_ranks: int) -> Case:
    x, *parts = (exact_inputs(stage, spec.hidden_size) for _ in range(1 + num_ranks))
    gain = stage.normal(spec.hidden_size).float()
    eps = spec.final_norm.eps

    def stacked(rows: slice | Tensor) -> Tensor:
        return torch.stack([part[rows] for part in parts])

    return (
        lambda rows: stage.kernels.add_and_norm(x[rows].clone(), gain, eps, stacked(rows), stage.dtype),
        lambda rows: F.rms_norm(x[rows] + stacked(rows).double().sum(0), gain.shape, gain.double(), eps),
    )


def _silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.double().chunk(2, dim=1)
    return F.silu(gate) * up


def _gated_matmul(stage: Stage, outputs: int, inputs: int) -> Case:
    x = exact_inputs(stage, inputs)
    matrix = stage.normal(outputs, inputs, spread=inputs**-0.5)
    weight = stage.kernels.pack(matrix)
    return (
        lambda rows: stage.kernels.gated_linear(x[rows], weight, None, SILU),
        lambda rows: _silu_mul(x[rows].double() @ matrix.double().T),
    )


def _activation(stage: Stage, spec: ModelSpec) -> Case:
    x = exact_inputs(stage, 2 * models.ffn_of(spec).intermediate_size)
    return lambda rows: stage.kernels.activate(x[rows], SILU), lambda rows: _silu_mul(x[rows])


def _lora(stage: Stage, outputs: int, inputs: int) -> Case:
    x = exact_inputs(stage, inputs)
    num_slots = 3
    a = stage.normal(num_slots, LORA_RANK, inputs, spread=inputs**-0.5)
    b = stage.normal(num_slots, LORA_RANK, outputs)
    scales = torch.full((num_slots, 1), 0.5, device=stage.device)
    stack = LoraStack.full(a[:, None], b, scales, stage.kernels.upload([0, outputs]))
    slots = torch.arange(len(x), device=stage.device) % num_slots

    def run(rows: slice) -> Tensor:
        y = x.new_zeros(len(x[rows]), outputs)
        stage.kernels.add_lora(y, x[rows], stack, RowSlots(slots[rows].clone()))
        return y

    def exact(rows: Tensor) -> Tensor:
        row_a, row_b = a[slots[rows]].double(), b[slots[rows]].double()
        return 0.5 * (x[rows, None].double() @ row_a.mT @ row_b)[:, 0]

    return run, exact


def check_case(stage: Stage, name: str, make: Callable[[], Case], precision: torch.dtype | None = None) -> None:
    """Checks a case's values and bits. It may be as imprecise as `precision`, which defaults to the model's dtype."""
    with stage.attempt(name):
        run, exact = make()
        *counts, total = stage.scale.row_counts
        whole = run(slice(0, total))
        with stage.check(f"{name} against float64") as details:
            rows = torch.linspace(0, total - 1, _COMPARED_ROWS, device=stage.device).long()
            details["error"] = check_close(whole[rows], exact(rows), precision or stage.dtype)
        parts = [slice(total - count, total) for count in counts]
        with stage.check(f"{name} has the same bits at {', '.join(map(str, stage.scale.row_counts))} rows"):
            stage.require_batch_invariance()
            for part in parts:
                check_equal(run(part), whole[part], f"{total - part.start} rows against {total}")
        with stage.check(f"{name} has the same bits in a graph"):
            for part in parts:
                check_equal(in_graph(stage, partial(run, part)), run(part), f"{total - part.start} rows")


def _check_experts(stage: Stage, name: str, spec: MoeSpec, hidden_size: int) -> None:
    with stage.attempt(name):
        mixture = Mixture(stage, spec, hidden_size)

        def case(has_adapters: bool) -> Case:
            return partial(mixture.run, has_adapters), partial(mixture.exact, has_adapters)

        check_case(stage, name, partial(case, False))
        check_case(stage, f"{name} with LoRA", partial(case, True))
        mixture.measure(name)


def _check_norm_variants(stage: Stage, spec: ModelSpec, num_ranks: int) -> None:
    """A layer's first norm gets no addend if a drafter reads the stream before it, and that must change no bit."""
    with stage.check("the norm has the same bits with and without an addend"):
        x = exact_inputs(stage, spec.hidden_size)
        norm = partial(stage.kernels.add_and_norm, weight=x[0], eps=spec.final_norm.eps, dtype=stage.dtype)
        for addend in (x.flip(0), torch.stack([x.roll(rank, 0) for rank in range(num_ranks)])):
            total = x.clone()
            check_equal(norm(total, addend=addend), norm(total, addend=None), "the normalized rows")


def _check_sampling(stage: Stage, spec: ModelSpec) -> None:
    with stage.check("sampling chooses by the exact noise"):
        keys = [noise.noise_key(0, 0, row) for row in range(_COMPARED_ROWS)]
        gumbel = noise.gumbel(stage.kernels.upload(keys), spec.vocab_size)
        scores = 3 * stage.normal(len(keys), spec.vocab_size).float()
        scores[::2] = scores[::2] * 1e-6 - gumbel[::2]  # Every token of these rows is within rounding of the winner.
        chosen = [choice.token_id for choice in stage.kernels.choose(scores.clone(), keys)]
        check_equal(stage.kernels.upload(chosen), (scores + gumbel).argmax(dim=1), "the tokens")


def run(stage: Stage) -> None:
    scale = stage.scale
    for num_ranks in scale.rank_counts:
        spec = models.per_rank_spec(scale.target, num_ranks)
        suffix = f"at TP={num_ranks}"
        for name, shape in models.all_matrices(spec).items():
            check_case(stage, f"the {name} matmul {suffix}", partial(_matmul, stage, *shape))
        gate_up = models.layer_matrices(spec)["gate and up"]
        check_case(stage, f"the matmul with its activation {suffix}", partial(_gated_matmul, stage, *gate_up))
        check_long_context(stage, spec, f"attention {suffix}")
        check_recurrence(stage, scale.recurrence.per_rank(num_ranks), f"the recurrence {suffix}")
    check_long_context(stage, scale.draft, "the draft's attention")
    check_attention_variants(stage)
    spec = scale.target
    outputs, inputs = models.layer_matrices(spec)["down"]
    check_case(stage, "a matmul of odd sizes", partial(_matmul, stage, outputs - 3, inputs // 6 + 3))
    check_case(stage, "the norm", partial(_norm, stage, spec))
    check_case(stage, "the norm of the ranks' parts", partial(_norm_of_parts, stage, spec, max(scale.rank_counts)))
    _check_norm_variants(stage, spec, max(scale.rank_counts))
    check_case(stage, "the activation", partial(_activation, stage, spec))
    check_case(stage, "the GELU gate", partial(elementwise.gelu_gate, stage))
    check_case(stage, "the scaled sum", partial(elementwise.scaled_sum, stage))
    check_case(stage, "the soft cap", partial(elementwise.soft_cap, stage))
    check_case(stage, "LoRA", partial(_lora, stage, outputs, inputs))
    for family, (moe, hidden_size) in scale.mixtures.items():
        _check_experts(stage, f"{family}'s mixture of experts", moe, hidden_size)
    _check_sampling(stage, spec)
    check_cuts(stage)
