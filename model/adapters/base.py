"""The two things that reading an adapter needs of the base weights, which only the target's nodes have."""

import hashlib
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ...core.config import RunnerConfig
from ...core.model_spec import EMBEDDING, HEAD
from ..checkpoint import Checkpoint
from .weights import Adapter, Floats, from_bits

BAND_ROWS = 64
_NORM_ROWS = 256  # of a merged weight, which exist at once


class Base(Protocol):
    def table_prints(self, table: str) -> list[bytes]:
        """The `band_prints` of the model's embedding or head."""

    def merged_norms(self, adapter: Adapter) -> dict[str, Floats]:
        """For DoRA: of each output's weights in W + scale * B A, for every module that the adapter has."""


def band_prints(table: Tensor, dtype: torch.dtype) -> list[bytes]:
    bands = (band.to(dtype).contiguous().view(torch.uint8).numpy() for band in table.split(BAND_ROWS))
    return [hashlib.sha256(band.data).digest() for band in bands]


class BaseWeights:
    """It reads the checkpoint, since a rank holds only its own slices, and in its kernels' layout."""

    def __init__(self, config: RunnerConfig) -> None:
        self._config, self._dtype = config, getattr(torch, config.dtype)
        self._prints: dict[str, list[bytes]] = {}

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint.of_model(self._config.source, self._config.spec.tensor_shapes())

    def _name(self, module: str) -> str:
        is_tied = module == HEAD and f"{HEAD}.weight" not in self._checkpoint.shapes
        return f"{EMBEDDING if is_tied else module}.weight"

    def table_prints(self, table: str) -> list[bytes]:
        if (name := self._name(table)) not in self._prints:
            self._prints[name] = band_prints(self._checkpoint.read(name), self._dtype)
        return self._prints[name]

    def _rows(self, adapter: Adapter, module: str, start: int, stop: int) -> Tensor:
        """Of the weight that lies under the adapter's A and B."""
        if (own := adapter.tensors.get(f"{module}.weight")) is not None:
            return from_bits(own[start:stop], self._dtype).float()
        length, width = self._checkpoint.shapes[name := self._name(module)]
        rows = torch.zeros(stop - start, width)
        if start < length:
            rows[: length - start] = self._checkpoint.read(name, slice(start, min(stop, length))).to(self._dtype)
        if module in adapter.tables:
            patch = adapter.tables[module].between(start, stop)
            rows[torch.tensor(patch.token_ids) - start] = from_bits(patch.values, self._dtype).float()
        return rows

    def merged_norms(self, adapter: Adapter) -> dict[str, Floats]:
        norms = {}
        for module, lora in adapter.modules.items():
            a, b = torch.tensor(lora.a), torch.tensor(lora.b)
            if module == EMBEDDING:  # stored as [in, out]
                a, b = b.T, a.T
            squares = []
            for start in range(0, len(b), _NORM_ROWS):
                up = b[start : start + _NORM_ROWS]
                merged = self._rows(adapter, module, start, start + len(up)).addmm_(up, a, alpha=lora.scale)
                squares.append(merged.square_().sum(dim=0 if module == EMBEDDING else 1))
            norms[module] = (torch.stack(squares).sum(0) if module == EMBEDDING else torch.cat(squares)).sqrt().numpy()
        return norms
