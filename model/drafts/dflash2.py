"""DFlash2: DFlash with a convolution over the block around each sublayer, and a selector among each slot's best."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from ...core.config import DraftConfig
from ...core.model_spec import Shapes
from ..kernels.reference.base import tree_sum
from ..loader import Loader
from .block import BlockDrafter, Link, Sublayer
from .block_config import BlockConfigReader, BlockSpec, names_architecture
from .context import ConfigKeys, DraftContext

PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"
PROJECTION = "candidate_selector.hidden_projection"


class _Keys(ConfigKeys):
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16


@dataclass(frozen=True, slots=True)
class DFlash2Parts:
    """The sizes of the convolutions and the selector."""

    num_taps: int
    group_size: int  # This many features share the part of a tap's weight that depends on the slot.
    rank: int
    top_k: int

    def tensor_shapes(self, block: BlockSpec[Any]) -> Shapes:
        hidden = block.layers.hidden_size
        shapes: Shapes = {f"{name}.weight": (block.layers.vocab_size, self.rank) for name in (PREDECESSORS, SUCCESSORS)}
        shapes[f"{PROJECTION}.weight"] = (self.rank, hidden)
        for layer in range(block.layers.num_layers):
            for module in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
                shapes[f"{module}.base_kernel"] = (2, self.num_taps, hidden)
                shapes[f"{module}.kernel_projection.weight"] = (2 * self.num_taps * hidden // self.group_size, hidden)
        return shapes


class _Convolutions:
    """A causal convolution of a sublayer's input, and one of its output. Neither reaches outside a block.

    A tap's weight is a stored number for each feature, plus one for each group that comes from the slot's input.
    """

    def __init__(self, loader: Loader, module: str, block: BlockSpec[DFlash2Parts]) -> None:
        self._kernels = loader.kernels
        self._block_size = block.block_size
        # This is [2, num_taps, num_groups, group_size].
        self._stored = loader.vector(f"{module}.base_kernel").unflatten(2, (-1, block.parts.group_size))
        self._projection = loader.matrix(f"{module}.kernel_projection")

    def __call__(self, sublayer: Sublayer, x: Tensor) -> Tensor:
        dynamic = self._kernels.linear(x, self._projection).view(-1, self._block_size, *self._stored.shape[:3], 1)
        y = sublayer(self._convolve(x, self._stored[0], dynamic[:, :, 0]))
        return self._convolve(y, self._stored[1], dynamic[:, :, 1])

    def _convolve(self, x: Tensor, stored: Tensor, dynamic: Tensor) -> Tensor:
        """dynamic: [num_blocks, block_size, num_taps, num_groups, 1]"""
        slots = x.view(-1, self._block_size, *stored.shape[1:])
        y = (stored[0] + dynamic[:, :, 0]) * slots
        for tap in range(1, min(len(stored), self._block_size)):
            y[:, tap:].add_((stored[tap] + dynamic[:, tap:, tap]) * slots[:, :-tap])
        return y.reshape(x.shape)


class DFlash2(BlockDrafter):
    """vLLM runs it under DFlash's method."""

    method = "dflash"
    other_methods = ("dflash2",)
    speculators_model_types = ("dflash2",)
    parts_type = DFlash2Parts
    links_guesses = True

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        return names_architecture(hf_config, "dflash2")

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[BlockSpec[DFlash2Parts]]:
        reader = BlockConfigReader(context)
        keys = reader.read_keys(_Keys)
        parts = DFlash2Parts(keys.conv_kernel_size, keys.conv_group_size, keys.selector_rank, keys.selector_top_k)
        config = reader.config(cls.method, parts)
        hidden_size = reader.layers.hidden_size
        if hidden_size % parts.group_size:
            raise context.refusal(f"conv_group_size={parts.group_size} does not divide its hidden size, {hidden_size}")
        if config.architecture.has_reduced_vocab:
            raise context.refusal(f"DFlash2 needs the whole vocabulary, not draft_vocab_size={reader.draft_vocab_size}")
        if parts.top_k > reader.draft_vocab_size:
            raise context.refusal(f"selector_top_k={parts.top_k} is above its {reader.draft_vocab_size} tokens")
        return config

    def load_parts(self, loader: Loader) -> None:
        for index, layer in enumerate(self.layers):
            layer.around_attention = _Convolutions(loader, f"model.layers.{index}.attention_conv", self.block)
            layer.around_mlp = _Convolutions(loader, f"model.layers.{index}.mlp_conv", self.block)
        self._predecessors = loader.matrix(PREDECESSORS)
        self._successors = loader.matrix(SUCCESSORS)
        self._projection = loader.matrix(PROJECTION)

    def link(self, logits: Tensor, hidden: Tensor, previous_ids: Tensor, state: Tensor | None) -> Link:
        """Keeps the slot's top k tokens, and adds to each a score for following the previous token."""
        kernels = self.kernels
        scores, candidates = logits.topk(self.block.parts.top_k)
        query = kernels.embed(previous_ids, self._predecessors) * kernels.linear(hidden, self._projection)
        successors = kernels.embed(candidates.flatten(), self._successors).unflatten(0, candidates.shape)
        scores = scores + tree_sum(successors * query[:, None])
        return Link(torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores))
