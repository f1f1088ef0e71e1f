"""The probe's cases for the sampler's masks and cuts, and for its argmax over one rank's part of a vocabulary."""

import torch
from torch import Tensor

from ..noise import noise_key
from ..operands import NO_NOISE
from ..reference import Kernels
from .inputs import Cases, Inputs

# Each entry is (temperature, min_p, top_k, top_p).
_PLAIN = (1, 0, 0, 1)
_CUTS = [(0.7, 0, 0, 0.9), (1, 0, 300, 1), (0.5, 0, 0, 1), (1.5, 0.02, 0, 1), (0.8, 1e-3, 40, 0.8)]
_FIRST_ID = 64128


def cases(inputs: Inputs) -> Cases:
    # Only the last rows are compared alone, so only they do the slow work. Each spans two of a GPU's chunks.
    width = 4 * inputs.width + 48
    scores = 3 * inputs.normal(inputs.num_rows, width)
    masks = (inputs.normal(inputs.num_rows, -(-width // 8)) * 1000).long().to(torch.uint8)
    listed = [_PLAIN] * (inputs.num_rows - len(_CUTS)) + _CUTS
    settings = torch.tensor(listed, dtype=torch.float64, device=inputs.device)

    def cuts(kernels: Kernels, rows: slice) -> Tensor:
        own = scores[rows].clone()
        if rows.stop == inputs.num_rows:
            kernels.mask_tokens(own, kernels.upload([len(own) - 1]), masks[-1:].clone())
        kernels.scale_and_cut(own, settings[rows], with_cuts=True)
        return own

    yield "top-k, top-p and masks", cuts

    keys = [noise_key(0, 0, row) if row % 3 else NO_NOISE for row in range(inputs.num_rows)]

    def shard(kernels: Kernels, rows: slice) -> Tensor:
        token_ids, _, maxima = kernels.shard_argmax(scores[rows, :48].clone(), kernels.upload(keys[rows]), _FIRST_ID)
        return torch.stack([token_ids - _FIRST_ID, maxima], dim=1)

    yield "sampling on a rank", shard
