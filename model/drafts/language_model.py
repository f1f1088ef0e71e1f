"""The draft model: a small language model, of any supported family, that has the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.cache_layout import CacheKind, PoolSizes
from ...core.config import DraftConfig
from ...core.draft_spec import DraftSpec
from ...core.model_spec import ModelSpec, shared_vocab_size
from ..batch import NO_ADAPTERS, Batch
from ..decoder import Decoder
from ..hf_config import read_spec
from ..kernels.reference import Kernels
from ..parallel import Group
from ..stored_weights import StoredWeights
from .base import DraftModel
from .context import ConfigKeys, DraftContext
from .hints import StoredPhrases

# A fine-tune's own draft is often right for this long. With the newest token, that fills a tile of the CPU's matmul.
_ADAPTIVE_MAX_TOKENS = 11


class _TrainedKeys(ConfigKeys):
    """The key that `outrider train` adds to a draft's config."""

    outrider_phrases: StoredPhrases | None = None


class LanguageModel(DraftModel):
    method = "draft_model"
    has_own_tokenizer = True
    num_stages = 1

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        """Any checkpoint may be a language model. `configure` refuses one of an unsupported family."""
        return True

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[ModelSpec]:
        model = read_spec(context.folder, context.name)
        # A recurrent layer's state grows with the longest proposal, and a fixed length would pay for every row.
        is_free = context.options.speculation.adaptive and not context.target.cache_layout().state_bytes
        max_tokens = context.max_tokens(_ADAPTIVE_MAX_TOKENS if is_free else None)
        spec = DraftSpec(cls.method, context.max_model_len(model.max_positions), max_tokens)
        stored = context.read_keys(_TrainedKeys).outrider_phrases
        vocab_size = shared_vocab_size(model.vocab_size, context.target.spec.vocab_size)
        phrases = tuple(tuple(phrase) for phrase in (stored.phrases if stored else ()) if max(phrase) < vocab_size)
        return replace(context.config(spec, model, context.options.dtype_for(model)), phrases=phrases)

    @classmethod
    def check_weights(cls, config: DraftConfig[ModelSpec]) -> None:
        StoredWeights(config.source, config.architecture).check()

    def __init__(self, config: DraftConfig[ModelSpec], kernels: Kernels) -> None:
        self.decoder = Decoder(config.decoder_config(config.architecture), kernels, Group(kernels))
        self._target_vocab_size = config.target.spec.vocab_size
        self.vocab_size = shared_vocab_size(config.architecture.vocab_size, self._target_vocab_size)

    @property
    def caches(self) -> Sequence[Tensor]:
        return list(self.decoder.caches)

    def caches_of(self, kind: CacheKind) -> Sequence[Tensor]:
        return self.decoder.caches.of_kind(kind)

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self.decoder.allocate_cache(sizes)

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        return self.decoder.forward(batch)

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        logits = self.decoder.head(hidden, NO_ADAPTERS)
        assert logits is not None
        # If the draft has the larger vocabulary, this is negative, and the padding cuts its extra tokens off.
        missing = self._target_vocab_size - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf).contiguous() if missing else logits
