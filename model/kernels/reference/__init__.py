"""`Kernels` is the interface of every back end, and its reference implementation in plain torch for any device.

Activations are float32, except that a GPU writes a matmul's inputs in the model's dtype, which weights and KV caches
keep too. Every kernel is batch-invariant: a row's result depends neither on the other rows nor on the number of
threads. torch's reductions choose their order by shape, so the sums here are fixed trees of elementwise additions, and
torch's matmul sees only one shape for a given weight.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import noise
from ..operands import NO_NOISE, NO_TOKEN, Choice
from .attention import AttentionKernels
from .experts import ExpertKernels
from .recurrent import RecurrentKernels
from .rowwise import RowwiseKernels


class Kernels(AttentionKernels, ExpertKernels, RecurrentKernels, RowwiseKernels):
    """The reference back end. A faster one subclasses it, and overrides the methods and traits that it changes."""

    @contextmanager
    def for_loading_thread(self) -> Iterator["Kernels"]:
        """Yields kernels with which a second thread may pack and copy an adapter's weights while steps run.

        Unlike the model's own weights, what these kernels pack is freed with its tensor.
        """
        if self._loading_stream is None:
            yield self
            return
        with torch.cuda.stream(self._loading_stream):
            yield self
        self._loading_stream.synchronize()

    def argmax(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Does what `choose` does, but leaves the token ids and probabilities on the device. keys: [num_rows, 2]"""
        noisy = (keys[:, 0] >= 0).nonzero()[:, 0]
        if len(noisy):
            scores = scores.clone()
            for part in noisy.split(8):  # The noise passes through float64, so only a few rows get it at a time.
                scores[part] += noise.gumbel(keys[part], scores.shape[1])
        best, token_ids = scores.max(dim=1)
        return token_ids.masked_fill(~best.isfinite(), NO_TOKEN), 1 / (scores - best[:, None]).exp_().sum(dim=1)

    def choose(self, scores: Tensor, keys: Sequence[tuple[int, int] | None]) -> list[Choice]:
        """Samples each row's token: the argmax of its scores plus its key's noise. The lowest id wins a tie.

        A row whose key is None gets no noise, which is greedy decoding.
        """
        columns = self.argmax(scores, self.upload([key or NO_NOISE for key in keys]))
        return [Choice(int(token_id), probability) for token_id, probability in torch.stack(columns, 1).tolist()]
