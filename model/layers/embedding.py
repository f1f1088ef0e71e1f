"""The embedding tables and the LM head.

The ranks split the model's vocabulary between them. Rank 0 also holds the tokens that adapters add.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.model_spec import Role
from ..adapters.slots import rows_by_slot
from ..adapters.weights import Adapter, LoraMatrices, TableRows, from_bits
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import Weight
from ..kernels.reference import Kernels
from ..loader import Loader
from .linear import Linear

_SUMMED_ROWS = 1024  # Only this many rows of a table are widened to float32 at once.


@dataclass(frozen=True, slots=True)
class _ReplacedRows:
    """The rows of the embedding that one adapter replaces or adds on this rank."""

    indices: Tensor  # [vocab_size]: each token's row in `weight`, or -1
    weight: Weight


@dataclass(frozen=True, slots=True)
class _EmbeddingLora:
    """One adapter's LoRA on the embedding. Every rank holds all of it."""

    a: Tensor  # [vocab_size, lora_rank] float32, multiplied by the LoRA's scale
    b: Weight
    gain: Tensor | None  # [hidden_size], for DoRA


class _Table:
    """One rank's shard of an embedding table, whose rows it multiplies by a constant."""

    def __init__(self, loader: Loader, role: Role, scale: float) -> None:
        self._kernels = loader.kernels
        self._group = loader.group
        self._dtype = loader.dtype
        self._name = loader.layout.name(role)
        self._vocab_size = loader.layout.modules[self._name].shape[0]
        self._scale = float(torch.tensor(scale).to(self._dtype)) if loader.spec.rounds_embedding_scale else scale
        self._share = loader.group.share(self._vocab_size)
        self.weight = loader.weight(Shard(self._name, self._share))
        self._adapted_slots: set[int] = set()
        self._replaced: dict[int, _ReplacedRows] = {}  # The key is a slot.
        self._loras: dict[int, _EmbeddingLora] = {}  # The key is a slot.

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        self._adapted_slots.discard(slot)
        self._replaced.pop(slot, None)
        self._loras.pop(slot, None)
        # A draft may propose a token that an adapter with a smaller vocabulary lacks, so cover the larger of the two.
        vocab_size = max(self._vocab_size, adapter.vocab_size)
        if (table := adapter.tables.get(self._name)) is not None:
            self._adapted_slots.add(slot)
            self._load_rows(slot, table, vocab_size, kernels)
        if (lora := adapter.modules.get(self._name)) is not None:
            self._adapted_slots.add(slot)
            gain = torch.tensor(adapter.gains[self._name], device=kernels.device) if adapter.gains else None
            self._load_lora(slot, lora, gain, vocab_size, kernels)

    def _load_rows(self, slot: int, table: TableRows, vocab_size: int, kernels: Kernels) -> None:
        parts = [table.between(self._share.start, self._share.stop)]
        if self._group.rank == 0:
            parts.append(table.between(self._vocab_size, vocab_size))
        if not (parts := [part for part in parts if len(part.token_ids)]):
            return
        token_ids = torch.cat([torch.tensor(part.token_ids) for part in parts])
        indices = torch.full((vocab_size,), -1)
        indices[token_ids] = torch.arange(len(token_ids))
        weight = kernels.pack(*(from_bits(part.values, self._dtype) for part in parts))
        self._replaced[slot] = _ReplacedRows(indices.to(kernels.device), weight)

    def _load_lora(self, slot: int, lora: LoraMatrices, gain: Tensor | None, vocab_size: int, kernels: Kernels) -> None:
        a = F.pad(torch.tensor(lora.a) * lora.scale, (0, vocab_size - lora.a.shape[1])).T.contiguous()
        b = kernels.pack(torch.tensor(lora.b).to(self._dtype))
        self._loras[slot] = _EmbeddingLora(a.to(kernels.device), b, gain)

    def is_adapted(self, adapters: RowAdapters) -> bool:
        return not self._adapted_slots.isdisjoint(adapters.in_use)

    def __call__(self, token_ids: Tensor, adapters: RowAdapters) -> Tensor:
        """Returns the tokens' rows on every rank."""
        x = self._look_up(token_ids, adapters)
        return x if self._scale == 1 else x.mul_(self._scale)

    def _base_rows(self, token_ids: Tensor) -> Tensor:
        """Returns the rows that this rank holds, and zeros for the other tokens."""
        on_other_rank = (token_ids < self._share.start) | (token_ids >= self._share.stop)
        x = self._kernels.embed((token_ids - self._share.start).masked_fill(on_other_rank, 0), self.weight)
        return x.masked_fill_(on_other_rank[:, None], 0.0)

    def _look_up(self, token_ids: Tensor, adapters: RowAdapters) -> Tensor:
        kernels = self._kernels
        if self._group.size == 1 and not self.is_adapted(adapters):
            return kernels.embed(token_ids, self.weight)
        x = self._base_rows(token_ids)
        for replaced, rows in rows_by_slot(self._replaced, adapters.weight_slots, adapters.in_use):
            indices = replaced.indices[token_ids[rows]]
            x[rows] = torch.where(indices[:, None] < 0, x[rows], kernels.embed(indices.clamp(min=0), replaced.weight))
        x = self._group.all_reduce(x)
        for lora, rows in rows_by_slot(self._loras, adapters.slots, adapters.in_use):
            adapted = x[rows] + kernels.linear(lora.a[token_ids[rows]], lora.b)
            x[rows] = adapted if lora.gain is None else adapted * lora.gain
        return x


