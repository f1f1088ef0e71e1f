"""Reads one rank's shards of a checkpoint onto its device, for the layers to build themselves from."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from ..core.config import ModelConfig, RunnerConfig
from ..core.errors import ModelError
from ..core.model_spec import AttentionSpec, ModuleSpec, QueryScaling, Role
from .adapters.expert_slots import ExpertSlots
from .adapters.slots import Adaptable, LinearSlots
from .checkpoint import ALL, Checkpoint, Shard
from .kernels.operands import ExpertLoras, LoraStack, Weight
from .kernels.quantized import Matrix, QuantizedMatrix, can_join
from .kernels.reference import Kernels
from .layers.rotary import query_scales, rope_table
from .layout import Layout
from .parallel import Group
from .quantization.base import WeightFormat
from .quantization.plain import PLAIN
from .quantization.registry import Quantizer

FormatOf = Callable[[str], WeightFormat]  # A FormatOf returns the format in which a module runs.


class WeightReader:
    """Turns the tensors of any checkpoint into the kernels' operands."""

    def __init__(
        self, config: ModelConfig, kernels: Kernels, checkpoint: Checkpoint, format_of: FormatOf | None = None
    ) -> None:
        """Without `format_of`, the checkpoint holds plain tensors, which are quantized as the config says."""
        self.kernels = kernels
        self.checkpoint = checkpoint
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self._format_of = format_of
        self._quantizer = Quantizer(config, kernels)

    def vector(self, name: str, part: slice = ALL, rounded: bool = True) -> Tensor:
        """Returns a bias or a norm's weight in float32. By default it is first rounded to the model's dtype."""
        values = self.checkpoint.read_unquantized(name, part).to(self.dtype if rounded else torch.float32)
        return values.to(self.kernels.device, torch.float32, copy=True)

    def _load(self, shard: Shard, role: Role = Role.UP_PROJ) -> Matrix:
        """`role` stands in for the module's own in a checkpoint of plain tensors, which has no layout."""
        if self._format_of is None:
            module = ModuleSpec(role, self.checkpoint.shapes[f"{shard.module}.weight"])
            weight_format = self._quantizer.format_of(PLAIN, module)
        else:
            weight_format = self._format_of(shard.module)
        return weight_format.load(self.checkpoint, shard, self.dtype)

    def weight(self, shard: Shard) -> Weight:
        return self.kernels.pack(self._load(shard))

    def matrix(self, module: str) -> Weight:
        """Returns the whole weight of one module, in a format that suits a head and an embedding too."""
        return self.kernels.pack(self._load(Shard(module, ALL), Role.HEAD))

    def projection(self, module: str) -> Weight:
        """Returns the whole weight of one module that is only multiplied, and that may be rounded more coarsely."""
        return self.weight(Shard(module, ALL))

    def fused_weights(self, shards: Sequence[Shard]) -> list[Weight]:
        """Returns weights whose outputs are those of these shards, in order. Shards in one format share a weight."""
        runs: list[list[Matrix]] = []
        for matrix in map(self._load, shards):
            if not (runs and can_join(runs[-1][0], matrix)):
                runs.append([])
            runs[-1].append(matrix)
        return [self.kernels.pack(*run) for run in runs]

    def expert_weights(self, experts: Sequence[Sequence[Shard]]) -> list[Weight]:
        """Works like `fused_weights` for `Kernels.expert_linear`, given the shards of each expert."""
        first = [self._load(shard) for shard in experts[0]]
        # Reordered inputs may be in the same order for the first expert's shards, and not for another's.
        is_reordered = isinstance(first[0], QuantizedMatrix) and first[0].is_reordered
        if not is_reordered and all(can_join(first[0], other) for other in first[1:]):
            return [self._expert_weight(first, experts)]
        return [
            self._expert_weight([matrix], [[shards[part]] for shards in experts]) for part, matrix in enumerate(first)
        ]

    def _expert_weight(self, first: list[Matrix], experts: Sequence[Sequence[Shard]]) -> Weight:
        """`first` has the first expert's shards, which are loaded already."""
        matrices = chain([first], ([self._load(shard) for shard in shards] for shards in experts[1:]))
        try:
            return self.kernels.pack_experts(matrices, len(experts))
        except ValueError as error:
            raise ModelError(f"cannot load {experts[0][0].module} of {self.checkpoint.model_name}: {error}") from None


