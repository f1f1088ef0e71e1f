"""A language model's checkpoint, read by its family's names and through its weight format."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core.model_spec import ModelSource, ModelSpec, Role, Shapes
from .checkpoint import ALL, CPU, Checkpoint, Shard
from .fused import FusedModule, Placement
from .layout import Layout
from .quantization.base import WeightFormat
from .quantization.expert_list import is_listed, listed_expert
from .quantization.fused import PartFormat
from .quantization.plain import PLAIN, PlainStackFormat
from .quantization.registry import Quantizer, open_format
from .tensor_names import TensorNames, usual_quantized_name


def _read_bias(checkpoint: Checkpoint, placement: Placement, outputs: slice = ALL) -> Tensor:
    fused = placement.fused
    name = fused.bias_name
    expert = () if placement.expert is None else (placement.expert,)
    if expert and is_listed(checkpoint, fused.name):
        name = f"{listed_expert(fused.name, *expert)}.bias"
        expert = ()
    slices = fused.outputs_of(placement.part, outputs)
    return torch.cat([checkpoint.read_unquantized(name, *expert, rows) for rows in slices])


class StoredWeights:
    """The decoder loads from this. DoRA, speculators and training use it to read matrices of the target."""

    def __init__(
        self,
        source: ModelSource,
        spec: ModelSpec,
        device: torch.device = CPU,
        quantizer: Quantizer | None = None,
        select: Callable[[str], str | None] | None = None,
    ) -> None:
        """`device` is where dummy weights are generated. Without `quantizer`, the model runs as it is stored.

        `select` is for files that hold more than this model. It gives a tensor's name in this model, or None.
        """
        self._quantizer = quantizer
        self._latest: tuple[str, WeightFormat] | None = None  # This is the last module of the file that was rounded.
        self.layout = Layout(spec)
        self._format = open_format(None if source.is_dummy else spec.quantization)
        self._fused: dict[str, FusedModule] = {}  # The files hold these in place of their parts.
        if source.is_dummy:
            self._required = self.layout.plain_shapes()
            self.checkpoint = Checkpoint.of_model(source, self._required, device)
            return
        self.checkpoint = Checkpoint.of_model(source, {})
        if select is not None:
            self.checkpoint.rename(select)
            self.checkpoint.left_out.clear()  # These belong to the other model, so they are not logged as ignored.
        self._place_in_model()
        self._fused = self._stored_fused()
        self._required = self._required_tensors()
        self._standardize_names()
        self._add_aliases()

    def _place_in_model(self) -> None:
        """Gives the tensors the layout's prefix, and leaves out those that the decoder does not use."""
        names = TensorNames(self.layout)
        idle = tuple(f"{module}." for module in self.layout.idle_modules())
        self.checkpoint.rename(lambda name: None if names.is_unused(name) else names.in_model(name) or name)
        self.checkpoint.rename(lambda name: None if name.startswith(idle) else name)
        if self.layout.spec.quantization:
            self.checkpoint.rename(lambda name: self.layout.unfused_name(usual_quantized_name(name)))

    def _stored_fused(self) -> dict[str, FusedModule]:
        """Returns the fused modules that the checkpoint should hold. GPTQModel stores the parts of some instead."""
        modules = (name.rpartition(".")[0] for name in self.checkpoint.shapes)
        parts = set(filter(self.layout.is_internal, modules))
        usual = self.layout.stored_fused(self._stored_stacks())
        return {name: fused for name, fused in usual.items() if fused.parts[0][0] not in parts}

    def _stored_stacks(self) -> set[str]:
        """Returns the stacks of experts that the checkpoint should hold. It stores any other experts singly."""
        found = self.checkpoint.shapes.keys()
        stacks = [fused for fused in self.layout.fused.values() if fused.is_stack]
        held = {stack.name for stack in stacks if found & self._stored_format(stack).tensors(stack.name, stack.shape)}
        if not held:
            return held
        # If a stack is simply missing, the error should name it, and not each of its experts.
        modules = {self.layout.checkpoint_name(name).rpartition(".")[0] for name in found}
        return held | {stack.name for stack in stacks if modules.isdisjoint(stack.parts[0])}

    def _standardize_names(self) -> None:
        """Gives the layout's names to the tensors of any checkpoint that transformers would load."""
        layout = self.layout
        checkpoint = self.checkpoint
        required = self._required
        # A saved `state_dict()` has the names that modules have in memory.
        checkpoint.rename(lambda name: name if name in required else layout.checkpoint_name(name))
        # A bias that the config leaves out is harmless only if it is zero. `check` refuses any other.
        biases = {f"{module}.bias" for module in (*layout.modules, *layout.fused)}
        stray_biases = (checkpoint.shapes.keys() - required.keys()) & biases
        checkpoint.rename(lambda name: None if name in stray_biases and not checkpoint.read(name).any() else name)
        embedding = f"{layout.embedding}.weight"
        if layout.spec.tied_head and embedding not in checkpoint.shapes:  # Tied weights may be stored as the head's.
            checkpoint.rename(lambda name: embedding if name == f"{layout.head}.weight" else name)

    def _add_aliases(self) -> None:
        """Lets the layers read bare parameters and fused biases as the weights and the biases of plain modules."""
        checkpoint = self.checkpoint
        for name, module in self.layout.modules.items():
            if self.layout.is_bare(name):
                checkpoint.add_alias(f"{name}.weight", module.shape, partial(checkpoint.read_unquantized, name))
            elif module.has_bias and (placement := self._placement(name)):
                checkpoint.add_alias(f"{name}.bias", module.shape[:1], partial(_read_bias, checkpoint, placement))

    def _placement(self, module: str) -> Placement | None:
        """Returns where the checkpoint stores a module, or None if the module has tensors of its own."""
        placement = self.layout.placement(module)
        return placement if placement and placement.fused.name in self._fused else None

    def _stored_format(self, fused: FusedModule) -> WeightFormat:
        if not fused.is_stack:
            return self._format.of_module(self.checkpoint, fused.name, fused.shape) or PLAIN
        return self._format.of_stack(self.checkpoint, fused.name, fused.shape) or PlainStackFormat(fused.is_transposed)

    def _own_format(self, module: str) -> WeightFormat:
        """Returns the format of a plain module that has tensors of its own."""
        spec = self.layout.modules[module]
        return (self._format.of_module(self.checkpoint, module, spec.shape) if spec.is_projection else None) or PLAIN

    @property
    def _head_tensors(self) -> Shapes:
        head = self.layout.head
        return self._own_format(head).tensors(head, self.layout.modules[head].shape)

    def format_of(self, module: str) -> WeightFormat:
        """Returns a plain module's format. A `quantization_config` covers linear modules only."""
        if placement := self._placement(module):
            return PartFormat(self._stored_format(placement.fused), placement)
        return self._own_format(module)

    def running_format(self, module: str) -> WeightFormat:
        """Returns the format in which a plain module runs, after any quantization on load."""
        if self._quantizer is None:
            return self.format_of(module)
        placement = self._placement(module)
        name = placement.fused.name if placement else module
        # A format may remember what it learnt from a pass over the whole matrix, which its next part needs too.
        if self._latest is None or self._latest[0] != name:
            spec = self.layout.modules[module]
            if placement:
                stored = self._stored_format(placement.fused)
                spec = replace(self.layout.modules[placement.fused.parts[0][0]], shape=placement.fused.shape[-2:])
            else:
                stored = self._own_format(module)
                if spec.role is Role.EMBEDDING and self.stored_as(self.layout.head) == module:
                    spec = replace(spec, role=Role.HEAD)
            self._latest = (name, self._quantizer.format_of(stored, spec))
        return PartFormat(self._latest[1], placement) if placement else self._latest[1]

    def _required_tensors(self) -> Shapes:
        shapes = self.layout.tensor_shapes(self._fused)
        for name, module in self.layout.unfused_modules(self._fused).items():
            if module.is_projection and f"{name}.weight" in shapes:  # A tied head has no weight to replace.
                del shapes[f"{name}.weight"]
                shapes |= self._own_format(name).tensors(name, module.shape)
        for name, fused in self._fused.items():
            del shapes[fused.weight_name]
            shapes |= self._stored_format(fused).tensors(name, fused.shape)
            if fused.has_bias and is_listed(self.checkpoint, name):
                num_experts, width = shapes.pop(fused.bias_name)
                shapes |= {f"{listed_expert(name, expert)}.bias": (width,) for expert in range(num_experts)}
        return shapes

    def check(self, without: Collection[str] = (), file_name: Callable[[str], str] = str) -> None:
        """Raises ModelError unless the checkpoint has exactly the model's tensors. A tied head may be stored too.

        It may lack the modules in `without`. `file_name` undoes `select`, for the name of a missing tensor.
        """
        found = self.checkpoint.shapes
        head = self._head_tensors
        shapes = self._required | ({} if head.keys().isdisjoint(found) else head)
        elsewhere = tuple(f"{module}." for module in without)
        required = {
            name if name in found else file_name(name): shape
            for name, shape in shapes.items()
            if not name.startswith(elsewhere)
        }
        self.checkpoint.check_fits(required, shapes, self.checkpoint.model_name)

    def stored_as(self, module: str) -> str:
        """Returns the module whose tensors hold this one's matrix, which is the embedding for a head without any."""
        is_tied = module == self.layout.head and not self._head_tensors.keys() <= self.checkpoint.shapes.keys()
        return self.layout.embedding if is_tied else module

    def dequantize(self, module: str, rows: slice = ALL) -> Tensor:
        """Returns rows of a module's matrix in a floating-point dtype. The result may be a view of the file."""
        module = self.stored_as(module)
        return self.format_of(module).dequantize(self.checkpoint, Shard(module, rows))

    def running_rows(self, module: str, rows: slice) -> Tensor:
        """Works like `dequantize`, but returns the values that the model computes with."""
        module = self.stored_as(module)
        return self.running_format(module).dequantize(self.checkpoint, Shard(module, rows))
