"""One decoder for Llama, Mistral, Mixtral, Qwen2 and Qwen3, as one rank of a group sees it."""

import threading
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from operator import or_

import torch
from torch import Tensor

from ..core.config import RunnerConfig
from ..core.model_spec import HEAD, Shapes
from .adapters.slots import Work
from .adapters.weights import Adapter
from .batch import Batch, RowAdapters
from .checkpoint import Checkpoint
from .kernels.operands import Rows
from .kernels.reference import Kernels
from .layers import Layer
from .loader import Loader
from .parallel import Group
from .rope import rope_table
from .vocabulary import Embedding, Head

_MAX_REPEATED_ROWS = 32  # beyond this, shapes rarely recur and Python's share of a step is small


def empty_caches(config: RunnerConfig, kernels: Kernels, world_size: int, num_blocks: int) -> list[Tensor]:
    spec = config.spec
    shape = (num_blocks, max(1, spec.num_kv_heads // world_size), 2, config.block_size, spec.head_dim)
    return [kernels.empty(shape, getattr(torch, config.dtype)) for _ in range(spec.num_layers)]


class Decoder:
    def __init__(self, config: RunnerConfig, kernels: Kernels, group: Group) -> None:
        self.config, self.kernels, self.group = config, kernels, group
        checkpoint = Checkpoint.of_model(config.source, config.spec.tensor_shapes(), kernels.device)
        # A checkpoint may store its head even if that is tied.
        stored_head: Shapes = {f"{HEAD}.weight": (config.spec.vocab_size, config.spec.hidden_size)}
        checkpoint.check_fits(config.spec.tensor_shapes(), stored_head, config.source.name)
        loader = Loader(config, kernels, group, checkpoint)
        self.embedding = Embedding(loader)
        self._layers = [Layer(loader, layer) for layer in range(config.spec.num_layers)]
        self._norm = loader.norm("model.norm")
        self._adaptables = list(loader.adaptables)
        self.head = Head(loader, self.embedding)
        self._work: dict[int, int] = {}  # for each slot, a byte of `Work` for each adaptable
        self._eager_slots: set[int] = set()
        self._covering_key = 0
        self._loading = threading.Lock()  # two loads could both allocate what a module's slots share
        self._rope = rope_table(config.spec, config.max_model_len).to(kernels.device)
        self.caches: list[Tensor] = []
        # Routing to experts, and the process group's all-reduce, are torch code, which no recording would hold.
        self._can_repeat = not config.spec.num_experts and group.reduces_in_kernels
        self._version = object()  # stands for the caches, whose addresses a recording holds

    def allocate_cache(self, num_blocks: int) -> None:
        self.caches = empty_caches(self.config, self.kernels, self.group.size, num_blocks)
        self._version = object()
        self._covering_key = 0  # the graphs hold those addresses too

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """It may run on another thread, beside steps that do not use this slot."""
        with self._loading, self.kernels.for_loading_thread() as kernels:
            work = [part.load(slot, adapter, kernels) for part in self._adaptables]
            self.embedding.load(slot, adapter, kernels)
            self.head.load(slot, adapter, kernels)
        self._work[slot] = int.from_bytes(bytes(work))
        (self._eager_slots.add if Work.OWN_WEIGHTS in reduce(or_, work) else self._eager_slots.discard)(slot)

    def replay_key(self, adapters: RowAdapters) -> int | None:
        """Two batches run the same kernels in their layers if this is the same and not None.

        Which adapter a row has, only the device knows.
        """
        if not self._eager_slots.isdisjoint(adapters.in_use):
            return None
        return reduce(or_, (self._work.get(slot, 0) for slot in adapters.in_use), 0)

    def cover_with(self, slot: int) -> None:
        """Notes that every size of graph has been captured for the modules of this slot's adapter."""
        self._covering_key = self._work[slot]

    def graph_key(self, adapters: RowAdapters) -> int | None:
        """The `replay_key`, but for a mix of adapters on different modules, which takes the covering graphs if it can.

        Each such mix would otherwise need graphs of its own. A LoRA kernel does nothing for an adapter without its
        module, so a graph with more of them gives the same bits.
        """
        key = self.replay_key(adapters)
        if not key or self.embedding.is_adapted(adapters) or any(self._work[slot] == key for slot in adapters.in_use):
            return key
        return key if key & ~self._covering_key else self._covering_key

    def forward(self, batch: Batch) -> Tensor:
        """Caches every row's keys and values, and returns [num_rows, hidden_size] after the final norm."""
        return self.forward_tapped(batch, ())[0]

    def forward_tapped(
        self, batch: Batch, tapped_layers: Sequence[int], embedded: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Also returns the residual stream as it enters each of these layers."""
        rows, in_use, entering = batch.rows, batch.adapters.in_use, {}
        hidden = self.embedding(batch.token_ids, batch.adapters) if embedded is None else embedded.clone()
        may_repeat = self._can_repeat and len(batch.token_ids) <= _MAX_REPEATED_ROWS
        key = self.replay_key(batch.adapters) if may_repeat else None
        # A recording has one output, so the layers run in stretches from one tap to the next.
        for first, stop in pairwise(sorted({0, *tapped_layers, len(self._layers)})):
            if first in tapped_layers:
                entering[first] = hidden.clone()
            inputs = (hidden, rows.positions, rows.sequences, rows.block_tables, batch.adapters.slots)
            run = partial(self._run_layers, first, stop, in_use)
            hidden = (
                run(*inputs)
                if key is None
                else self.kernels.run_or_replay(run, (self._version, first, stop, key), *inputs)
            )
        self.group.check()
        return hidden, [entering[layer] for layer in tapped_layers]

    def _run_layers(self, first: int, stop: int, in_use: frozenset[int], residual: Tensor, *places: Tensor) -> Tensor:
        all_reduce = self.group.all_reduce
        rows, adapters, update = Rows(*places[:3]), RowAdapters(places[3], in_use), None
        for layer, cache in zip(self._layers[first:stop], self.caches[first:stop], strict=True):
            x = layer.attention_norm(residual, adapters, update)
            update = all_reduce(layer.attention(x, rows, adapters, cache, self._rope))
            update = all_reduce(layer.mlp(layer.mlp_norm(residual, adapters, update), rows, adapters))
        normalized = self._norm(residual, adapters, update)  # which is also what adds the last update
        return normalized if stop == len(self._layers) else residual
