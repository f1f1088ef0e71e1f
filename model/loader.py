"""Builds one rank's layers from a checkpoint, reading only that rank's slices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.config import ModelConfig, RunnerConfig
from ..core.errors import ModelError
from .adapters.slots import Adaptable, ModuleSlots, Shard
from .checkpoint import ALL, Checkpoint
from .kernels.operands import LoraStack, Weight
from .kernels.reference import Kernels
from .linear import ExpertLinear, Linear
from .norms import HeadNorms, Norm
from .parallel import Group


class WeightReader:
    """Turns a checkpoint's tensors into the kernels' operands."""

    def __init__(self, config: ModelConfig, kernels: Kernels, checkpoint: Checkpoint) -> None:
        self.kernels, self.checkpoint, self._name = kernels, checkpoint, config.source.name
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self._int8 = kernels.uses_int8(config.quantization, self.dtype)

    def _read(self, name: str, *index: slice) -> Tensor:
        tensor = self.checkpoint.read(name, *index)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise ModelError(f"{name} of {self._name} is {tensor.dtype}; quantization is not supported")
        return tensor.to(self.dtype)

    def vector(self, name: str, part: slice = ALL) -> Tensor:
        return self._read(name, part).to(self.kernels.device, torch.float32, copy=True)

    def _parts(self, shards: Sequence[Shard]) -> list[Tensor]:
        return [self._read(f"{shard.module}.weight", shard.outputs, shard.inputs or ALL) for shard in shards]

    def weight(self, *shards: Shard) -> Weight:
        return self.kernels.pack(*self._parts(shards), int8=self._int8)

    def matrix(self, module: str) -> Weight:
        return self.weight(Shard(module, ALL))


class Loader(WeightReader):
    def __init__(self, config: RunnerConfig, kernels: Kernels, group: Group, checkpoint: Checkpoint) -> None:
        super().__init__(config, kernels, checkpoint)
        self.config, self.spec, self.group = config, config.spec, group
        self.adaptables: list[Adaptable] = []

    def norm(self, module: str) -> Norm:
        name = f"{module}.weight"
        self.adaptables.append(
            norm := Norm(self.kernels, [name], self.vector(name)[None], self.dtype, self.spec.norm_eps)
        )
        return norm

    def head_norms(self, modules: Sequence[str]) -> HeadNorms:
        """Takes a module for each head."""
        names = [f"{module}.weight" for module in modules]
        gains = torch.stack([self.vector(name) for name in names])
        self.adaptables.append(norms := HeadNorms(self.kernels, names, gains, self.dtype, self.spec.norm_eps))
        return norms

    def _adds_bias(self, shard: Shard) -> bool:
        """Partial sums are added up, so only one of them may include a bias."""
        return shard.inputs is None or self.group.rank == 0

    def linear(self, *shards: Shard, weight: Weight | None = None) -> Linear:
        """Fuses the shards into one matmul, whose outputs follow each other in order."""
        weight, bias = weight or self.weight(*shards), None
        if f"{shards[0].module}.bias" in self.checkpoint.shapes and self._adds_bias(shards[0]):
            bias = torch.cat([self.vector(f"{shard.module}.bias", shard.outputs) for shard in shards])
        return Linear(self.kernels, weight, bias, self._slots(shards, weight.in_features, bias))

    def expert_linear(self, experts: Sequence[Sequence[Shard]]) -> ExpertLinear:
        weights = self.kernels.pack_experts(map(self._parts, experts), self._int8)
        return ExpertLinear(self.kernels, weights, [self._slots(shards, weights[0].in_features) for shards in experts])

    def _slots(self, shards: Sequence[Shard], in_features: int, bias: Tensor | None = None) -> list[ModuleSlots]:
        modules, column = [], 0
        for shard in shards if self.config.max_loras else ():
            own_bias = None if bias is None else bias[column : column + shard.width].clone()
            stack = self._empty_stack(in_features, shard.width)
            modules.append(ModuleSlots(shard, column, stack, own_bias, self._adds_bias(shard)))
            column += shard.width
        self.adaptables += modules
        return modules

    def _empty_stack(self, in_features: int, out_features: int) -> LoraStack:
        slots, lora_rank, device = self.config.max_loras, self.config.max_lora_rank, self.kernels.device
        return LoraStack(
            a=torch.empty(slots, lora_rank, in_features, dtype=self.dtype, device=device),
            b=torch.empty(slots, lora_rank, out_features, dtype=self.dtype, device=device),
            ranks=torch.zeros(slots, dtype=torch.int64, device=device),
            scales=torch.zeros(slots, dtype=torch.float32, device=device),
        )
