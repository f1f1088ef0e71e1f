"""The dense feed-forward network, sharded along its intermediate features."""

from torch import Tensor

from ...core.model_spec import GatedMlpSpec, Role
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import Rows
from ..loader import Loader
from .linear import Linear


class GatedMlp:
    """One rank's shard of down(activation(gate(x)) * up(x))."""

    is_recordable = True

    def __init__(self, loader: Loader, spec: GatedMlpSpec, layer: int) -> None:
        def name(role: Role) -> str:
            return loader.layout.name(role, layer)

        self._activation = spec.activation
        share = loader.group.share(spec.intermediate_size)
        self._gate_up_proj = Linear(loader, Shard(name(Role.GATE_PROJ), share), Shard(name(Role.UP_PROJ), share))
        self._down_proj = Linear(loader, Shard(name(Role.DOWN_PROJ), slice(0, loader.spec.hidden_size), inputs=share))

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters) -> Tensor:
        """Returns this rank's partial sum of the output."""
        return self._down_proj(self._gate_up_proj.gated(x, adapters, self._activation), adapters)
