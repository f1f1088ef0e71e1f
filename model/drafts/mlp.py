"""IBM's MLP speculator. Each of its stages mixes the last state with the last token, and guesses the next token."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod, sqrt
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import AliasChoices, Field, PositiveInt
from torch import Tensor

from ...core.config import DraftConfig
from ...core.draft_spec import DraftSpec
from ...core.model_spec import DTYPE_BYTES, Shapes
from ...core.options import MAX_SPECULATIVE_TOKENS
from ..batch import Batch
from ..checkpoint import CPU, Checkpoint
from ..kernels.operands import Weight
from ..kernels.reference import Kernels
from ..loader import WeightReader
from .base import DraftModel
from .context import ConfigKeys, DraftContext

PREFIX = "speculator."  # The Hugging Face class starts every tensor's name with this.
NORM_EPS = 1e-6


class _Keys(ConfigKeys):
    vocab_size: PositiveInt = 32000
    emb_dim: PositiveInt = Field(default=4096, validation_alias=AliasChoices("emb_dim", "hidden_size"))
    inner_dim: int = Field(default=0, ge=0)
    n_predict: int = Field(default=3, ge=1, le=MAX_SPECULATIVE_TOKENS)
    tie_weights: bool = False
    scale_input: bool = False


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """The sizes of an MLP speculator, and the tensors in its checkpoint."""

    vocab_size: int
    hidden_size: int  # This is the target's hidden size.
    inner_size: int
    num_stages: int
    is_tied: bool  # True if the stages share their weights, apart from the first stage's projection
    scales_input: bool  # True if the target's state is normalized before the first stage

    @property
    def state_weight(self) -> float:
        """The factor of the state in a stage's mix."""
        return float(0.5 ** (0.5 / self.num_stages))

    @property
    def embedding_weight(self) -> float:
        """The factor of the token's embedding in a stage's mix."""
        return sqrt((1 - self.state_weight**2) * self.inner_size / 2)

    def modules(self, stage: int) -> tuple[str, str, str, str]:
        """Returns the names of the projection, embedding, norm and head that a stage uses."""
        projection = min(stage, 1) if self.is_tied else stage
        rest = 0 if self.is_tied else stage
        return f"proj.{projection}", f"emb.{rest}", f"ln.{rest}", f"head.{rest}"

    def tensor_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for stage in range(self.num_stages):
            projection, embedding, norm, head = self.modules(stage)
            shapes[f"{projection}.weight"] = (self.inner_size, self.inner_size if stage else self.hidden_size)
            shapes[f"{embedding}.weight"] = shapes[f"{head}.weight"] = (self.vocab_size, self.inner_size)
            shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = (self.inner_size,)
        return shapes

    def weight_bytes(self, dtype: str) -> int:
        return sum(map(prod, self.tensor_shapes().values())) * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class _Stage:
    projection: Weight
    embedding: Weight
    gain: Tensor
    shift: Tensor
    head: Weight


def _open_checkpoint(config: DraftConfig[MlpSpec], device: torch.device) -> Checkpoint:
    mlp = config.architecture
    checkpoint = Checkpoint.of_model(config.source, mlp.tensor_shapes(), device)
    checkpoint.rename(lambda name: name.removeprefix(PREFIX))
    copies = replace(mlp, is_tied=False).tensor_shapes()  # A tied tensor may be stored under every stage's name.
    checkpoint.check_fits(mlp.tensor_shapes(), copies, config.source.name)
    return checkpoint


class MlpSpeculator(DraftModel):
    """It keeps no cache, and reads only the state from which the target chose the newest token."""

    method = "mlp_speculator"

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        return hf_config.get("model_type") == "mlp_speculator"

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[MlpSpec]:
        keys = context.read_keys(_Keys)
        context.check_made_for(keys.emb_dim, keys.vocab_size)
        inner_size = keys.inner_dim or keys.emb_dim
        mlp = MlpSpec(keys.vocab_size, keys.emb_dim, inner_size, keys.n_predict, keys.tie_weights, keys.scale_input)
        max_tokens = context.max_tokens_within(mlp.num_stages, "the number of stages (n_predict)")
        max_model_len = context.max_model_len(context.target.spec.max_positions)
        return context.config(cls.draft_spec(max_model_len, max_tokens), mlp)

    @classmethod
    def draft_spec(cls, max_model_len: int, max_tokens: int) -> DraftSpec:
        return DraftSpec(cls.method, max_model_len, max_tokens, has_cache=False, reads_states=True)

    @classmethod
    def check_weights(cls, config: DraftConfig[MlpSpec]) -> None:
        _open_checkpoint(config, CPU)

    def __init__(self, config: DraftConfig[MlpSpec], kernels: Kernels) -> None:
        self._mlp = mlp = config.architecture
        self._kernels = kernels
        self.vocab_size = mlp.vocab_size
        self.num_stages = mlp.num_stages
        reader = WeightReader(config, kernels, _open_checkpoint(config, kernels.device))
        matrix = cache(reader.matrix)  # Tied stages then share one packed copy.
        projection_matrix = cache(reader.projection)
        self._stages = [
            _Stage(
                projection=projection_matrix(projection),
                embedding=matrix(embedding),
                gain=reader.vector(f"{norm}.weight"),
                shift=reader.vector(f"{norm}.bias"),
                head=matrix(head),
            )
            for projection, embedding, norm, head in map(mlp.modules, range(mlp.num_stages))
        ]
        self._input_gain = self._stages[0].gain.new_full((mlp.hidden_size,), 0.5**0.5)

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        assert states is not None
        kernels = self._kernels
        stage = self._stages[depth]
        if depth == 0 and self._mlp.scales_input:
            states = kernels.rms_norm(states, self._input_gain, NORM_EPS)
        mixed = kernels.linear(states, stage.projection) * self._mlp.state_weight
        mixed.add_(kernels.embed(batch.token_ids, stage.embedding), alpha=self._mlp.embedding_weight)
        return F.gelu(kernels.rms_norm(mixed, stage.gain, NORM_EPS) + stage.shift)

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        return self._kernels.linear(hidden, self._stages[depth].head)
