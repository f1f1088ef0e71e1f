"""The native kernels that choose tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..operands import NO_NOISE, Choice, dense
from ..reference.sampling import cut_row
from .base import NativeBase

# This dtype mirrors struct Choice in choose.h.
_CHOICE_DTYPE = np.dtype([("token_id", np.int64), ("probability", np.float32), ("score", np.float32)])


class NativeSampling(NativeBase):
    """The kernels of csrc/cuts.h and csrc/choose.h."""

    def mask_tokens(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None:
        self._call("mask_tokens", dense(scores), rows.contiguous(), masks.contiguous(), len(rows), scores.shape[1])

    def scale_and_cut(self, scores: Tensor, settings: Tensor, with_cuts: bool) -> None:
        is_undecided = np.empty(len(scores), np.bool_)
        self._call("scale_and_cut", dense(scores), settings.contiguous(), is_undecided.ctypes.data, *scores.shape)
        for row in is_undecided.nonzero()[0].tolist():  # The last bit of torch's exponential decides these few rows.
            cut_row(scores[row], *settings[row, 1:].tolist())

    def _choose(self, scores: Tensor, keys: np.ndarray, first_id: int) -> np.ndarray:
        keys = np.ascontiguousarray(keys, np.int64)
        choices = np.empty(len(scores), _CHOICE_DTYPE)
        self._call("choose", dense(scores), keys.ctypes.data, choices.ctypes.data, *scores.shape, first_id)
        return choices

    def shard_argmax(self, scores: Tensor, keys: Tensor, first_id: int) -> tuple[Tensor, Tensor, Tensor]:
        choices = self._choose(scores, keys.numpy(), first_id)
        token_ids, probabilities, maxima = (choices[name] for name in ("token_id", "probability", "score"))
        return torch.from_numpy(token_ids), torch.from_numpy(probabilities), torch.from_numpy(maxima)

    def choose(self, scores: Tensor, keys: Sequence[tuple[int, int] | None]) -> list[Choice]:
        choices = self._choose(scores, np.array([key or NO_NOISE for key in keys]), 0)
        return [Choice(token_id, probability) for token_id, probability, _ in choices.tolist()]
