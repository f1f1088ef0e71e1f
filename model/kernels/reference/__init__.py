"""`Kernels` is the interface of every back end, and its reference implementation in plain torch for any device.

Activations are float32, except that a GPU writes a matmul's inputs in the model's dtype, which weights and KV caches
keep too. Every kernel is batch-invariant: a row's result depends neither on the other rows nor on the number of
threads. torch's reductions choose their order by shape, so the sums here are fixed trees of elementwise additions, and
torch's matmul sees only one shape for a given weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .attention import AttentionKernels
from .experts import ExpertKernels
from .recurrent import RecurrentKernels
from .rowwise import RowwiseKernels
from .sampling import SamplingKernels


class Kernels(AttentionKernels, ExpertKernels, RecurrentKernels, RowwiseKernels, SamplingKernels):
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
