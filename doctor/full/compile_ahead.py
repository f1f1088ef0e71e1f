"""The stage `compile` builds the kernel variants that the later stages launch, and checks their machine code."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product

import torch

from ...core.model_spec import SILU, AttentionSpec, GatedDeltaSpec, ModelSpec, MoeSpec
from ...core.options import DEFAULT_SPECULATIVE_TOKENS
from ...model.kernels import probe
from ...model.kernels.gpu.tiles import Tile, Tiles, read_tiles
from ...model.kernels.operands import FP8_CACHE, ExpertLoras, LoraStack, Rows, RowSlots
from ...model.kernels.probe.layouts import LAYOUTS
from ...model.kernels.probe.recurrent import random_weights
from ...model.kernels.reference import Kernels
from ...model.kernels.reference.experts import group_pairs
from ...model.layers.rotary import rope_table
from .. import models
from .compiler import Job, compile_jobs
from .long_context import attend, kernel_options
from .scale import BLOCK_SIZE, LORA_RANK, Scale
from .stage import Failure, Stage

# Triton specializes on whether a size is a multiple of 16, not on the size, so a narrow matrix stands in for any.
_OUTPUTS = 256
_MAX_RANKS = 8


def _kernels(tiles: Tiles) -> Kernels:
    from ...model.kernels.gpu.back_end import TritonKernels

    return TritonKernels(torch.device("cpu"), tiles)


def _rows(num_rows: int) -> Rows:
    index = torch.zeros(num_rows, dtype=torch.int64)
    return Rows(index, index, torch.zeros(1, 32, dtype=torch.int64))


def _row_counts(listed: Sequence[Tile]) -> list[int]:
    """Returns batch sizes that between them use each of these tiles."""
    return sorted({1, *(tile.max_rows + 1 for tile in listed if tile.max_rows)})


def launch_matmul(
    tiles: Tiles, dtype: torch.dtype, depth: int, num_rows: int, has_bias: bool = False, width: int = _OUTPUTS
) -> None:
    """Launches the matmul, and without a bias also the one that ends in an activation."""
    kernels = _kernels(tiles)
    x = torch.zeros(num_rows, depth)
    weight = kernels.pack(torch.zeros(width, depth, dtype=dtype))
    kernels.linear(x, weight, torch.zeros(width) if has_bias else None)
    if not has_bias:
        kernels.gated_linear(x, weight, None, SILU)


def launch_attention(tiles: Tiles, dtype: torch.dtype, heads: AttentionSpec, num_rows: int, fp8: bool = False) -> None:
    qkv = torch.zeros(num_rows, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
    cache = torch.zeros(1, heads.num_kv_heads, 2, BLOCK_SIZE, heads.head_dim, dtype=FP8_CACHE if fp8 else dtype)
    options = kernel_options(heads, 1, qkv.device, dtype, fp8)
    attend(_kernels(tiles), heads, qkv, cache, rope_table(heads, 1), _rows(num_rows), options)


def launch_block_attention(tiles: Tiles, dtype: torch.dtype, heads: AttentionSpec, num_rows: int) -> None:
    """Launches a block drafter's attention: once to cache keys and values alone, and once with spans."""
    cache = torch.zeros(1, heads.num_kv_heads, 2, BLOCK_SIZE, heads.head_dim, dtype=dtype)
    rows = replace(_rows(num_rows), spans=torch.zeros(num_rows, 2, dtype=torch.int64))
    for num_heads in (0, heads.num_heads):
        qkv = torch.zeros(num_rows, (num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
        _kernels(tiles).attention(qkv, cache, rope_table(heads, 1), rows, 0)


def launch_experts(
    tiles: Tiles, dtype: torch.dtype, moe: MoeSpec, depth: int, num_rows: int, has_lora: bool = True
) -> None:
    kernels = _kernels(tiles)
    x = torch.zeros(num_rows, depth, dtype=dtype)
    count = moe.num_experts
    logits = torch.zeros(num_rows, count + bool(moe.shared_size))
    scales = torch.zeros(count) if moe.has_expert_scales else None
    rows = _rows(num_rows)
    routing = kernels.route(logits[:, :count], moe.experts_per_token, rows, moe.renormalizes, scales)
    weight = kernels.pack_experts([[torch.zeros(_OUTPUTS, depth, dtype=dtype)]], 1)
    weight = replace(weight, data=weight.data.expand(count, -1, -1))
    bias = torch.zeros(count, _OUTPUTS) if moe.has_bias else None
    y = kernels.expert_linear(x, weight, routing, bias)
    kernels.gated_expert_linear(x, weight, routing, bias, SILU)
    if has_lora:
        loras = ExpertLoras(1, LORA_RANK, [_OUTPUTS], dtype, x.device)
        kernels.add_expert_lora(y, x, loras, routing, rows.sequences)
        kernels.gated_expert_lora(y, x, loras, routing, rows.sequences, SILU)
    kernels.combine(y, routing, (y[:num_rows], logits[:, count:]) if moe.shared_size else None)


def launch_quantized(tiles: Tiles, dtype: torch.dtype, layout: str, num_rows: int, moe: MoeSpec | None = None) -> None:
    """Launches the quantized matmul, or with `moe` the one for experts, each of which then gets every row."""
    kernels = _kernels(tiles)
    matrix = LAYOUTS[layout].random_matrix(_OUTPUTS, _OUTPUTS, dtype, torch.Generator())
    x = torch.zeros(num_rows, _OUTPUTS)
    if moe is None:
        kernels.linear(x, kernels.pack(matrix))
        kernels.gated_linear(x, kernels.pack(matrix), None, SILU)
        return
    count = moe.num_experts
    routing = group_pairs(torch.zeros(num_rows, count), torch.arange(count).repeat(num_rows), count)
    bias = torch.zeros(count, _OUTPUTS) if moe.has_bias else None
    weight = kernels.pack_experts([[matrix]], 1)
    kernels.expert_linear(x, weight, routing, bias)
    kernels.gated_expert_linear(x, weight, routing, bias, SILU)


def launch_recurrence(tiles: Tiles, spec: GatedDeltaSpec) -> None:
    weights = random_weights(spec, DEFAULT_SPECULATIVE_TOKENS, torch.zeros)
    inputs = torch.zeros(1, spec.input_size + spec.value_size)[:, : spec.input_size]
    cache = torch.zeros(1, spec.state_bytes("float32", 1, DEFAULT_SPECULATIVE_TOKENS) // 4)
    _kernels(tiles).gated_delta(inputs, weights, cache, _rows(1))


def launch_lora(tiles: Tiles, dtype: torch.dtype, depth: int) -> None:
    kernels = _kernels(tiles)
    x = torch.zeros(1, depth, dtype=dtype)
    stack = LoraStack.empty(1, LORA_RANK, depth, [_OUTPUTS], dtype, x.device)
    operands = (torch.zeros(1, _OUTPUTS), x, stack, RowSlots(torch.zeros(1, dtype=torch.int64)))
    kernels.add_lora(*operands)
    kernels.gated_lora(*operands, None, SILU)


def _launch_rowwise(tiles: Tiles, dtype: torch.dtype, spec: ModelSpec) -> None:
    kernels = _kernels(tiles)
    x = torch.zeros(1, spec.hidden_size)
    parts = x.repeat(_MAX_RANKS, 1, 1)
    kernels.rms_norm(x, x[0], spec.final_norm.eps, x)
    for addend in (None, x, parts):
        kernels.add_and_norm(x, x[0], spec.final_norm.eps, addend, dtype)
    kernels.sum_parts(parts)
    kernels.norm_heads(x, x[:, : models.attention_of(spec).head_dim], spec.final_norm.eps)
    kernels.activate(torch.zeros(1, 2 * models.ffn_of(spec).intermediate_size), SILU, dtype)
    kernels.add_and_scale(x, x, torch.ones(1))
    kernels.soft_cap(torch.zeros(1, spec.vocab_size), 30.0)


def launch_sampler(tiles: Tiles, vocab_size: int) -> None:
    kernels = _kernels(tiles)
    scores = torch.zeros(1, vocab_size)
    masks = torch.zeros(1, -(-vocab_size // 8), dtype=torch.uint8)
    kernels.mask_tokens(scores, torch.zeros(1, dtype=torch.int64), masks)
    kernels.scale_and_cut(scores, torch.ones(1, 4, dtype=torch.float64), with_cuts=True)
    kernels.argmax(scores, torch.zeros(1, 2, dtype=torch.int64))


def launch_probe_case(tiles: Tiles, dtype: torch.dtype, name: str, layouts: Sequence[str] = ()) -> None:
    kernels = _kernels(tiles)
    whole, parts = probe.batches(kernels)
    case = dict(probe.cases(kernels, dtype, layouts))[name]
    for rows in (whole, *parts):
        case(kernels, rows)


def model_jobs(tiles: Tiles, dtype: torch.dtype, spec: ModelSpec) -> Iterator[Job]:
    """Yields jobs that make every launch of a model with these shapes, with each of the table's tiles."""
    if tiles.on_trial:
        yield from model_jobs(replace(tiles.with_trials(), on_trial={}), dtype, spec)
    for num_rows in _row_counts((*tiles.matmul, *tiles.attention)):
        yield partial(launch_attention, tiles, dtype, models.attention_of(spec), num_rows)
        for has_bias in {False, models.attention_of(spec).qkv_bias}:
            yield partial(launch_matmul, tiles, dtype, spec.hidden_size, num_rows, has_bias)
        if isinstance(moe := models.ffn_of(spec), MoeSpec):
            yield partial(launch_experts, tiles, dtype, moe, spec.hidden_size, num_rows)
    yield partial(launch_lora, tiles, dtype, spec.hidden_size)
    yield partial(_launch_rowwise, tiles, dtype, spec)
    yield partial(launch_sampler, tiles, spec.vocab_size)


def all_jobs(tiles: Tiles, dtype: torch.dtype, scale: Scale) -> list[Job]:
    """Returns jobs that make the launches of the probe, and of each model that some stage runs."""
    names = [name for name, _ in probe.cases(_kernels(tiles), dtype, scale.layouts)]
    jobs: list[Job] = [partial(launch_probe_case, tiles, dtype, name, scale.layouts) for name in names]
    for layout, num_rows in product(scale.layouts, _row_counts(tiles.quantized_matmul)):
        for experts in (None, scale.quantized_mixture[0]):
            jobs.append(partial(launch_quantized, tiles, dtype, layout, num_rows, experts))
    jobs += [partial(launch_recurrence, tiles, scale.recurrence.per_rank(count)) for count in scale.rank_counts]
    for (moe, depth), num_rows in product(scale.mixtures.values(), (1, scale.step_tokens)):
        jobs.append(partial(launch_experts, tiles, dtype, moe, depth, num_rows))
    for num_rows in _row_counts((*tiles.matmul, *tiles.attention)):
        jobs += [
            partial(launch_attention, tiles, dtype, heads, num_rows) for heads in scale.attention_variants.values()
        ]
        jobs += [
            partial(launch_attention, tiles, dtype, heads, num_rows, fp8=True) for heads in scale.fp8_attention.values()
        ]
    jobs.append(partial(launch_block_attention, tiles, dtype, models.attention_of(scale.target), 1))
    rank_specs = [models.per_rank_spec(scale.target, num_ranks) for num_ranks in scale.rank_counts]
    for spec in (*rank_specs, scale.draft, scale.experts, models.TINY):
        jobs += model_jobs(tiles, dtype, spec)
    return jobs


def run(stage: Stage) -> None:
    stage.require_gpu()
    assert stage.setup.capability is not None
    tiles = read_tiles(stage.setup.capability, stage.dtype)
    results = compile_jobs(stage.setup.capability, all_jobs(tiles, stage.dtype, stage.scale))

    with stage.check("every variant compiles"):
        if errors := [result for result in results if isinstance(result, str)]:
            raise Failure(errors[0])
    variants = {kernel.key: kernel for result in results if not isinstance(result, str) for kernel in result}
    stage.measure("variants", count=len(variants), tiles=asdict(tiles), kernels=list(map(asdict, variants.values())))
    with stage.check("no variant spills or has the wgmma race"):
        if faults := sorted({kernel.fault for kernel in variants.values() if kernel.fault}):
            raise Failure("; ".join(faults))