class Loader(WeightReader):
    """Gives decoder layers their weights, their adapter slots and their rope tables on one rank."""

    def __init__(
        self,
        config: RunnerConfig,
        kernels: Kernels,
        group: Group,
        checkpoint: Checkpoint,
        format_of: FormatOf | None = None,
        cache_scales: dict[int, Tensor] | None = None,
    ) -> None:
        super().__init__(config, kernels, checkpoint, format_of)
        self.config = config
        self.spec = config.spec
        self.layout = Layout(config.spec)
        self.group = group
        self.cache_scales = cache_scales or {}  # Each layer that writes an fp8 KV cache has its scales here.
        self.adaptables: list[Adaptable] = []  # The list holds everything built so far that an adapter can change.
        self._rope_tables: dict[object, Tensor] = {}
        self._query_scales: dict[QueryScaling, Tensor] = {}

    def rope_table(self, attention: AttentionSpec) -> Tensor:
        """Returns a layer's rope table. Layers with equal settings share one."""
        key = (attention.rope, attention.head_dim)
        if key not in self._rope_tables:
            self._rope_tables[key] = rope_table(attention, self.config.max_model_len).to(self.kernels.device)
        return self._rope_tables[key]

    def query_scales(self, scaling: QueryScaling) -> Tensor:
        """Returns the scale of each position's queries. Layers with equal settings share one tensor."""
        if scaling not in self._query_scales:
            self._query_scales[scaling] = query_scales(scaling, self.config.max_model_len).to(self.kernels.device)
        return self._query_scales[scaling]

    def _adds_bias(self, shard: Shard) -> bool:
        """The ranks' partial sums are added together, so only rank 0 includes the bias in its sum."""
        return shard.inputs is None or self.group.rank == 0

    def bias(self, shards: Sequence[Shard]) -> Tensor | None:
        """Returns the shards' concatenated biases, or None if they have none or another rank adds them."""
        if f"{shards[0].module}.bias" not in self.checkpoint.shapes or not self._adds_bias(shards[0]):
            return None
        return torch.cat([self.vector(f"{shard.module}.bias", shard.outputs) for shard in shards])

    def adapter_slots(self, shards: Sequence[Shard], in_features: int, bias: Tensor | None) -> LinearSlots | None:
        """Allocates the adapter slots over the shards of a fused weight. There are none unless LoRA is enabled."""
        config = self.config
        if not config.max_loras:
            return None
        widths = [shard.width for shard in shards]
        device = self.kernels.device
        stack = LoraStack.empty(config.max_loras, config.max_lora_rank, in_features, widths, self.dtype, device)
        slots = LinearSlots(shards, stack, bias, self._adds_bias(shards[0]))
        self.adaptables.append(slots)
        return slots

    def expert_slots(
        self, experts: Sequence[Sequence[Shard]], in_features: int, bias: Tensor | None
    ) -> ExpertSlots | None:
        """Does what `adapter_slots` does, given the shards of each expert. bias: [num_experts, out_features]"""
        config = self.config
        if not config.max_loras:
            return None
        widths = [shard.width for shard in experts[0]]
        loras = ExpertLoras(config.max_loras, config.max_lora_rank, widths, self.dtype, self.kernels.device)
        slots = ExpertSlots(experts, loras, in_features, bias, self._adds_bias(experts[0][0]))
        self.adaptables.append(slots)
        return slots
