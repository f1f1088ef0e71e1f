"""The backbone of the block drafters, which guess several tokens in one pass.

The anchor is the newest token, which the target has chosen but not read. A block is the anchor followed by mask tokens,
at the positions that the next tokens will have. Its slots attend to each other and to a cache of the text before the
anchor. That cache is a projection of the target's states, so the text never runs through the layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...core.cache_layout import PoolSizes
from ...core.config import AnyDraftConfig, DraftConfig
from ...core.model_spec import AttentionSpec, GatedMlpSpec, Role, Shapes
from ..batch import NO_ADAPTERS, Batch
from ..checkpoint import CPU, Checkpoint
from ..kernels.operands import Rows
from ..kernels.reference import Kernels
from ..layers.block_attention import BlockAttention
from ..layers.mlp import GatedMlp
from ..layers.norm import ResidualNorm
from ..loader import Loader
from ..parallel import Group
from .base import DraftModel
from .block_config import EMBEDDING, HEAD, BlockSpec
from .vocabulary import TargetTables, load_target_ids

Sublayer = Callable[[Tensor], Tensor]
Wrapper = Callable[[Sublayer, Tensor], Tensor]  # A wrapper runs a layer's attention or MLP on its normalized input.


class Link(NamedTuple):
    """One slot's guess, given the token before it."""

    logits: Tensor  # [num_blocks, vocab_size]
    state: Tensor | None = None  # [num_blocks, any width], which the next slot's link gets
    acceptance: Tensor | None = None  # [num_blocks], the drafter's estimate of the chance that a sample is accepted


def _unwrapped(sublayer: Sublayer, x: Tensor) -> Tensor:
    return sublayer(x)


class BlockLayer:
    """The parts of one layer. A drafter may replace the two wrappers."""

    def __init__(self, loader: Loader, index: int) -> None:
        spec = loader.spec.layers[index]
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.ffn, GatedMlpSpec)
        self.attention_norm = ResidualNorm(loader, loader.layout.name(Role.MIXER_NORM, index), spec.norms.before_mixer)
        self.attention = BlockAttention(loader, spec.mixer, index)
        self.mlp_norm = ResidualNorm(loader, loader.layout.name(Role.FFN_NORM, index), spec.norms.before_ffn)
        self.mlp = GatedMlp(loader, spec.ffn, index)
        self.around_attention: Wrapper = _unwrapped
        self.around_mlp: Wrapper = _unwrapped


def _usual_name(name: str) -> str:
    """Some writers keep the prefix "model.", and DFlash2's codebooks are stored with or without ".weight"."""
    name = name.removeprefix("model.")
    return f"{name}.weight" if name.endswith("_codebook") else name


def _open_checkpoint(config: DraftConfig[BlockSpec[Any]], device: torch.device) -> Checkpoint:
    """Checks the checkpoint under its own names, and then gives its layers a decoder's names."""
    block = config.architecture
    required = block.tensor_shapes()
    for_training: Shapes = {
        "t2d": (block.layers.vocab_size,),
        "verifier_norm.weight": (block.target_hidden_size,),
        "verifier_lm_head.weight": (block.draft_vocab_size, block.target_hidden_size),
    }
    optional = block.table_shapes() | {"d2t": (block.draft_vocab_size,)} | for_training
    checkpoint = Checkpoint.of_model(config.source, required, device)
    checkpoint.rename(_usual_name)
    checkpoint.check_fits(required, optional, config.source.name)
    checkpoint.rename(lambda name: f"model.{name}" if name.startswith("layers.") else name)
    return checkpoint


