"""One decoder for Llama, Mistral, Mixtral, Qwen2 and Qwen3, as one rank of a group sees it."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from operator import or_

import torch
from torch import Tensor

from ..core.config import RunnerConfig
from ..core.model_spec import EMBEDDING, HEAD, Shapes
from .adapter import Adapter
from .batch import Batch, RowAdapters
from .checkpoint import Checkpoint
from .hub import fetch_weights
from .kernels.operands import Rows
from .kernels.reference import Kernels
from .layers import Layer
from .linear import Shard
from .loader import Loader
from .parallel import Group
from .rope import rope_table

_MAX_REPEATED_ROWS = 32  # beyond this, shapes rarely recur and Python's share of a step is small


def empty_caches(config: RunnerConfig, kernels: Kernels, world_size: int, num_blocks: int) -> list[Tensor]:
    spec = config.spec
    shape = (num_blocks, max(1, spec.num_kv_heads // world_size), 2, config.block_size, spec.head_dim)
    return [kernels.empty(shape, getattr(torch, config.dtype)) for _ in range(spec.num_layers)]


class Decoder:
    def __init__(self, config: RunnerConfig, kernels: Kernels, group: Group) -> None:
        self.config, self.kernels, self.group = config, kernels, group
        checkpoint = Checkpoint(fetch_weights(config.source))
        # A checkpoint may store its head even if that is tied.
        stored_head: Shapes = {f"{HEAD}.weight": (config.spec.vocab_size, config.spec.hidden_size)}
        checkpoint.check_fits(config.spec.tensor_shapes(), stored_head, config.source.name)
        loader = Loader(config, kernels, group, checkpoint)
        self._vocab = group.share(config.spec.vocab_size)
        self._embedding = loader.weight(Shard(EMBEDDING, self._vocab))
        self._layers = [Layer(loader, layer) for layer in range(config.spec.num_layers)]
        self._norm = loader.vector("model.norm.weight")
        has_head = f"{HEAD}.weight" in loader.checkpoint.shapes
        self._head = loader.linear(Shard(HEAD, self._vocab), weight=None if has_head else self._embedding)
        self._loras = loader.loras
        self._filled: dict[int, int] = {}  # for each slot, a bit for each of these
        self._rope = rope_table(config.spec, config.max_model_len).to(kernels.device)
        self._caches: list[Tensor] = []
        # Routing to experts, and the process group's all-reduce, are torch code, which no recording would hold.
        self._can_repeat = not config.spec.num_experts and group.reduces_in_kernels
        self._version = object()  # stands for the caches, whose addresses a recording holds

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches = empty_caches(self.config, self.kernels, self.group.size, num_blocks)
        self._version = object()

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for lora in self._loras:
            lora.load(slot, adapter.modules.get(lora.shard.module))
        self._filled[slot] = sum(1 << index for index, lora in enumerate(self._loras) if slot in lora.filled)

    def adapted_modules(self, adapters: RowAdapters) -> int:
        """Two batches run the same kernels if this is the same: which adapter a row has, only the device knows."""
        return reduce(or_, (self._filled.get(slot, 0) for slot in adapters.in_use), 0)

    def forward(self, batch: Batch) -> Tensor:
        """Caches every row's keys and values, and returns [num_rows, hidden_size] after the final norm."""
        return self.forward_tapped(batch, ())[0]

    def forward_tapped(self, batch: Batch, tapped_layers: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Also returns the residual stream as it enters each of these layers."""
        rows, in_use = batch.rows, batch.adapters.in_use
        hidden, entering = self._embed(batch.token_ids), {}
        # A recording has one output, so the layers run in stretches from one tap to the next.
        for first, stop in pairwise(sorted({0, *tapped_layers, len(self._layers)})):
            if first in tapped_layers:
                entering[first] = hidden.clone()
            inputs = (hidden, rows.positions, rows.sequences, rows.block_tables, batch.adapters.slots)
            run = partial(self._run_layers, first, stop, in_use)
            if self._can_repeat and len(batch.token_ids) <= _MAX_REPEATED_ROWS:
                key = (self._version, first, stop, self.adapted_modules(batch.adapters))
                hidden = self.kernels.repeat(run, key, *inputs)
            else:
                hidden = run(*inputs)
        self.group.check()
        return hidden, [entering[layer] for layer in tapped_layers]

    def _run_layers(self, first: int, stop: int, in_use: frozenset[int], residual: Tensor, *places: Tensor) -> Tensor:
        norm, all_reduce, eps = self.kernels.rms_norm, self.group.all_reduce, self.config.spec.norm_eps
        rows, adapters, update = Rows(*places[:3]), RowAdapters(places[3], in_use), None
        for layer, cache in zip(self._layers[first:stop], self._caches[first:stop], strict=True):
            x = norm(residual, layer.attention_norm, eps, update)
            update = all_reduce(layer.attention(x, rows, adapters, cache, self._rope))
            x = norm(residual, layer.mlp_norm, eps, update)
            update = all_reduce(layer.mlp(x, rows, adapters))
        normalized = norm(residual, self._norm, eps, update)  # which is also what adds the last update
        return normalized if stop == len(self._layers) else residual

    def logits(self, hidden: Tensor, adapters: RowAdapters) -> Tensor | None:
        """[num_rows, vocab_size] on rank 0, and None on the others."""
        return self.group.gather_columns(self._head(hidden, adapters), self.config.spec.vocab_size)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.kernels.embed(token_ids, self._embedding)
        elsewhere = (token_ids < self._vocab.start) | (token_ids >= self._vocab.stop)
        rows = self.kernels.embed((token_ids - self._vocab.start).masked_fill(elsewhere, 0), self._embedding)
        return self.group.all_reduce(rows.masked_fill_(elsewhere[:, None], 0.0))
