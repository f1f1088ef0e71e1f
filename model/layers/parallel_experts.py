"""Experts that run beside a layer's dense feed-forward network, as in Gemma 4."""

from torch import Tensor

from ...core.model_spec import ParallelExpertsSpec, Role
from ..batch import RowAdapters
from ..kernels.operands import Rows
from ..loader import Loader
from .moe import Moe
from .norm import ResidualNorm


class ParallelExperts:
    """One rank's shard of the experts, with the norms around them and the one on the dense network's output."""

    def __init__(self, loader: Loader, spec: ParallelExpertsSpec, layer: int) -> None:
        def norm(role: Role, scale: float = 1.0, feeds_matmuls: bool = False) -> ResidualNorm:
            return ResidualNorm(loader, loader.layout.name(role, layer), spec.norm, scale, feeds_matmuls=feeds_matmuls)

        self._all_reduce = loader.group.all_reduce
        self._moe = Moe(loader, spec.moe, layer)
        self._router_norm = norm(Role.ROUTER_NORM, loader.spec.hidden_size**-0.5, feeds_matmuls=True)
        self._input_norm = norm(Role.EXPERTS_NORM, feeds_matmuls=True)
        self._output_norm = norm(Role.EXPERTS_OUTPUT_NORM)
        self._dense_output_norm = norm(Role.DENSE_OUTPUT_NORM)

    def __call__(self, residual: Tensor, dense: Tensor, rows: Rows, adapters: RowAdapters) -> tuple[Tensor, Tensor]:
        """Returns the normalized outputs of the dense network and of the experts. The caller adds the two."""
        partial = self._moe(self._input_norm(residual, adapters), rows, adapters, self._router_norm(residual, adapters))
        return self._dense_output_norm(dense, adapters), self._output_norm(self._all_reduce(partial), adapters)
