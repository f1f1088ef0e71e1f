"""`Kernels` is the interface of every back end, and its reference implementation in plain torch for any device.

Activations are float32, while weights and KV caches keep the model's dtype. Every kernel is batch-invariant: a row's
result depends neither on the other rows nor on the number of threads. torch's reductions choose their order by shape,
so the sums here are fixed trees of elementwise additions, and torch's matmul sees only one shape for a given weight.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from ..host import side_stream
from . import noise
from .operands import NO_NOISE, NO_TOKEN, Choice, Int8Matrix, LoraStack, Matrix, Routing, Rows, Weight

_CPU_TILE_ROWS = 16
_GPU_TILE_ROWS = 64
_CPU_PANEL_ELEMENTS = 2**18  # A panel of this many weights still fits the cache when widened to float32.
_SCRATCH_ELEMENTS = 2**23  # LoRA and attention split a batch so that their temporaries stay near this size.


def tree_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Sums along `dim` in a fixed tree, by adding the upper half onto the lower. Trailing zeros change no bit."""
    while (size := x.shape[dim]) > 1:
        half = 1 << ((size - 1).bit_length() - 1)
        upper = x.narrow(dim, half, size - half)
        x = x.narrow(dim, 0, half).clone()
        x.narrow(dim, 0, size - half).add_(upper)
    return x.squeeze(dim)


