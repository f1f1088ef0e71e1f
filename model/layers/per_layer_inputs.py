"""Gemma 4's per-layer inputs, and the block through which each layer takes in its own.

Every rank holds these projections whole. They are so small that sharding them would save less than an all-reduce costs.
"""

from dataclasses import replace

from torch import Tensor

from ...core.model_spec import PerLayerInputsSpec, Role
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..loader import Loader
from .linear import Linear
from .norm import HeadNorms, ResidualNorm


def _replicated(loader: Loader, role: Role, layer: int | None = None) -> Linear:
    name = loader.layout.name(role, layer)
    return Linear(loader, Shard(name, slice(0, loader.layout.modules[name].shape[0])))


class PerLayerInputs:
    """Computes the inputs of all layers at once, from a token's rows in the two embedding tables."""

    def __init__(self, loader: Loader, spec: PerLayerInputsSpec) -> None:
        self._kernels = loader.kernels
        self._projection = _replicated(loader, Role.PER_LAYER_INPUT_PROJ)
        # The model divides the projection by sqrt(hidden_size) before the norm, which equals a larger eps.
        norm = replace(spec.norm, eps=spec.norm.eps * loader.spec.hidden_size)
        self._norm = HeadNorms(loader, [loader.layout.name(Role.PER_LAYER_INPUT_NORM)] * loader.spec.num_layers, norm)
        self._sum_scale = loader.kernels.upload([0.5**0.5], "float32")

    def __call__(self, embedded: Tensor, per_layer_embedded: Tensor, adapters: RowAdapters) -> Tensor:
        """Returns the layers' inputs side by side, as [num_rows, num_layers * width]."""
        inputs = self._projection(embedded, adapters)
        self._norm(inputs, adapters)
        self._kernels.add_and_scale(inputs, per_layer_embedded, self._sum_scale)
        return inputs


class PerLayerBlock:
    """A layer's third block, in which the residual stream gates the layer's own input."""

    def __init__(self, loader: Loader, spec: PerLayerInputsSpec, layer: int) -> None:
        self._kernels = loader.kernels
        self._activation = spec.activation
        self._dtype = loader.dtype
        self._columns = slice(layer * spec.width, (layer + 1) * spec.width)
        self._gate_proj = _replicated(loader, Role.PER_LAYER_GATE_PROJ, layer)
        self._down_proj = _replicated(loader, Role.PER_LAYER_DOWN_PROJ, layer)
        self._norm = ResidualNorm(loader, loader.layout.name(Role.PER_LAYER_OUTPUT_NORM, layer), spec.norm)
        self._one = loader.kernels.upload([1.0], "float32")

    def __call__(self, residual: Tensor, addend: Tensor, inputs: Tensor, adapters: RowAdapters) -> Tensor:
        """Adds `addend` to the residual stream in place, and returns the block's output. `inputs` covers all layers."""
        self._kernels.add_and_scale(residual, addend, self._one)
        gates = self._gate_proj(residual, adapters)
        gated = self._kernels.gate(gates, inputs[:, self._columns], self._activation, self._dtype)
        return self._norm(self._down_proj(gated, adapters), adapters)
