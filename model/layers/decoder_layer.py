"""Builds a decoder layer from its spec. A new kind of mixer or FFN needs a spec, a class and an entry here."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ...core.model_spec import AttentionSpec, GatedMlpSpec, MoeSpec, Role
from ..batch import RowAdapters
from ..kernels.operands import Rows
from ..loader import Loader
from .attention import Attention
from .mlp import GatedMlp
from .moe import Moe
from .norm import ResidualNorm


class Mixer(Protocol):
    """The block that passes information between positions. It decides the shape of its own cache."""

    is_recordable: bool  # True if it computes with kernel calls alone, which `Kernels.run_or_replay` needs

    def empty_cache(self, num_blocks: int) -> Tensor: ...

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, cache: Tensor) -> Tensor:
        """Updates the cache, and returns this rank's partial sum of the output."""


class Ffn(Protocol):
    """The block that transforms each position alone."""

    is_recordable: bool

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters) -> Tensor:
        """Returns this rank's partial sum of the output."""


_MIXERS: dict[type, Callable[[Loader, Any, int], Mixer]] = {AttentionSpec: Attention}
_FFNS: dict[type, Callable[[Loader, Any, int], Ffn]] = {GatedMlpSpec: GatedMlp, MoeSpec: Moe}


class DecoderLayer:
    """The blocks and norms of one layer. The caller runs them, since it owns the residual stream and the all-reduce."""

    def __init__(self, loader: Loader, index: int) -> None:
        spec = loader.spec.layers[index]
        self.mixer_norm = ResidualNorm(loader, loader.layout.name(Role.MIXER_NORM, index), spec.norms.before_mixer)
        self.mixer = _MIXERS[type(spec.mixer)](loader, spec.mixer, index)
        self.ffn_norm = ResidualNorm(loader, loader.layout.name(Role.FFN_NORM, index), spec.norms.before_ffn)
        self.ffn = _FFNS[type(spec.ffn)](loader, spec.ffn, index)
        self.is_recordable = self.mixer.is_recordable and self.ffn.is_recordable
