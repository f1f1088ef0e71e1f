"""Self-attention over a paged KV cache, sharded by head."""

from torch import Tensor

from ...core.model_spec import AttentionSpec, Role
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import FP8_CACHE, AttentionOptions, Rows
from ..loader import Loader
from .linear import Linear
from .norm import HeadNorms


class Attention:
    """One rank's heads of an attention layer."""

    is_recordable = True

    def __init__(self, loader: Loader, spec: AttentionSpec, layer: int) -> None:
        def name(role: Role) -> str:
            return loader.layout.name(role, layer)

        self._kernels = loader.kernels
        self._window = spec.window
        self._rope = loader.rope_table(spec)
        self._options = _kernel_options(loader, spec, layer)
        self._cache_dtype = loader.dtype if self._options.cache_scales is None else FP8_CACHE
        num_heads = spec.num_heads // loader.group.size
        num_kv_heads = spec.kv_heads_per_rank(loader.group.size)
        self._block_shape = (num_kv_heads, 2, loader.config.block_size, spec.head_dim)

        q = loader.group.head_share(spec.num_heads, spec.head_dim)
        kv = loader.group.head_share(spec.num_kv_heads, spec.head_dim)
        shards = [Shard(name(Role.Q_PROJ), q)]
        if spec.kv_source is None:
            # Loading the keys' weight twice costs a model under 1% of its bytes, and saves each step a copy.
            shards += [Shard(name(Role.K_PROJ), kv), Shard(name(Role.K_PROJ if spec.k_is_v else Role.V_PROJ), kv)]
        self._gate_column = None
        if spec.has_output_gate:
            self._gate_column = sum(shard.width for shard in shards)
            shards.append(Shard(name(Role.OUTPUT_GATE_PROJ), q))
        self._qkv_proj = Linear(loader, *shards)
        self._o_proj = Linear(loader, Shard(name(Role.O_PROJ), slice(0, loader.spec.hidden_size), inputs=q))

        self._head_norms = None
        if spec.qk_norm is not None:
            modules = [name(Role.Q_NORM)] * num_heads
            num_weightless = 0
            if spec.kv_source is None:
                modules += [name(Role.K_NORM)] * num_kv_heads
                num_weightless = num_kv_heads if spec.has_v_norm else 0
            self._head_norms = HeadNorms(loader, modules, spec.qk_norm, num_weightless)

    def empty_cache(self, num_blocks: int) -> Tensor:
        """Allocates this layer's KV cache, as [num_blocks, num_kv_heads, 2, block_size, head_dim]."""
        return self._kernels.empty_pool((num_blocks, *self._block_shape), self._cache_dtype)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, cache: Tensor) -> Tensor:
        """Caches the rows' keys and values, if the layer has any, and returns this rank's partial sum of the output."""
        qkv = self._qkv_proj(x, adapters)
        norm = None if self._head_norms is None else self._head_norms.for_batch(adapters)
        y = self._kernels.fused_attention(
            qkv, cache, self._rope, rows, self._window, self._options, norm, self._gate_column
        )
        return self._o_proj(y, adapters)


def _kernel_options(loader: Loader, spec: AttentionSpec, layer: int) -> AttentionOptions:
    sinks = None
    if spec.has_sinks:
        module = loader.layout.name(Role.SINKS, layer)
        sinks = loader.vector(f"{module}.weight", loader.group.head_share(spec.num_heads, 1))
    cache_scales = loader.cache_scales.get(layer if spec.kv_source is None else spec.kv_source)
    if cache_scales is not None:
        cache_scales = cache_scales[loader.group.head_share(spec.num_kv_heads, 1)].to(loader.kernels.device, copy=True)
    return AttentionOptions(
        scale=spec.scale,
        rotary_dim=spec.rope.rotary_dim if spec.rope else None,
        query_scales=loader.query_scales(spec.query_scaling) if spec.query_scaling else None,
        sinks=sinks,
        writes_cache=spec.kv_source is None,
        cache_scales=cache_scales,
        model_dtype=loader.dtype,
    )
