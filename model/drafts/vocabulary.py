"""What a speculator takes from the target's vocabulary: its ids, and any embedding or head that it lacks itself."""

import re
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...core.config import AnyDraftConfig
from ...core.errors import ModelError
from ...core.model_spec import ModelSpec, Role
from ..checkpoint import Checkpoint, Shard
from ..kernels.operands import Weight
from ..kernels.reference import Kernels
from ..layout import Layout
from ..loader import Loader
from ..parallel import Group
from ..quantization.registry import Quantizer
from ..stored_weights import StoredWeights


def table_pattern(target: ModelSpec) -> str:
    """Returns a regular expression for the tensors of the target's embedding and head, under any prefix."""
    layout = Layout(target)
    names = (re.escape(module.rpartition(".")[2]) for module in (layout.embedding, layout.head))
    return rf"(?<![^.])({'|'.join(names)})\."


class TargetTables:
    """The target's embedding and head, quantized as the draft's settings say. Their files are read on first use."""

    def __init__(self, config: AnyDraftConfig, kernels: Kernels) -> None:
        self._pattern = table_pattern(config.target.spec)
        source = replace(config.target.source, tensor_pattern=self._pattern)
        spec = replace(config.target.spec, layers=(), per_layer_inputs=None)
        self._config = replace(config.decoder_config(spec), source=source)
        self._kernels = kernels

    def _if_table(self, name: str) -> str | None:
        return name if re.search(self._pattern, name) else None

    @cached_property
    def _stored(self) -> StoredWeights:
        config = self._config
        quantizer = Quantizer(config, self._kernels)
        stored = StoredWeights(config.source, config.spec, self._kernels.device, quantizer, self._if_table)
        stored.check(without=(stored.layout.name(Role.FINAL_NORM),))
        return stored

    @cached_property
    def loader(self) -> Loader:
        stored = self._stored
        return Loader(self._config, self._kernels, Group(self._kernels), stored.checkpoint, stored.running_format)

    @property
    def is_tied(self) -> bool:
        return self._stored.stored_as(self._stored.layout.head) == self._stored.layout.embedding

    def _load(self, module: str) -> Weight:
        return self.loader.weight(Shard(module, slice(0, self._config.spec.vocab_size)))

    @cached_property
    def embedding(self) -> Weight:
        """The embedding's matrix, without the target's scale."""
        return self._load(self._stored.layout.embedding)

    @cached_property
    def head(self) -> Weight:
        """The head's matrix, without the target's scale and soft cap."""
        return self.embedding if self.is_tied else self._load(self._stored.layout.head)


def load_target_ids(config: AnyDraftConfig, checkpoint: Checkpoint, draft_vocab_size: int) -> Tensor:
    """Returns the target's id for each token of the draft's vocabulary. `d2t` holds the differences between the ids."""
    vocab_size = config.target.spec.vocab_size
    ids = torch.arange(draft_vocab_size)
    if "d2t" in checkpoint.shapes:
        ids += checkpoint.read("d2t").long()
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ModelError(
            f"d2t of {config.source.name} leads to ids from {int(ids.min())} to {int(ids.max())}, but the target's "
            f"vocabulary size is {vocab_size}"
        )
    return ids
