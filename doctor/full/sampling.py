"""The cases of the stage `shapes` that check and time the sampler's cuts, at the vocabulary of the stage's target."""

from functools import partial

import numpy as np
from torch import Tensor

from ...model.kernels.noise import noise_key
from ...model.kernels.reference import Kernels
from .. import timing
from .comparing import check_equal
from .stage import Stage

# Each figure's rows have this (temperature, min_p, top_k, top_p).
_SETTINGS = {
    "ms": (0.8, 0, 0, 1),
    "min_p_ms": (0.8, 0.05, 0, 1),
    "top_p_ms": (0.8, 0, 0, 0.9),
    "top_k_and_p_ms": (0.8, 0, 20, 0.95),
}
_SPREADS = (1e-3, 1, 3, 20)  # The first row is so flat that all of its tokens share one bucket.


def _cut(kernels: Kernels, scores: Tensor, settings: Tensor, with_cuts: bool = True) -> Tensor:
    scores = scores.clone()
    kernels.scale_and_cut(scores, settings, with_cuts)
    return scores


def _sample(kernels: Kernels, scores: Tensor, settings: Tensor, with_cuts: bool, keys: Tensor) -> None:
    kernels.argmax(_cut(kernels, scores, settings, with_cuts), keys)


def _measure(stage: Stage, num_rows: int) -> None:
    """Each time includes one copy of the scores, since the cuts overwrite them."""
    kernels = stage.kernels
    scores = 3 * stage.normal(num_rows, stage.scale.target.vocab_size).float()
    keys = kernels.upload([noise_key(0, 0, row) for row in range(num_rows)])
    works: dict[str, timing.Work] = {"torch_sort_ms": partial(scores.sort, dim=1)}
    for figure, settings in _SETTINGS.items():
        uploaded = kernels.upload([settings] * num_rows, np.float64)
        works[figure] = timing.replayed(partial(_sample, kernels, scores, uploaded, figure != "ms", keys), kernels)
    figures = {figure: 1e3 * timing.seconds(work, stage.device, stage.scale.rounds) for figure, work in works.items()}
    stage.measure(f"the sampler, {num_rows} rows", floor_ms=1e3 * stage.roofline.floor_s(scores.nbytes, 0), **figures)


def check_cuts(stage: Stage) -> None:
    with stage.check("min-p, top-k and top-p keep the reference's tokens"):
        upload = stage.kernels.upload
        settings = upload([*_SETTINGS.values()] * len(_SPREADS), np.float64)
        spreads = upload(np.repeat(_SPREADS, len(_SETTINGS)), np.float32)
        scores = stage.normal(len(settings), stage.scale.target.vocab_size).float() * spreads[:, None]
        expected = _cut(Kernels(stage.device, threads=1), scores, settings)
        check_equal(_cut(stage.kernels, scores, settings), expected, "the scores")
    with stage.attempt("the sampler's times"):
        for num_rows in stage.scale.batch_sizes:
            _measure(stage, num_rows)
