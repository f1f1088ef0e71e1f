"""Builds a decoder layer from its spec. A new kind of mixer or FFN needs a spec, a class and an entry here."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ...core.model_spec import AttentionSpec, GatedDeltaSpec, GatedMlpSpec, ModelSpec, MoeSpec, NormSpec, Role
from ..batch import RowAdapters
from ..kernels.operands import Rows
from ..loader import Loader
from ..parallel import Addend
from .attention import Attention
from .gated_delta import GatedDelta
from .mlp import GatedMlp
from .moe import Moe
from .norm import ResidualNorm
from .parallel_experts import ParallelExperts
from .per_layer_inputs import PerLayerBlock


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


_MIXERS: dict[type, Callable[[Loader, Any, int], Mixer]] = {AttentionSpec: Attention, GatedDeltaSpec: GatedDelta}
_FFNS: dict[type, Callable[[Loader, Any, int], Ffn]] = {GatedMlpSpec: GatedMlp, MoeSpec: Moe}


def _has_plain_layers(spec: ModelSpec) -> bool:
    """True if only the norm before the next block reads a block's output and the residual stream.

    That norm can then finish the all-reduce, and in a large step each rank keeps up only its own rows of the stream.
    """
    return not (spec.per_layer_inputs or any(layer.norms.on_outputs or layer.has_scale for layer in spec.layers))


class DecoderLayer:
    """The blocks and norms of one layer, on one rank."""

    def __init__(self, loader: Loader, index: int) -> None:
        def norm(role: Role, norm_spec: NormSpec, feeds_matmuls: bool = False) -> ResidualNorm:
            return ResidualNorm(loader, loader.layout.name(role, index), norm_spec, feeds_matmuls=feeds_matmuls)

        spec = loader.spec.layers[index]
        self._kernels = loader.kernels
        self._group = loader.group
        self._is_plain = _has_plain_layers(loader.spec)
        self.mixer_norm = norm(Role.MIXER_NORM, spec.norms.before_mixer, feeds_matmuls=True)
        self.mixer = _MIXERS[type(spec.mixer)](loader, spec.mixer, index)
        self.ffn_norm = norm(Role.FFN_NORM, spec.norms.before_ffn, feeds_matmuls=True)
        self.ffn = _FFNS[type(spec.ffn)](loader, spec.ffn, index)
        self.is_recordable = self.mixer.is_recordable and self.ffn.is_recordable

        on_outputs = spec.norms.on_outputs
        per_layer_inputs = loader.spec.per_layer_inputs
        self._mixer_output_norm = on_outputs and norm(Role.MIXER_OUTPUT_NORM, on_outputs)
        self._ffn_output_norm = on_outputs and norm(Role.FFN_OUTPUT_NORM, on_outputs)
        self._experts = spec.experts and ParallelExperts(loader, spec.experts, index)
        self._per_layer_block = per_layer_inputs and PerLayerBlock(loader, per_layer_inputs, index)
        self._scale = loader.vector(f"{loader.layout.name(Role.LAYER_SCALE, index)}.weight") if spec.has_scale else None

    def mix(self, residual: Tensor, addend: Addend | None, rows: Rows, adapters: RowAdapters, cache: Tensor) -> Addend:
        """Adds `addend` to the residual stream in place, and returns the mixer's output for the next norm to add."""
        output = self.mixer(self.mixer_norm(residual, adapters, addend), rows, adapters, cache)
        if self._is_plain:
            return self._group.start_reduce(output)
        output = self._group.all_reduce(output)
        return self._mixer_output_norm(output, adapters) if self._mixer_output_norm else output

    def transform(
        self, residual: Tensor, addend: Addend, rows: Rows, adapters: RowAdapters, per_layer_inputs: Tensor | None
    ) -> Addend | None:
        """Adds the mixer's output to the residual stream in place, and runs the rest of the layer.

        It returns what remains to be added to the stream, if anything. The next norm does that in the same pass.
        """
        output = self.ffn(self.ffn_norm(residual, adapters, addend), rows, adapters)
        if self._is_plain:
            return self._group.start_reduce(output)
        output = self._group.all_reduce(output)
        if self._ffn_output_norm:
            output, from_experts = self._experts(residual, output, rows, adapters) if self._experts else (output, None)
            output = self._ffn_output_norm(output, adapters, from_experts)
        if self._per_layer_block:
            assert per_layer_inputs is not None
            output = self._per_layer_block(residual, output, per_layer_inputs, adapters)
        if self._scale is None:
            return output
        self._kernels.add_and_scale(residual, output, self._scale)
        return None