class Kernels:
    """The reference back end. A faster one subclasses it, and overrides the methods and traits that it changes."""

    name = "reference"
    has_int8 = True  # True if int8 weights run at a useful speed
    prefers_int8 = False  # True if int8 weights run faster than 16-bit ones
    is_capturable = False  # True if a CUDA graph can hold the kernels: they never synchronize, and skip padding rows
    is_batch_invariant = True
    row_limits: tuple[int, ...] = ()  # Above each of these numbers of rows, some kernel switches to another tile.

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self._loading_stream = side_stream(device, "loading") if device.type == "cuda" else None
        # A BLAS may split one sum between its threads, which changes the bits. So torch gets one thread, and
        # `linear` gives each of ours a whole panel of output features.
        torch.set_num_threads(1)
        self._panel_threads = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))

    def uses_int8(self, quantization: str, dtype: torch.dtype) -> bool:
        """Returns True if a model with this `quantization` setting gets int8 weights."""
        if quantization == "auto":
            return self.prefers_int8 and dtype.itemsize == 2
        return quantization == "int8" and self.has_int8

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates a tensor for the model's lifetime. On CPU, a page takes memory only once it has been written."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """Copies host values to the device without synchronizing."""
        tensor = torch.from_numpy(np.asarray(values, dtype))
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)  # An unpinned copy would synchronize.

    def wait(self) -> None:
        """Waits for the device. A step that reads no result calls it, or its time would be charged to the next step."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    @contextmanager
    def for_loading_thread(self) -> Iterator["Kernels"]:
        """Yields kernels with which a second thread may pack and copy an adapter's weights while steps run.

        Unlike the model's own weights, what these kernels pack is freed with its tensor.
        """
        if self._loading_stream is None:
            yield self
            return
        with torch.cuda.stream(self._loading_stream):
            yield self
        self._loading_stream.synchronize()

    def run_or_replay(self, function: Callable[..., Tensor], key: Hashable, *inputs: Tensor) -> Tensor:
        """Returns function(*inputs). A back end may record the call, and replay it for the same key and shapes.

        The function must compute only with these kernels, since nothing else is recorded. It may overwrite its inputs.
        """
        return function(*inputs)

    def pack(self, *parts: Matrix) -> Weight:
        """Copies an [out_features, in_features] matrix to the device, in this back end's layout.

        Several parts, such as the q, k and v projections, are concatenated along the output features. They must be
        of one type.
        """
        assert len({type(part) for part in parts}) == 1, "fused modules must load as one type of matrix"
        values = tuple(part.values if isinstance(part, Int8Matrix) else part for part in parts)
        part_scales = [part.scales for part in parts if isinstance(part, Int8Matrix)]
        scales = torch.cat(part_scales).to(self.device) if part_scales else None
        return Weight(self._lay_out(values), sum(map(len, values)), values[0].shape[1], scales)

    def _lay_out(self, parts: tuple[Tensor, ...]) -> Tensor:
        return torch.cat(parts).to(self.device, memory_format=torch.contiguous_format)

    def embed(self, indices: Tensor, weight: Weight) -> Tensor:
        """Returns these rows of the matrix in float32, as an embedding lookup does."""
        rows = self._gather(indices, weight).float()
        return rows if weight.scales is None else rows * weight.scales[indices, None]

    def _gather(self, indices: Tensor, weight: Weight) -> Tensor:
        return weight.data[indices]

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """Returns x @ weight.T + bias. The rows are padded to whole tiles, so that torch always sees one shape."""
        on_cpu = self.device.type == "cpu"
        height = _CPU_TILE_ROWS if on_cpu else _GPU_TILE_ROWS
        dtype = torch.float32 if on_cpu or weight.scales is not None else weight.data.dtype
        tiles = F.pad(x, (0, 0, 0, -len(x) % height)).to(dtype).contiguous().split(height)

        def multiply(panel: Tensor) -> Tensor:
            width = len(panel)
            if width % 16:  # Given very few outputs, a BLAS sums each row in an order that depends on its alignment.
                panel = F.pad(panel, (0, 0, 0, -width % 16))
            panel = panel.to(dtype)
            return torch.cat([F.linear(tile, panel) for tile in tiles])[: len(x), :width].contiguous()

        panels = weight.data.split(max(64, _CPU_PANEL_ELEMENTS // weight.in_features)) if on_cpu else [weight.data]
        if len(panels) == 1:
            y = multiply(panels[0]).float()
        else:
            y = torch.cat(list(self._panel_threads.map(multiply, panels)), dim=1)
        y = y if weight.scales is None else y * weight.scales
        return y if bias is None else y + bias

    def pack_experts(self, experts: Iterable[Sequence[Matrix]]) -> list[Weight]:
        """Packs each expert's matrix from its parts. The result is opaque, and only `expert_linear` reads it."""
        return [self.pack(*parts) for parts in experts]

    def route(self, scores: Tensor, experts_per_token: int, rows: Rows) -> Routing:
        """Chooses each row's experts from the router's [num_rows, num_experts] logits, and groups pairs by expert."""
        num_experts = scores.shape[1]
        # This is a stable sort, because topk may break a tie differently in another batch.
        best, chosen = (part[:, :experts_per_token] for part in scores.sort(dim=1, descending=True, stable=True))
        weights = (best - best[:, :1]).exp()
        experts = chosen.masked_fill(rows.positions[:, None] < 0, num_experts).flatten()
        ordered, order = experts.sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(num_experts + 1, device=self.device))
        return Routing(weights / tree_sum(weights)[:, None], experts, order, starts)

    def expert_linear(self, x: Tensor, weights: Sequence[Weight], routing: Routing) -> Tensor:
        """Multiplies each pair's row of x, which is [num_pairs, in_features], by its expert's matrix."""
        y = x.new_empty(len(x), weights[0].out_features)
        for weight, (start, stop) in zip(weights, pairwise(routing.starts.tolist()), strict=True):
            if stop > start:
                pairs = routing.order[start:stop]
                y[pairs] = self.linear(x[pairs], weight)
        return y

    def add_lora(self, y: Tensor, first_column: int, x: Tensor, stack: LoraStack, slots: Tensor) -> None:
        """Adds each row's LoRA delta to y, from `first_column` on. A row whose slot is negative has no adapter."""
        _, max_rank, width = stack.b.shape
        adapted = ((slots >= 0) & (stack.ranks[slots] > 0)).nonzero()[:, 0]
        for rows in adapted.split(max(1, _SCRATCH_ELEMENTS // (max_rank * max(width, x.shape[1])))):
            row_slots = slots[rows]
            inner = tree_sum(stack.a[row_slots] * x[rows, None]) * stack.scales[row_slots, None]  # [rows, max_rank]
            y[rows, first_column : first_column + width] += tree_sum(stack.b[row_slots] * inner[..., None], dim=1)

    def rescale(self, y: Tensor, first_column: int, factors: Tensor, slots: Tensor) -> None:
        """Multiplies y in place, from `first_column` on, by the gains of each row's slot, and adds the slot's shifts.

        factors: [num_slots + 1, 2, width] float32, gains then shifts. The last entry is the identity, for slot -1.
        """
        gains, shifts = factors[slots].unbind(1)
        y[:, first_column : first_column + factors.shape[2]].mul_(gains).add_(shifts)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        """Returns the RMS norm of x. An `addend` is first added to x in place, which fuses the residual connection."""
        if addend is not None:
            x += addend
        return _normalize(x, weight, eps)

    def norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> None:
        """Applies an RMS norm in place to each of a row's first heads (QK-norm). weights: [num_heads, head_dim]"""
        heads = x[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(_normalize(heads, weights, eps))

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """Returns silu(gate) * up, where gate and up are the two halves of each row."""
        gate, up = gate_up.chunk(2, dim=1)
        # F.silu is avoided, because it rounds the last few elements of a tensor differently from the others.
        return gate / (1 + (-gate).exp()) * up

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, rows: Rows, window: int) -> Tensor:
        """Applies RoPE, writes keys and values to the paged cache, and returns causal attention. It may overwrite qkv.

        qkv: [num_rows, (num_heads + 2 * num_kv_heads) * head_dim]
        cache: [num_blocks, num_kv_heads, 2, block_size, head_dim]; a back end may order the last two as it likes
        rope: [max_positions, 2, head_dim / 2], cosines then sines
        window: the length of the sliding window, or 0 for full attention
        """
        _, kv_heads, _, block_size, head_dim = cache.shape
        heads = qkv.view(len(qkv), -1, head_dim)
        first, second = heads[:, :-kv_heads].chunk(2, dim=-1)
        cos, sin = rope[rows.positions, None].unbind(2)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        keys_values = torch.stack([rotated[:, -kv_heads:], heads[:, -kv_heads:]], dim=2)
        blocks = rows.block_tables[rows.sequences, rows.positions // block_size]
        cache[blocks, :, :, rows.positions % block_size] = keys_values.to(cache.dtype)

        queries = rotated[:, :-kv_heads].unflatten(1, (kv_heads, -1))  # [num_rows, num_kv_heads, group, head_dim]
        size = max(1, _SCRATCH_ELEMENTS // (queries[0].numel() * (int(rows.positions.max()) + 1)))
        chunks = zip(queries.split(size), rows.positions.split(size), rows.sequences.split(size), strict=True)
        return torch.cat([_attend(q, cache, positions, rows.block_tables[ids], window) for q, positions, ids in chunks])

    def argmax(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Does what `choose` does, but leaves the token ids and probabilities on the device. keys: [num_rows, 2]"""
        noisy = (keys[:, 0] >= 0).nonzero()[:, 0]
        if len(noisy):
            scores = scores.clone()
            for part in noisy.split(8):  # The noise passes through float64, so only a few rows get it at a time.
                scores[part] += noise.gumbel(keys[part], scores.shape[1])
        best, token_ids = scores.max(dim=1)
        return token_ids.masked_fill(~best.isfinite(), NO_TOKEN), 1 / (scores - best[:, None]).exp_().sum(dim=1)

    def choose(self, scores: Tensor, keys: Sequence[tuple[int, int] | None]) -> list[Choice]:
        """Samples each row's token: the argmax of its scores plus its key's noise. The lowest id wins a tie.

        A row whose key is None gets no noise, which is greedy decoding.
        """
        columns = self.argmax(scores, self.upload([key or NO_NOISE for key in keys]))
        return [Choice(int(token_id), probability) for token_id, probability in torch.stack(columns, 1).tolist()]


def _normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (tree_sum(x * x)[..., None] / x.shape[-1] + eps).sqrt() * weight


def _attend(queries: Tensor, cache: Tensor, positions: Tensor, block_tables: Tensor, window: int) -> Tensor:
    _, _, _, block_size, head_dim = cache.shape
    context = torch.arange(int(positions.max()) + 1, device=cache.device)
    distance = positions[:, None] - context
    masked = ((distance < 0) | (distance >= window) if window else distance < 0)[:, :, None, None]
    gathered = cache[block_tables[:, context // block_size], :, :, context % block_size].float()
    # A masked slot may hold anything, and a zero weight would not cancel a NaN.
    keys, values = gathered.masked_fill_(masked[..., None], 0.0)[:, :, :, :, None].unbind(3)
    scores = tree_sum(keys * queries[:, None]) * head_dim**-0.5  # [num_rows, context, num_kv_heads, group]
    scores.masked_fill_(masked, -torch.inf)
    weights = (scores - scores.amax(dim=1, keepdim=True)).exp()
    return (tree_sum(weights[..., None] * values, dim=1) / tree_sum(weights, dim=1)[..., None]).flatten(1)
