"""The caches of a decoder's layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from ..core.cache_layout import CacheKind, PoolSizes, cache_kinds, cache_owners
from ..core.config import RunnerConfig
from .batch import TABLE_OF_KIND
from .kernels.operands import Rows
from .layers.decoder_layer import Mixer


class Caches:
    """Allocates each mixer's cache, and pairs it with the block tables that index it."""

    def __init__(self, config: RunnerConfig, mixers: Sequence[Mixer], num_spare_blocks: int) -> None:
        """Spare blocks are the siblings' scratch, and no part of a pool."""
        self._num_spare_blocks = num_spare_blocks
        self._mixers = mixers
        self._block_size = config.block_size
        self._owners = cache_owners(config.spec)
        self._kinds = cache_kinds(config.spec, config.max_model_len)
        self._tensors: dict[int, Tensor] = {}  # The key is a layer that has a cache of its own.
        self._spare: dict[int, Tensor] = {}

    def allocate(self, sizes: PoolSizes) -> None:
        self._tensors = {layer: self._mixers[layer].empty_cache(sizes.of(kind)) for layer, kind in self._kinds.items()}
        num_spare = self._num_spare_blocks if sizes.num_blocks else 0  # A sleeping engine keeps none.
        self._spare = {layer: self._mixers[layer].empty_cache(num_spare) for layer in self._kinds if num_spare}

    def of_layer(self, layer: int, rows: Rows) -> tuple[Rows, Tensor]:
        """Returns the rows as this layer's mixer takes them, and the cache that it uses."""
        owner = self._owners[layer]
        tables = rows.block_tables
        if tables.ndim == 3:
            tables = tables[TABLE_OF_KIND[self._kinds[owner]]]
        else:
            assert self._kinds[owner] is not CacheKind.STATE, "`flatten` needs the layout of a recurrent model"
        return replace(rows, block_tables=tables, spare_blocks=self._spare.get(owner)), self._tensors[owner]

    def keep_sibling(self, rows: Rows, row: int) -> None:
        """Puts an accepted sibling's spare block in the place of the block that it has copied."""
        place = (..., ~int(rows.sequences[row]), int(rows.positions[row]) // self._block_size)
        blocks = rows.block_tables[place].reshape(-1).tolist()  # A hybrid model has one for each kind of cache.
        for layer, cache in self._tensors.items():
            kind = TABLE_OF_KIND[self._kinds[layer]] if len(blocks) > 1 else 0
            cache[blocks[kind]] = self._spare[layer][len(rows.positions) - 1 - row]

    def of_kind(self, kind: CacheKind) -> list[Tensor]:
        return [tensor for layer, tensor in self._tensors.items() if self._kinds[layer] is kind]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors.values())
