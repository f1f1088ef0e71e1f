"""A small language model with the target's tokenizer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.config import RunnerConfig
from ...core.model_spec import shared_vocab_size
from ..batch import NO_ADAPTERS, Batch
from ..decoder import Decoder
from ..kernels.reference import Kernels
from ..parallel import Group


class LanguageModel:
    num_stages = 1

    def __init__(self, config: RunnerConfig, kernels: Kernels, target_vocab_size: int) -> None:
        self.decoder = Decoder(config, kernels, Group(kernels))
        self._target_vocab_size = target_vocab_size
        self.vocab_size = shared_vocab_size(config.spec.vocab_size, target_vocab_size)

    def allocate_cache(self, num_blocks: int) -> None:
        self.decoder.allocate_cache(num_blocks)

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        return self.decoder.forward(batch)

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        logits = self.decoder.head(hidden, NO_ADAPTERS)
        assert logits is not None
        missing = self._target_vocab_size - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf).contiguous() if missing else logits
