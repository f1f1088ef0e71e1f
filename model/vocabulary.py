"""The embedding and the head. The ranks split the model's tokens, and rank 0 has those that adapters add."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.model_spec import EMBEDDING, HEAD
from .adapters.slots import Shard, with_rows
from .adapters.weights import Adapter, from_bits
from .batch import RowAdapters
from .kernels.operands import Weight
from .kernels.reference import Kernels
from .loader import Loader


@dataclass(frozen=True, slots=True)
class _OwnRows:
    places: Tensor  # [vocab_size]: each token's row in the weight, or -1
    weight: Weight


@dataclass(frozen=True, slots=True)
class _EmbeddingLora:
    down: Tensor  # [vocab_size, lora_rank] float32, scaled
    up: Weight
    gain: Tensor | None


class Embedding:
    def __init__(self, loader: Loader) -> None:
        self._kernels, self._group, self._dtype = loader.kernels, loader.group, loader.dtype
        self._size, self._share = loader.spec.vocab_size, loader.group.share(loader.spec.vocab_size)
        self.weight = loader.weight(Shard(EMBEDDING, self._share))
        self._adapted: set[int] = set()
        self._rows: dict[int, _OwnRows] = {}
        self._loras: dict[int, _EmbeddingLora] = {}

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        self._adapted.discard(slot)
        self._rows.pop(slot, None)
        self._loras.pop(slot, None)
        size = max(self._size, adapter.vocab_size)  # a draft may guess a token that a smaller vocabulary lacks
        if (table := adapter.tables.get(EMBEDDING)) is not None:
            self._adapted.add(slot)
            spans = [(self._share.start, self._share.stop), *[(self._size, size)] * (self._group.rank == 0)]
            if parts := [part for span in spans if len((part := table.between(*span)).token_ids)]:
                token_ids, places = torch.cat([torch.tensor(part.token_ids) for part in parts]), torch.full((size,), -1)
                places[token_ids] = torch.arange(len(token_ids))
                weight = kernels.pack(*(from_bits(part.values, self._dtype) for part in parts))
                self._rows[slot] = _OwnRows(places.to(kernels.device), weight)
        if (lora := adapter.modules.get(EMBEDDING)) is not None:
            self._adapted.add(slot)
            down = F.pad(torch.tensor(lora.a) * lora.scale, (0, size - lora.a.shape[1])).T.contiguous()
            gain = torch.tensor(adapter.gains[EMBEDDING], device=kernels.device) if adapter.gains else None
            up = kernels.pack(torch.tensor(lora.b).to(self._dtype))
            self._loras[slot] = _EmbeddingLora(down.to(kernels.device), up, gain)

    def is_adapted(self, adapters: RowAdapters) -> bool:
        return not self._adapted.isdisjoint(adapters.in_use)

    def __call__(self, token_ids: Tensor, adapters: RowAdapters) -> Tensor:
        kernels, share = self._kernels, self._share
        if self._group.size == 1 and not self.is_adapted(adapters):
            return kernels.embed(token_ids, self.weight)
        elsewhere = (token_ids < share.start) | (token_ids >= share.stop)
        x = kernels.embed((token_ids - share.start).masked_fill(elsewhere, 0), self.weight)
        x.masked_fill_(elsewhere[:, None], 0.0)
        for own, rows in with_rows(self._rows, adapters.slots, adapters.in_use):
            places = own.places[token_ids[rows]]
            x[rows] = torch.where(places[:, None] < 0, x[rows], kernels.embed(places.clamp(min=0), own.weight))
        x = self._group.all_reduce(x)
        for lora, rows in with_rows(self._loras, adapters.slots, adapters.in_use):
            adapted = x[rows] + kernels.linear(lora.down[token_ids[rows]], lora.up)
            x[rows] = adapted if lora.gain is None else adapted * lora.gain
        return x


class Head:
    def __init__(self, loader: Loader, embedding: Embedding) -> None:
        self._kernels, self._group, self._dtype = loader.kernels, loader.group, loader.dtype
        self._size, first = loader.spec.vocab_size, len(loader.adaptables)
        tied = None if f"{HEAD}.weight" in loader.checkpoint.shapes else embedding.weight
        self._linear = loader.linear(Shard(HEAD, loader.group.share(self._size)), weight=tied)
        self._slots = loader.adaptables[first:]
        self._sizes: dict[int | None, int] = {}
        self._added: dict[int, tuple[Weight, Tensor]] = {}  # with the bias

    def load(self, slot: int, adapter: Adapter, kernels: Kernels) -> None:
        for slots in self._slots:
            slots.load(slot, adapter, kernels)
        self._sizes[slot] = adapter.vocab_size or self._size
        self._added.pop(slot, None)
        if adapter.vocab_size <= self._size or self._group.rank > 0:
            return
        # These rows are the adapter's alone, so its A and B are merged into them.
        rows = from_bits(adapter.tables[HEAD].between(self._size, adapter.vocab_size).values, self._dtype).float()
        if (lora := adapter.modules.get(HEAD)) is not None:
            rows.addmm_(torch.tensor(lora.b[self._size :]), torch.tensor(lora.a), alpha=lora.scale)
        if HEAD in adapter.gains:
            rows *= torch.tensor(adapter.gains[HEAD][self._size :, None])
        bias = torch.tensor(adapter.shifts[HEAD][self._size :]) if HEAD in adapter.shifts else torch.zeros(len(rows))
        self._added[slot] = kernels.pack(rows.to(self._dtype)), bias.to(kernels.device)

    def vocab_size(self, slot: int | None) -> int:
        return self._sizes.get(slot, self._size)

    def __call__(self, hidden: Tensor, adapters: RowAdapters) -> Tensor | None:
        """On rank 0, and None on the others. A row's logits are its first `vocab_size` columns."""
        logits = self._group.gather_columns(self._linear(hidden, adapters), self._size)
        if logits is None or not (added := list(with_rows(self._added, adapters.slots, adapters.in_use))):
            return logits
        logits = F.pad(logits, (0, max(len(bias) for (_, bias), _ in added)), value=-torch.inf)
        for (weight, bias), rows in added:
            logits[rows, self._size : self._size + len(bias)] = self._kernels.linear(hidden[rows], weight, bias)
        return logits
