"""One decoder for Llama, Mistral, Mixtral, Qwen2 and Qwen3, as one rank of a group sees it."""

from functools import partial

import torch
from torch import Tensor

from ..core.config import RunnerConfig
from ..core.model_spec import EMBEDDING, HEAD
from .adapter import Adapter
from .batch import Batch, RowAdapters
from .kernels.operands import Rows
from .kernels.reference import Kernels
from .layers import Layer
from .linear import Shard
from .loader import Loader
from .parallel import Group
from .rope import rope_table

_MAX_REPEATED_ROWS = 32  # beyond this, shapes rarely recur and Python's share of a step is small


class Decoder:
    def __init__(self, config: RunnerConfig, kernels: Kernels, group: Group) -> None:
        self.config, self.kernels, self.group = config, kernels, group
        loader = Loader(config, kernels, group)
        self._vocab = group.share(config.spec.vocab_size)
        self._embedding = loader.weight(Shard(EMBEDDING, self._vocab))
        self._layers = [Layer(loader, layer) for layer in range(config.spec.num_layers)]
        self._norm = loader.vector("model.norm.weight")
        has_head = f"{HEAD}.weight" in loader.checkpoint.shapes
        self._head = loader.linear(Shard(HEAD, self._vocab), weight=None if has_head else self._embedding)
        self._linears = loader.linears
        self._rope = rope_table(config.spec, config.max_model_len).to(kernels.device)
        self._caches: list[Tensor] = []
        # Routing to experts, and the process group's all-reduce, are torch code, which no recording would hold.
        self._can_repeat = not config.spec.num_experts and group.reduces_in_kernels
        self._version = object()  # stands for what a recording depends on besides the batch

    def allocate_cache(self, num_blocks: int) -> None:
        spec, dtype = self.config.spec, getattr(torch, self.config.dtype)
        shape = (num_blocks, max(1, spec.num_kv_heads // self.group.size), 2, self.config.block_size, spec.head_dim)
        self._caches = [self.kernels.empty(shape, dtype) for _ in self._layers]
        self._version = object()

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for linear in self._linears:
            linear.load_adapter(slot, adapter.modules)
        self._version = object()

    def forward(self, batch: Batch) -> Tensor:
        """Caches every row's keys and values, and returns [num_rows, hidden_size] after the final norm."""
        rows, in_use = batch.rows, batch.adapters.in_use
        inputs = (self._embed(batch.token_ids), rows.positions, rows.sequences, rows.block_tables, batch.adapters.slots)
        run = partial(self._run_layers, in_use)
        if self._can_repeat and len(batch.token_ids) <= _MAX_REPEATED_ROWS:
            hidden = self.kernels.repeat(run, (self._version, in_use), *inputs)
        else:
            hidden = run(*inputs)
        self.group.check()
        return hidden

    def _run_layers(
        self, in_use: frozenset[int], residual: Tensor, positions: Tensor, owners: Tensor, tables: Tensor, slots: Tensor
    ) -> Tensor:
        norm, all_reduce, eps = self.kernels.rms_norm, self.group.all_reduce, self.config.spec.norm_eps
        rows, adapters, update = Rows(positions, owners, tables), RowAdapters(slots, in_use), None
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = norm(residual, layer.attention_norm, eps, update)
            update = all_reduce(layer.attention(x, rows, adapters, cache, self._rope))
            x = norm(residual, layer.mlp_norm, eps, update)
            update = all_reduce(layer.mlp(x, adapters))
        return norm(residual, self._norm, eps, update)

    def logits(self, hidden: Tensor, adapters: RowAdapters) -> Tensor | None:
        """[num_rows, vocab_size] on rank 0, and None on the others."""
        return self.group.gather_columns(self._head(hidden, adapters), self.config.spec.vocab_size)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.kernels.embed(token_ids, self._embedding)
        elsewhere = (token_ids < self._vocab.start) | (token_ids >= self._vocab.stop)
        rows = self.kernels.embed((token_ids - self._vocab.start).masked_fill(elsewhere, 0), self._embedding)
        return self.group.all_reduce(rows.masked_fill_(elsewhere[:, None], 0.0))
