"""IBM's MLP speculator. Each stage mixes the last state with the last token, and guesses the next."""

from dataclasses import dataclass, replace
from functools import cache

import torch.nn.functional as F
from torch import Tensor

from ...core.config import MlpConfig
from ..batch import Batch
from ..checkpoint import Checkpoint
from ..kernels.operands import Weight
from ..kernels.reference import Kernels
from ..loader import WeightReader

PREFIX = "speculator."  # of every name that the Hugging Face class saves
NORM_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class _Stage:
    projection: Weight
    embedding: Weight
    gain: Tensor
    shift: Tensor
    head: Weight


class MlpSpeculator:
    def __init__(self, config: MlpConfig, kernels: Kernels) -> None:
        self._spec, self._kernels, spec = config.spec, kernels, config.spec
        self.vocab_size, self.num_stages = spec.vocab_size, spec.num_stages
        checkpoint = Checkpoint.of_model(config.source, spec.tensor_shapes(), kernels.device)
        checkpoint.rename(lambda name: name.removeprefix(PREFIX))
        copies = replace(spec, is_tied=False).tensor_shapes()  # tied tensors may be stored under every stage's name
        checkpoint.check_fits(spec.tensor_shapes(), copies, config.source.name)
        reader = WeightReader(config, kernels, checkpoint)
        matrix, vector = cache(reader.matrix), reader.vector
        self._stages = [
            _Stage(
                matrix(projection), matrix(embedding), vector(f"{norm}.weight"), vector(f"{norm}.bias"), matrix(head)
            )
            for projection, embedding, norm, head in map(spec.modules, range(spec.num_stages))
        ]
        self._input_gain = self._stages[0].gain.new_full((spec.hidden_size,), 0.5**0.5)

    def allocate_cache(self, num_blocks: int) -> None:
        """It has none."""

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        assert states is not None
        spec, kernels, stage = self._spec, self._kernels, self._stages[depth]
        if depth == 0 and spec.scales_input:
            states = kernels.rms_norm(states, self._input_gain, NORM_EPS)
        mixed = kernels.linear(states, stage.projection) * spec.state_weight
        mixed.add_(kernels.embed(batch.token_ids, stage.embedding), alpha=spec.embedding_weight)
        return F.gelu(kernels.rms_norm(mixed, stage.gain, NORM_EPS) + stage.shift)

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        return self._kernels.linear(hidden, self._stages[depth].head)
