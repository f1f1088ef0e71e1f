"""DSpark: DFlash with a Markov head, which biases a slot by the token before it, and a confidence head."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from ...core.config import DraftConfig
from ...core.errors import ModelError
from ...core.model_spec import SIGMOID, Shapes
from ..loader import Loader
from .block import BlockDrafter, Link
from .block_config import BlockConfigReader, BlockSpec, Maker, names_architecture
from .context import ConfigKeys, DraftContext

MARKOV_EMBEDDING = "markov_head.markov_w1"
MARKOV_HEAD = "markov_head.markov_w2"
GATE = "markov_head.gate_proj"
RECURRENCE = "markov_head.joint_proj"
CONFIDENCE = "confidence_head.proj"

HeadType = Literal["vanilla", "gated", "rnn"]


class _DeepSpecKeys(ConfigKeys):
    markov_rank: NonNegativeInt
    markov_head_type: HeadType = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


class _SpeculatorsKeys(_DeepSpecKeys):
    markov_rank: NonNegativeInt = 256
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


@dataclass(frozen=True, slots=True)
class DSparkParts:
    """The sizes of the two heads."""

    rank: int  # This is 0 if there is no Markov head.
    head_type: HeadType
    has_confidence: bool
    confidence_reads_token: bool  # True if the confidence head also reads the previous token's Markov embedding

    def dense_shapes(self, hidden_size: int) -> Shapes:
        """Returns the shape of each small module that has a bias."""
        rank = self.rank
        shapes: Shapes = {}
        if rank and self.head_type == "gated":
            shapes[GATE] = (rank, hidden_size + rank)
        if rank and self.head_type == "rnn":
            shapes[RECURRENCE] = (3 * rank, 2 * rank + hidden_size)
        if self.has_confidence:
            shapes[CONFIDENCE] = (1, hidden_size + rank * self.confidence_reads_token)
        return shapes

    def tensor_shapes(self, block: BlockSpec[Any]) -> Shapes:
        shapes: Shapes = {}
        if self.rank:
            shapes[f"{MARKOV_EMBEDDING}.weight"] = (block.layers.vocab_size, self.rank)
            shapes[f"{MARKOV_HEAD}.weight"] = (block.draft_vocab_size, self.rank)
        for module, shape in self.dense_shapes(block.layers.hidden_size).items():
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
        return shapes


class DSpark(BlockDrafter):
    """Without a Markov head it is DFlash, as which DeepSpec publishes it, so it may then be named so too."""

    method = "dspark"
    other_methods = ("dflash",)
    speculators_model_types = ("dspark",)
    parts_type = DSparkParts

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        return names_architecture(hf_config, "dspark")

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[BlockSpec[DSparkParts]]:
        reader = BlockConfigReader(context)
        keys = reader.read_keys(_SpeculatorsKeys if reader.maker is Maker.SPECULATORS else _DeepSpecKeys)
        if keys.markov_rank and context.options.speculation.method == "dflash":
            raise ModelError(f"the method is dflash, but the config of {context.name} is for the method dspark")
        reads_token = keys.enable_confidence_head and keys.confidence_head_with_markov
        if reads_token and not keys.markov_rank:
            raise context.refusal("confidence_head_with_markov needs a markov_rank above 0")
        parts = DSparkParts(keys.markov_rank, keys.markov_head_type, keys.enable_confidence_head, reads_token)
        return reader.config(cls.method if keys.markov_rank else "dflash", parts)

    def load_parts(self, loader: Loader) -> None:
        self._parts: DSparkParts = self.block.parts
        self.links_guesses = bool(self._parts.rank) or self._parts.has_confidence
        if self._parts.rank:
            self._markov_embedding = loader.matrix(MARKOV_EMBEDDING)
            self._markov_head = loader.matrix(MARKOV_HEAD)
        modules = self._parts.dense_shapes(self.block.layers.hidden_size)
        self._dense = {module: (loader.matrix(module), loader.vector(f"{module}.bias")) for module in modules}

    def _project(self, module: str, *inputs: Tensor) -> Tensor:
        weight, bias = self._dense[module]
        return self.kernels.linear(torch.cat(inputs, dim=1), weight, bias)

    def _tanh(self, x: Tensor) -> Tensor:
        """torch's own tanh and sigmoid round an element by its place in the batch, so the kernels compute both."""
        y = x.clone(memory_format=torch.contiguous_format)
        self.kernels.soft_cap(y, 1.0)
        return y

    def _markov_features(self, token: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns what the Markov head projects to the vocabulary, and the recurrent head's next state."""
        if self._parts.head_type == "vanilla":
            return token, None
        if self._parts.head_type == "gated":
            return self.kernels.gate(self._project(GATE, hidden, token), token, SIGMOID), None
        state = torch.zeros_like(token) if state is None else state
        gates, candidate, output = self._project(RECURRENCE, state, token, hidden).chunk(3, dim=1)
        candidate = self._tanh(candidate)
        return self._tanh(output), candidate + self.kernels.gate(gates, state - candidate, SIGMOID)

    def link(self, logits: Tensor, hidden: Tensor, previous_ids: Tensor, state: Tensor | None) -> Link:
        kernels = self.kernels
        confidence_inputs = [hidden]
        if self._parts.rank:
            token = kernels.embed(previous_ids, self._markov_embedding)
            features, state = self._markov_features(token, hidden, state)
            logits = logits + self.in_target_vocab(kernels.linear(features, self._markov_head))
            if self._parts.confidence_reads_token:
                confidence_inputs.append(token)
        if not self._parts.has_confidence:
            return Link(logits, state)
        log_odds = self._project(CONFIDENCE, *confidence_inputs)
        return Link(logits, state, kernels.gate(log_odds, torch.ones_like(log_odds), SIGMOID)[:, 0])
