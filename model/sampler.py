"""Chooses tokens: the argmax of the processed logits over the temperature, plus the shared noise.

Draft and target both choose this way, so a guess is right exactly when it equals the target's token. With a queued back
end, nothing here waits for the device but `choose`, which reads its result.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..core.messages import Sampling, SamplingMetadata
from .kernels.noise import noise_key
from .kernels.operands import NO_NOISE, Choice
from .kernels.reference import Kernels
from .logit_edits import apply_edits


def has_cuts(sampling: Sampling) -> bool:
    """True if min-p, top-k or top-p applies."""
    return bool(sampling.temperature and (sampling.min_p or sampling.top_k > 0 or sampling.top_p < 1))


def key_of(metadata: SamplingMetadata, offset: int = 0) -> tuple[int, int] | None:
    """Returns the key of the noise at this position or a later one, or None for greedy decoding."""
    sampling = metadata.sampling
    return (
        noise_key(sampling.seed, metadata.sample_index, metadata.output_position + offset)
        if sampling.temperature
        else None
    )


def upload_keys(rows: Sequence[SamplingMetadata], kernels: Kernels) -> Tensor:
    """Returns the keys for `Kernels.argmax`."""
    return kernels.upload([key_of(metadata) or NO_NOISE for metadata in rows])


def shaping(samplings: Sequence[Sampling], kernels: Kernels) -> Tensor:
    """Returns the settings for `Kernels.scale_and_cut`. Those of a greedy row change nothing."""
    rows = [(s.temperature, s.min_p, s.top_k, s.top_p) if s.temperature else (1, 0, 0, 1) for s in samplings]
    return kernels.upload(rows, np.float64)


def process(
    logits: Tensor, rows: Sequence[SamplingMetadata], kernels: Kernels, grammar_masks: Sequence[bytes | None] = ()
) -> None:
    """Applies all of each row's settings to its logits, in place."""
    apply_edits(logits, rows, grammar_masks, kernels)
    samplings = [metadata.sampling for metadata in rows]
    if any(sampling.temperature for sampling in samplings):
        kernels.scale_and_cut(logits, shaping(samplings, kernels), any(map(has_cuts, samplings)))


def choose(logits: Tensor, rows: Sequence[SamplingMetadata], kernels: Kernels) -> list[Choice]:
    """Returns one token for each row. It overwrites the logits."""
    process(logits, rows, kernels)
    return kernels.choose(logits, [key_of(metadata) for metadata in rows])
