"""The Gated DeltaNet layer, sharded by head."""

import torch
from torch import Tensor

from ...core.model_spec import SILU, GatedDeltaSpec, Role
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import DeltaWeights, Rows
from ..loader import Loader
from .linear import Linear
from .norm import HeadNorms


class GatedDelta:
    """One rank's heads of a Gated DeltaNet layer. Adapters may change its projections and its norm."""

    is_recordable = True

    def __init__(self, loader: Loader, spec: GatedDeltaSpec, layer: int) -> None:
        def name(role: Role) -> str:
            return loader.layout.name(role, layer)

        def vector(role: Role, part: slice) -> Tensor:
            # Checkpoints keep A_log in float32, since the decay is very sensitive to it.
            return loader.vector(f"{name(role)}.weight", part, rounded=False)

        config = loader.config
        self._kernels = loader.kernels
        self._dtype = loader.dtype
        self._slot_size = spec.state_bytes(config.dtype, loader.group.size, config.max_proposal) // 4
        own = spec.per_rank(loader.group.size)
        keys = loader.group.share(spec.key_size)
        values = loader.group.share(spec.value_size)
        heads = loader.group.share(spec.num_value_heads)

        shares = {
            Role.DELTA_Q_PROJ: keys,
            Role.DELTA_K_PROJ: keys,
            Role.DELTA_V_PROJ: values,
            Role.DELTA_B_PROJ: heads,
            Role.DELTA_A_PROJ: heads,
            Role.DELTA_Z_PROJ: values,
        }
        self._in_proj = Linear(loader, *(Shard(name(role), share) for role, share in shares.items()))
        self._norm = HeadNorms(loader, [name(Role.DELTA_NORM)] * own.num_value_heads, spec.norm)
        self._out_proj = Linear(loader, Shard(name(Role.DELTA_OUT_PROJ), slice(0, config.spec.hidden_size), values))

        # The convolution's channels are all the queries, then all the keys, then all the values.
        parts = ((0, keys), (spec.key_size, keys), (2 * spec.key_size, values))
        conv = torch.cat([vector(Role.DELTA_CONV, slice(at + share.start, at + share.stop)) for at, share in parts])
        self._weights = DeltaWeights(
            spec=own,
            conv=conv[:, 0].T.contiguous(),
            decay_rates=vector(Role.DELTA_A_LOG, heads).exp(),
            dt_bias=vector(Role.DELTA_DT_BIAS, heads),
            log_length=spec.log_length(config.max_proposal),
        )

    def empty_cache(self, num_blocks: int) -> Tensor:
        """Allocates this many state slots, as [num_slots, slot_size]."""
        return self._kernels.empty_pool((num_blocks, self._slot_size), torch.float32)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, cache: Tensor) -> Tensor:
        """Updates the states as the rows' block tables say, and returns this rank's partial sum of the output."""
        spec = self._weights.spec
        inputs, z = self._in_proj(x, adapters).split([spec.input_size, spec.value_size], dim=1)
        y = self._kernels.gated_delta(inputs, self._weights, cache, rows)
        self._norm(y, adapters)
        return self._out_proj(self._kernels.gate(z, y, SILU, self._dtype), adapters)