class _PerLayerTable(_Table):
    """The table of the per-layer inputs, which PEFT does not save when an adapter adds tokens, unless it is asked to.

    A token without a row gets the mean row, as it does when transformers resizes the table to load that adapter.
    """

    def __init__(self, loader: Loader, scale: float) -> None:
        super().__init__(loader, Role.PER_LAYER_EMBEDDING, scale)
        self._mean_row = None
        if loader.config.max_loras and self._group.rank == 0:
            table = loader.checkpoint.read_unquantized(f"{self._name}.weight")
            total = torch.stack([rows.to(self._dtype).float().sum(0) for rows in table.split(_SUMMED_ROWS)]).sum(0)
            self._mean_row = (total / len(table)).to(self._dtype).to(self._kernels.device, torch.float32)

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        super().load(slot, adapter, kernels)
        if adapter.vocab_size > self._vocab_size:
            self._adapted_slots.add(slot)

    def _base_rows(self, token_ids: Tensor) -> Tensor:
        x = super()._base_rows(token_ids)
        return x if self._mean_row is None else torch.where(token_ids[:, None] < self._vocab_size, x, self._mean_row)


class Embeddings:
    """The tables in which a model looks up each token: its embedding, and any table of per-layer inputs."""

    def __init__(self, loader: Loader) -> None:
        spec = loader.spec
        scale = spec.embedding_scale / spec.residual_scale  # `ResidualNorm` explains the division.
        self._tables = [_Table(loader, Role.EMBEDDING, scale)]
        if spec.per_layer_inputs is not None:
            self._tables.append(_PerLayerTable(loader, spec.per_layer_inputs.width**0.5))
        self.weight = self._tables[0].weight  # A tied head shares this.

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        for table in self._tables:
            table.load(slot, adapter, kernels)

    def is_adapted(self, adapters: RowAdapters) -> bool:
        """True if any adapter in the batch changes a table."""
        return any(table.is_adapted(adapters) for table in self._tables)

    def __call__(self, token_ids: Tensor, adapters: RowAdapters) -> list[Tensor]:
        """Returns the tokens' rows in each table, on every rank. The first is the input of the first layer."""
        return [table(token_ids, adapters) for table in self._tables]


class Head:
    """One rank's shard of the LM head."""

    def __init__(self, loader: Loader, tied_weight: Weight | None) -> None:
        self._kernels = loader.kernels
        self._group = loader.group
        self._dtype = loader.dtype
        self._name = loader.layout.head
        self._vocab_size = loader.spec.vocab_size
        self._scale = loader.spec.logit_scale
        self._cap = loader.spec.logit_cap
        share = loader.group.share(self._vocab_size)
        self.first_id: int = share.start  # This token has the first column of this rank's logits.
        self._linear = Linear(loader, Shard(self._name, share), tied_weight=tied_weight)
        self._vocab_sizes: dict[int | None, int] = {}  # The key is a slot.
        self._added: dict[int, tuple[Weight, Tensor]] = {}  # Each slot's added tokens have a weight and a bias.

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        if self._linear.slots is not None:
            self._linear.slots.load(slot, adapter, kernels)
        self._vocab_sizes[slot] = adapter.vocab_size or self._vocab_size
        self._added.pop(slot, None)
        if adapter.vocab_size > self._vocab_size and self._group.rank == 0:
            self._added[slot] = self._merge_added_tokens(adapter, kernels)

    def _merge_added_tokens(self, adapter: Adapter, kernels: Kernels) -> tuple[Weight, Tensor]:
        """No other adapter uses the rows of added tokens, so the LoRA is merged into them."""
        name = self._name
        first = self._vocab_size
        rows = from_bits(adapter.tables[name].between(first, adapter.vocab_size).values, self._dtype).float()
        if (lora := adapter.modules.get(name)) is not None:
            rows.addmm_(torch.tensor(lora.b[first:]), torch.tensor(lora.a), alpha=lora.scale)
        if name in adapter.gains:
            rows *= torch.tensor(adapter.gains[name][first:, None])
        bias = torch.tensor(adapter.shifts[name][first:]) if name in adapter.shifts else torch.zeros(len(rows))
        return kernels.pack(rows.to(self._dtype)), bias.to(kernels.device)

    def vocab_size(self, slot: int | None) -> int:
        """Returns the vocabulary size of the adapter in a slot, or the base model's for None."""
        return self._vocab_sizes.get(slot, self._vocab_size)

    def __call__(self, hidden: Tensor, adapters: RowAdapters) -> Tensor | None:
        """Returns the logits of the base model's vocabulary on rank 0, and None on other ranks."""
        return self.gather(self.shard(hidden, adapters), hidden, None)

    def shard(self, hidden: Tensor, adapters: RowAdapters) -> Tensor:
        """Returns the logits of this rank's share of the base model's vocabulary."""
        return self._scale_and_cap(self._linear(hidden, adapters))

    def gather(self, shard: Tensor, hidden: Tensor, slot: int | None) -> Tensor | None:
        """Joins the shards on rank 0, into logits over the vocabulary of this slot. Other ranks get None."""
        logits = self._group.gather_columns(shard, self._vocab_size)
        if logits is None or slot is None:
            return logits
        if slot in self._added:
            return torch.cat([logits, self._scale_and_cap(self._kernels.linear(hidden, *self._added[slot]))], dim=1)
        return logits[:, : self.vocab_size(slot)].contiguous()

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits.mul_(self._scale)
        if self._cap is not None:
            self._kernels.soft_cap(logits, self._cap)
        return logits