class BlockDrafter(DraftModel):
    """model/draft_blocks.py runs it: `forward` reads the text, `forward_blocks` and `logits` guess, `link` corrects."""

    num_stages = 1
    parts_type: ClassVar[type] = NoneType  # This is the class of `BlockSpec.parts`.
    links_guesses = False  # True if `link` does anything, so that the slots must be sampled in turn

    @classmethod
    def loads(cls, config: AnyDraftConfig) -> bool:
        return isinstance(config.architecture, BlockSpec) and isinstance(config.architecture.parts, cls.parts_type)

    @classmethod
    def check_weights(cls, config: DraftConfig[BlockSpec[Any]]) -> None:
        checkpoint = _open_checkpoint(config, CPU)
        if config.architecture.has_reduced_vocab:
            load_target_ids(config, checkpoint, config.architecture.draft_vocab_size)

    def __init__(self, config: DraftConfig[BlockSpec[Any]], kernels: Kernels) -> None:
        self.block = block = config.architecture
        self.kernels = kernels
        self.vocab_size = block.layers.vocab_size
        checkpoint = _open_checkpoint(config, kernels.device)
        loader = Loader(config.decoder_config(block.layers), kernels, Group(kernels), checkpoint)
        target = TargetTables(config, kernels)
        self._embedding = loader.matrix(EMBEDDING) if f"{EMBEDDING}.weight" in checkpoint.shapes else target.embedding
        self._head = loader.matrix(HEAD) if f"{HEAD}.weight" in checkpoint.shapes else target.head
        self._target_ids = None
        if block.has_reduced_vocab:
            self._target_ids = load_target_ids(config, checkpoint, block.draft_vocab_size).to(kernels.device)
        self._fc = loader.projection("fc")
        self._context_norm = ResidualNorm(loader, "hidden_norm", block.layers.final_norm)
        self.layers = [BlockLayer(loader, index) for index in range(block.layers.num_layers)]
        self._norm = ResidualNorm(loader, "norm", block.layers.final_norm)
        self._caches: list[Tensor] = []
        self.load_parts(loader)

    def load_parts(self, loader: Loader) -> None:
        """Loads what the drafter adds to the backbone. The names of its layers' tensors start with "model." here."""

    @property
    def caches(self) -> Sequence[Tensor]:
        return self._caches

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self._caches = [layer.attention.empty_cache(sizes.num_blocks) for layer in self.layers]

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        """Fills the caches from the target's states, and returns the vectors from which all layers' keys come."""
        assert states is not None
        context = self._context_norm(self.kernels.linear(states, self._fc), NO_ADAPTERS)
        for layer, cache in zip(self.layers, self.caches, strict=True):
            layer.attention.read(context, batch.rows, cache)
        return context

    def forward_blocks(self, batch: Batch) -> Tensor:
        """Returns the states of the slots that guess, as [guesses in a block, num_blocks, hidden_size].

        The batch has one chunk for each block. Padding counts as further blocks, as far as it fills whole ones.
        """
        block = self.block
        num_rows = len(batch.token_ids) // block.block_size * block.block_size
        positions = batch.rows.positions[:num_rows]
        unmasked = Rows(positions, batch.rows.sequences[:num_rows], batch.rows.block_tables)
        by_block = positions.view(-1, block.block_size)
        rows = {mask: replace(unmasked, spans=mask.spans(by_block)) for mask in dict.fromkeys(block.masks)}
        residual = self.kernels.embed(batch.token_ids[:num_rows], self._embedding) * block.embedding_scale
        output = None  # Each norm first adds the previous sublayer's output to the residual stream.
        for layer, mask, cache in zip(self.layers, block.masks, self.caches, strict=True):
            attention = partial(layer.attention, rows=rows[mask], cache=cache)
            output = layer.around_attention(attention, layer.attention_norm(residual, NO_ADAPTERS, output))
            mlp = partial(layer.mlp, rows=unmasked, adapters=NO_ADAPTERS)
            output = layer.around_mlp(mlp, layer.mlp_norm(residual, NO_ADAPTERS, output))
        hidden: Tensor = self._norm(residual, NO_ADAPTERS, output).unflatten(0, by_block.shape)
        return hidden[:, 0 if block.anchor_guesses else 1 :].transpose(0, 1).contiguous()

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        """Returns the logits of any slots, before `link`."""
        logits = self.kernels.linear(hidden, self._head)
        if self.block.logit_scale != 1:
            logits.mul_(self.block.logit_scale)
        if self.block.logit_cap is not None:
            self.kernels.soft_cap(logits, self.block.logit_cap)
        return self.in_target_vocab(logits)

    def in_target_vocab(self, scores: Tensor) -> Tensor:
        """Spreads scores for the draft's vocabulary over the target's ids. The other tokens get minus infinity."""
        if self._target_ids is None:
            return scores
        return scores.new_full((len(scores), self.vocab_size), -torch.inf).index_copy_(1, self._target_ids, scores)

    def link(self, logits: Tensor, hidden: Tensor, previous_ids: Tensor, state: Tensor | None) -> Link:
        """Corrects one slot of each block for the token before it. The first gets the anchor, and no state."""
        return Link(logits)
