"""One decoder for Llama, Mistral, Mixtral, Qwen2 and Qwen3, as one rank of a group sees it."""

import torch
from torch import Tensor

from ..core.config import RunnerConfig
from ..core.model_spec import EMBEDDING, HEAD
from .adapter import Adapter
from .batch import Batch, RowAdapters
from .kernels.reference import Kernels
from .layers import Layer
from .linear import Shard
from .loader import Loader
from .parallel import Group
from .rope import rope_table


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

    def allocate_cache(self, num_blocks: int) -> None:
        spec, dtype = self.config.spec, getattr(torch, self.config.dtype)
        shape = (num_blocks, max(1, spec.num_kv_heads // self.group.size), 2, self.config.block_size, spec.head_dim)
        # Left unwritten, so that on CPU a block takes memory only once it has been used.
        self._caches = [torch.empty(shape, dtype=dtype, device=self.kernels.device) for _ in self._layers]

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for linear in self._linears:
            linear.load_adapter(slot, adapter.modules)

    def forward(self, batch: Batch) -> Tensor:
        """Caches every row's keys and values, and returns [num_rows, hidden_size] after the final norm."""
        norm, all_reduce, eps = self.kernels.rms_norm, self.group.all_reduce, self.config.spec.norm_eps
        residual, update = self._embed(batch.token_ids), None
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = norm(residual, layer.attention_norm, eps, update)
            update = all_reduce(layer.attention(x, batch, cache, self._rope))
            x = norm(residual, layer.mlp_norm, eps, update)
            update = all_reduce(layer.mlp(x, batch.adapters))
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
