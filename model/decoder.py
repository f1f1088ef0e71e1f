"""The decoder that runs every model family, as one rank of a tensor-parallel group sees it."""

import threading
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from operator import or_

from torch import Tensor

from ..core.cache_layout import PoolSizes
from ..core.config import RunnerConfig
from ..core.model_spec import Role
from ..core.siblings import MAX_SIBLINGS, sibling_rows
from .adapters.expert_slots import check_room
from .adapters.slots import AdapterOps
from .adapters.weights import Adapter
from .batch import Batch, RowAdapters
from .cache_scales import read_cache_scales
from .caches import Caches
from .kernels.operands import Rows
from .kernels.reference import Kernels
from .layers.decoder_layer import DecoderLayer
from .layers.embedding import Embeddings, Head
from .layers.norm import ResidualNorm
from .layers.per_layer_inputs import PerLayerInputs
from .loader import Loader
from .parallel import Addend, Group, Parts
from .quantization.registry import Quantizer
from .stored_weights import StoredWeights

# Larger batches are not recorded, because their shapes rarely recur and Python's share of their time is small.
_MAX_RECORDED_ROWS = 32


class Decoder:
    """One rank's shard of a model, with its caches and its adapter slots."""

    def __init__(self, config: RunnerConfig, kernels: Kernels, group: Group) -> None:
        self.config = config
        self.kernels = kernels
        self.group = group
        spec = config.spec
        weights = StoredWeights(config.source, spec, kernels.device, Quantizer(config, kernels))
        cache_scales = read_cache_scales(config, weights.checkpoint)
        weights.check()
        layout = weights.layout
        loader = Loader(config, kernels, group, weights.checkpoint, weights.running_format, cache_scales)

        self.embedding = Embeddings(loader)
        # Packing the head takes the most temporary memory, so it is done before the layers have taken theirs.
        is_tied = weights.stored_as(layout.head) == layout.embedding
        self.head = Head(loader, self.embedding.weight if is_tied else None)
        loader.adaptables.clear()  # The head is left out, because it runs outside `forward`.
        self._per_layer_inputs = spec.per_layer_inputs and PerLayerInputs(loader, spec.per_layer_inputs)
        self._layers = [DecoderLayer(loader, index) for index in range(spec.num_layers)]
        self._final_norm = ResidualNorm(loader, layout.name(Role.FINAL_NORM), spec.final_norm)
        self._adaptables = loader.adaptables
        num_spare_blocks = MAX_SIBLINGS if sibling_rows(config, kernels.name) else 0
        self.caches = Caches(config, [layer.mixer for layer in self._layers], num_spare_blocks)

        self.working_bytes = 0  # Adapters must leave this much for the steps. On a GPU, profiling measures it.
        self._slot_ops: dict[int, int] = {}  # A slot's integer holds one byte of `AdapterOps` for each adaptable.
        self._eager_slots: set[int] = set()  # The steps of these slots can be neither recorded nor captured.
        self._covering_key = 0
        self._load_lock = threading.Lock()  # Two concurrent loads could both allocate what a module's slots share.
        # A process group's all-reduce is torch code, which `Kernels.run_or_replay` would not record.
        self._is_recordable = group.reduces_in_kernels and all(layer.is_recordable for layer in self._layers)
        self._cache_version = object()  # A recording holds the caches' addresses, so its key includes this.

    def allocate_cache(self, sizes: PoolSizes) -> None:
        """Replaces the caches, which invalidates every recording and CUDA graph."""
        self.caches.allocate(sizes)
        self._cache_version = object()
        self._covering_key = 0

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Copies an adapter into a slot. Another thread may meanwhile run steps that do not use this slot."""
        with self._load_lock, self.kernels.for_loading_thread() as kernels:
            check_room(self._adaptables, slot, adapter, kernels.device, self.working_bytes)
            ops = [adaptable.load(slot, adapter, kernels) for adaptable in self._adaptables]
            self.embedding.load(slot, adapter, kernels)
            self.head.load(slot, adapter, kernels)
        self._slot_ops[slot] = int.from_bytes(bytes(ops))
        if AdapterOps.REPLACED_WEIGHTS in reduce(or_, ops):
            self._eager_slots.add(slot)
        else:
            self._eager_slots.discard(slot)

    def replay_key(self, adapters: RowAdapters) -> int | None:
        """Returns a key that is equal for batches that launch the same kernels, or None if a batch must run eagerly.

        The key does not say which row has which adapter, because the kernels read that from a tensor.
        """
        if not self._eager_slots.isdisjoint(adapters.in_use):
            return None
        return reduce(or_, (self._slot_ops.get(slot, 0) for slot in adapters.in_use), 0)

    def cover_with(self, slot: int) -> None:
        """Notes that CUDA graphs of every size have been captured for the modules that this slot's adapter changes."""
        self._covering_key = self._slot_ops[slot]

    def graph_key(self, adapters: RowAdapters) -> int | None:
        """Returns the key of the CUDA graph for a batch, which is usually its `replay_key`.

        A mix of adapters on different modules would need graphs of its own, so it uses those noted by `cover_with` if
        they include all its modules. A LoRA kernel does nothing for an adapter that lacks its module, so a graph with
        extra LoRA kernels gives the same bits.
        """
        key = self.replay_key(adapters)
        if not key or self.embedding.is_adapted(adapters):
            return key
        if any(self._slot_ops[slot] == key for slot in adapters.in_use):
            return key
        return key if key & ~self._covering_key else self._covering_key

    def forward(self, batch: Batch) -> Tensor:
        """Updates the caches, and returns the hidden states after the final norm, as [num_rows, hidden_size]."""
        return self.forward_tapped(batch, ())[0]

    def forward_tapped(
        self, batch: Batch, tapped_layers: Sequence[int], embedded: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Runs `forward`, and also returns the residual stream at the input of each tapped layer.

        The final norm counts as one more layer, and the head as the one after it.
        `embedded` is the output of `self.embedding`, if the caller has computed it already.
        """
        rows = batch.rows
        hidden, *more = embedded or self.embedding(batch.token_ids, batch.adapters)
        hidden = hidden.clone() if embedded else hidden
        if self._per_layer_inputs:  # Every segment below gets these as one more input.
            more = [self._per_layer_inputs(hidden, more[0], batch.adapters)]
        may_record = self._is_recordable and len(batch.token_ids) <= _MAX_RECORDED_ROWS
        key = self.replay_key(batch.adapters) if may_record else None
        taps = {}
        # A recording has one output, so the layers run in segments from one tap to the next.
        head = len(self._layers) + 1
        for first, stop in pairwise(sorted({0, *tapped_layers, head})):
            if first in tapped_layers:
                taps[first] = hidden * self.config.spec.residual_scale  # `ResidualNorm` explains this factor.
            inputs = (hidden, rows.positions, rows.sequences, rows.block_tables, batch.adapters.slots, *more)
            run = partial(self._run_layers, first, stop, batch.adapters)
            if key is None:
                hidden = run(*inputs)
            else:
                hidden = self.kernels.run_or_replay(run, (self._cache_version, first, stop, key), *inputs)
        self.group.check()
        taps[head] = hidden
        return hidden, [taps[layer] for layer in tapped_layers]

    def _run_layers(
        self,
        first: int,
        stop: int,
        batch_adapters: RowAdapters,
        residual: Tensor,
        positions: Tensor,
        sequences: Tensor,
        block_tables: Tensor,
        slots: Tensor,
        per_layer_inputs: Tensor | None = None,
    ) -> Tensor:
        """Runs a range of layers and returns the residual stream, normalized if the range includes the final norm."""
        rows = Rows(positions, sequences, block_tables)
        adapters = RowAdapters(slots, batch_adapters.in_use, batch_adapters.all_slots)
        output: Addend | None = None  # Each norm first adds the previous block's output to the residual stream.
        for index, layer in enumerate(self._layers[first:stop], first):
            own_rows, cache = self.caches.of_layer(index, rows)
            output = layer.mix(residual, output, own_rows, adapters, cache)
            output = layer.transform(residual, output, rows, adapters, per_layer_inputs)
        normalized = self._final_norm(residual, adapters, output)
        if stop > len(self._layers):
            return normalized
        return self.group.join_rows(residual[output.rows], output) if isinstance(output, Parts) else residual
