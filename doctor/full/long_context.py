"""This part of the stage `shapes` checks attention over a long context.

Prefill, decoding and verification must agree bit for bit, and all must be close to a float64 answer.
"""

from functools import partial

import torch
from torch import Tensor

from ...core.model_spec import AttentionSpec, ModelSpec
from ...model.kernels.operands import Rows
from ...model.layers.rotary import rope_table
from .. import models
from .comparing import check_close, check_equal, in_graph
from .scale import BLOCK_SIZE
from .stage import Stage

_VERIFIED_ROWS = 9  # A verification step has the last token and eight draft tokens.


class _Sequence:
    """A sequence of random queries, keys and values. Its blocks are shuffled, and start beyond `min_pool_elements`."""

    def __init__(self, stage: Stage, spec: AttentionSpec, qkv: Tensor, min_pool_elements: int = 0) -> None:
        self._stage = stage
        self._spec = spec
        self._qkv = qkv
        self._rope = rope_table(spec, len(qkv)).to(stage.device)
        block = torch.Size((spec.num_kv_heads, 2, BLOCK_SIZE, spec.head_dim))
        first = -(-min_pool_elements // block.numel())
        count = -(-len(qkv) // BLOCK_SIZE)
        self._cache = stage.kernels.empty((first + count, *block), stage.dtype)
        self._cache[first:].fill_(torch.nan)  # Reading a slot before it is written then gives NaN.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        self._table = (first + order[None]).to(stage.device)

    def attend(self, start: int, stop: int) -> Tensor:
        positions = torch.arange(start, stop, device=self._stage.device)
        rows = Rows(positions, torch.zeros_like(positions), self._table)
        return self._stage.kernels.attention(self._qkv[start:stop].clone(), self._cache, self._rope, rows, 0)

    def prefill(self) -> Tensor:
        length = len(self._qkv)
        chunk = self._stage.scale.step_tokens
        return torch.cat([self.attend(start, min(length, start + chunk)) for start in range(0, length, chunk)])

    def exact(self, position: int) -> Tensor:
        """Returns one position's attention output, computed in float64."""
        spec = self._spec
        heads = self._qkv[: position + 1].view(position + 1, -1, spec.head_dim)
        queries, keys, values = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)

        def rotated(x: Tensor, rope: Tensor) -> Tensor:
            first, second = x.double().chunk(2, dim=-1)
            cos, sin = rope.double()[:, None].unbind(2)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        query = rotated(queries[-1:], self._rope[position : position + 1]).view(spec.num_kv_heads, -1, spec.head_dim)
        scores = torch.einsum("kgd,tkd->kgt", query, rotated(keys, self._rope[: position + 1])) * spec.head_dim**-0.5
        return torch.einsum("kgt,tkd->kgd", scores.softmax(dim=-1), values.double()).flatten()


def check_long_context(stage: Stage, spec: ModelSpec, name: str) -> None:
    scale = stage.scale
    length = scale.long_context
    with stage.attempt(name):
        qkv = stage.normal(length, models.layer_matrices(spec)["qkv"][0]).float()
        sequence = _Sequence(stage, models.attention_of(spec), qkv)
        prefilled = sequence.prefill()
        positions = [0, scale.short_context - 1, 63, 64, scale.step_tokens, length - _VERIFIED_ROWS, length - 1]
        with stage.check(f"{name} against float64, up to {length} tokens") as details:
            exact = torch.stack([sequence.exact(position) for position in positions])
            details["error"] = check_close(prefilled[positions], exact, stage.dtype)

        steps = [(start, min(length, start + count)) for start in positions for count in (1, _VERIFIED_ROWS)]
        with stage.check(f"{name} has the same bits in prefill, decoding and verification"):
            for start, stop in steps + [(length - count, length) for count in scale.row_counts]:
                check_equal(sequence.attend(start, stop), prefilled[start:stop], f"positions {start} to {stop - 1}")
        with stage.check(f"{name} has the same bits in a graph"):
            for start, stop in steps[-3:]:
                replayed = in_graph(stage, partial(sequence.attend, start, stop))
                check_equal(replayed, prefilled[start:stop], f"positions {start} to {stop - 1}")

        with stage.check(f"{name} has the same bits beyond element {scale.pool_elements} of a pool"):
            end = scale.step_tokens
            high = _Sequence(stage, models.attention_of(spec), qkv[:end], scale.pool_elements)
            check_equal(high.prefill(), prefilled[:end], "prefill")
            check_equal(high.attend(end - 1, end), prefilled[end - 1 : end], "decoding")
