"""`TritonKernels` implements the kernel interface by launching the Triton kernels of this package."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.model_spec import Activation
from ..operands import (
    PLAIN_ATTENTION,
    AttentionOptions,
    DeltaWeights,
    ExpertLoras,
    HeadNorm,
    LoraStack,
    Routing,
    Rows,
    RowSlots,
    Weight,
    dense,
)
from ..quantized import Encoding
from ..reference import Kernels
from . import (
    attention,
    choose,
    cuts,
    dequantize,
    expert_lora,
    experts,
    lora,
    matmul,
    quantized_matmul,
    recurrent,
    rowwise,
)
from .tiles import Tiles


class TritonKernels(Kernels):
    """The GPU back end. With `batch_invariant=False`, its unquantized dense layers run on cuBLAS."""

    name = "triton"
    is_capturable = True

    def __init__(self, device: torch.device, tiles: Tiles, batch_invariant: bool = True) -> None:
        super().__init__(device, threads=1)
        self.tiles = tiles
        self.row_limits = tiles.row_limits
        self.is_batch_invariant = batch_invariant
        self._tables = dequantize.make_tables(device)
        self._byte_places = dequantize.code_places(Encoding.INT8, tiles).to(device)  # FP8 has the same.
        self._arrivals = matmul.new_arrivals(device)

    def with_tiles(self, tiles: Tiles) -> Self:
        """Returns these kernels with other tiles, which must suit the weights that have been packed."""
        kernels = copy(self)
        kernels.tiles = tiles
        kernels.row_limits = tiles.row_limits
        return kernels

    def unsplit(self) -> Self:
        # Every step gets the last attention tile. The first stays in the list, since an fp8 cache always uses it.
        attention_tiles = (replace(self.tiles.attention[0], max_rows=0), self.tiles.attention[-1])
        return self.with_tiles(replace(self.tiles, multiprocessors=0, attention=attention_tiles))

    def _pack_plain(self, parts: Sequence[Tensor]) -> Weight:
        weight = super()._pack_plain(parts)
        missing = -weight.in_features % matmul.DEPTH_MULTIPLE
        return replace(weight, data=F.pad(weight.data, (0, missing))) if missing else weight

    def _lay_out_quantized(self, weight: Weight) -> Weight:
        return dequantize.lay_out(weight, self.tiles)

    def _gather(self, indices: Tensor, weight: Weight) -> Tensor:
        assert weight.group_scales is None, "a table has one scale for each row"
        rows = weight.data[indices]
        if weight.scheme is not None:
            codes = rows.view(torch.uint8).view(-1, len(self._byte_places)).index_select(1, self._byte_places)
            rows = codes.view(rows.dtype).view_as(rows)
        return rows[:, : weight.in_features].contiguous()

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not self._uses_cublas(weight):
            return self._multiply(x, weight, bias, None)
        y = F.linear(matmul.inputs_for(x, weight), weight.data).float()
        return y if bias is None else y.add_(bias)

    def gated_linear(self, x: Tensor, weight: Weight, bias: Tensor | None, activation: Activation) -> Tensor:
        if self._uses_cublas(weight):
            return super().gated_linear(x, weight, bias, activation)
        return self._multiply(x, weight, bias, activation)

    def _uses_cublas(self, weight: Weight) -> bool:
        return weight.scheme is None and not self.is_batch_invariant

    def _multiply(self, x: Tensor, weight: Weight, bias: Tensor | None, activation: Activation | None) -> Tensor:
        assert x.is_contiguous()
        if weight.scheme is None:
            return matmul.linear(x, weight, bias, activation, self.tiles, self._arrivals)
        return quantized_matmul.linear(x, weight, bias, activation, self.tiles, self._arrivals, self._tables)

    def route(
        self, logits: Tensor, per_token: int, rows: Rows, renormalizes: bool = True, scales: Tensor | None = None
    ) -> Routing:
        return experts.route(logits, per_token, rows, renormalizes, scales)

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None = None) -> Tensor:
        return self._multiply_experts(x, weight, routing, bias, None)

    def gated_expert_linear(
        self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, activation: Activation
    ) -> Tensor:
        return self._multiply_experts(x, weight, routing, bias, activation)

    def _multiply_experts(
        self, x: Tensor, weight: Weight, routing: Routing, bias: Tensor | None, activation: Activation | None
    ) -> Tensor:
        assert x.is_contiguous()
        operands = (x, weight, routing, bias, activation, self.tiles, self._arrivals)
        if weight.scheme is None:
            return experts.expert_linear(*operands)
        return quantized_matmul.expert_linear(*operands, self._tables)

    def add_expert_lora(self, y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor) -> None:
        expert_lora.add_expert_lora(dense(y), x, loras, routing, slots, None, self.tiles)

    def gated_expert_lora(
        self, y: Tensor, x: Tensor, loras: ExpertLoras, routing: Routing, slots: Tensor, activation: Activation
    ) -> Tensor:
        return expert_lora.add_expert_lora(dense(y), x, loras, routing, slots, activation, self.tiles)

    def combine(self, y: Tensor, routing: Routing, shared: tuple[Tensor, Tensor] | None = None) -> Tensor:
        return experts.combine(dense(y), routing, shared)

    def add_lora(self, y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None = None) -> None:
        lora.add_lora(dense(y), x, stack, rows, factors, None, self.tiles)

    def gated_lora(
        self, y: Tensor, x: Tensor, stack: LoraStack, rows: RowSlots, factors: Tensor | None, activation: Activation
    ) -> Tensor:
        return lora.add_lora(dense(y), x, stack, rows, factors, activation, self.tiles)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        y = torch.empty_like(x)
        rowwise.normalize(dense(x), addend, weight[None], eps, y)
        return y

    def add_and_norm(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None, dtype: torch.dtype, spare_rows: int = 0
    ) -> Tensor:
        y = x.new_empty(len(x) + spare_rows, x.shape[1], dtype=dtype)
        rowwise.normalize(dense(x), None if addend is None else dense(addend), weight[None], eps, y)
        return y

    def sum_parts(self, parts: Tensor) -> Tensor:
        return rowwise.sum_parts(dense(parts))

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        rowwise.normalize(dense(x), None, weights, eps, x)

    def add_and_scale(self, x: Tensor, addend: Tensor, scale: Tensor) -> None:
        rowwise.add_and_scale(dense(x), dense(addend), scale)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        rowwise.soft_cap(dense(x), cap)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype = torch.float32) -> Tensor:
        return rowwise.gate(gates, values, activation, dtype)

    def attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rope: Tensor,
        rows: Rows,
        window: int,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        return attention.attention(qkv, cache, rope, rows, window, options, None, None, torch.float32, self.tiles)

    def fused_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rope: Tensor,
        rows: Rows,
        window: int,
        options: AttentionOptions = PLAIN_ATTENTION,
        norm: HeadNorm | None = None,
        gate_column: int | None = None,
    ) -> Tensor:
        gates = None
        if gate_column is not None:
            qkv, gates = qkv.tensor_split([gate_column], dim=1)
        dtype = options.model_dtype
        return attention.attention(qkv, cache, rope, rows, window, options, norm, gates, dtype, self.tiles)

    def gated_delta(self, inputs: Tensor, weights: DeltaWeights, cache: Tensor, rows: Rows) -> Tensor:
        return recurrent.gated_delta(inputs, weights, dense(cache), rows)

    def mask_tokens(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None:
        cuts.mask_tokens(dense(scores), rows.contiguous(), masks.contiguous())

    def scale_and_cut(self, scores: Tensor, settings: Tensor, with_cuts: bool) -> None:
        cuts.scale_and_cut(dense(scores), settings.contiguous(), with_cuts)

    def shard_argmax(self, scores: Tensor, keys: Tensor, first_id: int) -> tuple[Tensor, Tensor, Tensor]:
        return choose.shard_argmax(dense(scores), keys, first_id)
