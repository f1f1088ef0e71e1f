"""These are the workloads that the stage `tiles` times: one layer's matmuls, or its attention, at one batch size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.model_spec import ModelSpec
from ...model.kernels.operands import AttentionOptions, Rows
from ...model.kernels.reference import Kernels
from ...model.layers.rotary import rope_table
from .. import models
from .scale import BLOCK_SIZE
from .stage import Stage

_MAX_COPIES = 32  # Launching more copies from Python would take longer than timing them.


@dataclass(frozen=True, slots=True)
class Workload:
    """The work to time. It has several copies of its large operands, used in turn so that none stays in cache."""

    num_rows: int
    num_copies: int
    floor_s: float
    run: Callable[[Kernels, int], list[Tensor]]  # Both `run` and `run_library` take the index of a copy.
    library: str  # The library is what `run_library` calls on a GPU.
    run_library: Callable[[int], object]


def count_copies(stage: Stage, num_bytes: int) -> int:
    return min(_MAX_COPIES, -(-stage.scale.uncached_bytes // num_bytes))


def matmuls(stage: Stage, spec: ModelSpec, num_rows: int) -> Workload:
    shapes = list(models.layer_matrices(spec).values())
    itemsize = stage.dtype.itemsize
    num_weights = sum(outputs * inputs for outputs, inputs in shapes)
    num_copies = count_copies(stage, num_weights * itemsize)
    matrices = [[stage.normal(*shape, spread=shape[1] ** -0.5) for shape in shapes] for _ in range(num_copies)]
    weights = [[stage.kernels.pack(matrix) for matrix in layer] for layer in matrices]
    inputs_in_dtype = [stage.normal(num_rows, inputs) for _, inputs in shapes]
    # As in a layer, the GPU's kernels get their inputs in the model's dtype.
    own_inputs = inputs_in_dtype if stage.kernels.name == "triton" else [x.float() for x in inputs_in_dtype]
    return Workload(
        num_rows,
        num_copies,
        stage.roofline.floor_s(num_weights * itemsize, 2 * num_rows * num_weights),
        lambda kernels, copy: [kernels.linear(x, weight) for x, weight in zip(own_inputs, weights[copy], strict=True)],
        "cublas",
        lambda copy: [F.linear(x, matrix) for x, matrix in zip(inputs_in_dtype, matrices[copy], strict=True)],
    )


def attention(stage: Stage, spec: ModelSpec, num_sequences: int, rows_per_sequence: int, context: int) -> Workload:
    """Returns attention over sequences of `context` tokens, whose last `rows_per_sequence` are in this step."""
    device = stage.device
    heads = models.attention_of(spec)
    kv_heads, head_dim = heads.num_kv_heads, heads.head_dim
    blocks_per_sequence = -(-context // BLOCK_SIZE)
    num_rows = num_sequences * rows_per_sequence
    shape = torch.Size((num_sequences * blocks_per_sequence, kv_heads, 2, BLOCK_SIZE, head_dim))
    num_bytes = shape.numel() * stage.dtype.itemsize
    caches = [stage.normal(*shape) for _ in range(count_copies(stage, num_bytes))]
    index = torch.arange(num_rows, device=device)
    tables = torch.arange(shape[0], device=device).view(num_sequences, -1)
    rows = Rows(context - rows_per_sequence + index % rows_per_sequence, index // rows_per_sequence, tables)
    qkv = stage.normal(num_rows, models.layer_matrices(spec)["qkv"][0]).float()
    rope = rope_table(heads, context).to(device)
    options = AttentionOptions(model_dtype=stage.dtype)

    # torch's attention has no pages, so it reads the same memory as dense keys and values. Unless the step is a whole
    # prompt, it has no mask either, and a group's heads are given as more queries: its fastest form for decoding.
    is_whole = rows_per_sequence == context
    query_shape = (
        (heads.num_heads, rows_per_sequence)
        if is_whole
        else (kv_heads, rows_per_sequence * heads.num_heads // kv_heads)
    )
    queries = stage.normal(num_sequences, *query_shape, head_dim)

    def run_library(copy: int) -> Tensor:
        keys, values = caches[copy].view(2, num_sequences, kv_heads, -1, head_dim)[..., :context, :]
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=is_whole, enable_gqa=is_whole)

    num_pairs = num_rows * (context - (rows_per_sequence - 1) / 2)  # A pair is a query and a key that it sees.
    return Workload(
        num_rows,
        len(caches),
        stage.roofline.floor_s(num_bytes, 4 * num_pairs * heads.num_heads * head_dim),
        lambda kernels, copy: [kernels.fused_attention(qkv.clone(), caches[copy], rope, rows, 0, options)],
        "torch_attention",
        run_library,
    )
