"""The names and shapes of one model's tensors, which follow from its spec and its family's map of names."""

from dataclasses import dataclass
from functools import cached_property

from ..core.model_spec import ModelSpec, ModuleSpec, MoeSpec, Role, Shapes
from .families.registry import FAMILIES

# The roles of the modules that each stacked parameter joins, in the order of its outputs.
_STACKED_ROLES = {
    Role.STACKED_GATE_UP_PROJ: (Role.EXPERT_GATE_PROJ, Role.EXPERT_UP_PROJ),
    Role.STACKED_DOWN_PROJ: (Role.EXPERT_DOWN_PROJ,),
}


@dataclass(frozen=True, slots=True)
class StackedExperts:
    """A parameter in which transformers holds the same projections of all the experts in a layer."""

    shape: tuple[int, int, int]  # [num_experts, out_features, in_features]
    modules: list[list[str]]  # Each expert has a list of the modules whose outputs are concatenated.


class Layout:
    """Names a model's modules as its checkpoints do. All code outside the families gets tensor names from here."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._family = FAMILIES[spec.family]
        self.embedding = self.name(Role.EMBEDDING)
        self.head = self.name(Role.HEAD)
        self.modules = {self.name(module.role, module.layer, module.expert): module for module in spec.modules()}

    def name(self, role: Role, layer: int | None = None, expert: int | None = None) -> str:
        return self._family.names[role].format(layer=layer, expert=expert)

    def checkpoint_name(self, adapter_name: str) -> str:
        """Translates PEFT's name for a module or a tensor into the checkpoint's."""
        for old, new in self._family.adapter_renames.items():
            adapter_name = adapter_name.replace(old, new)
        return adapter_name

    def projections(self) -> dict[str, ModuleSpec]:
        """Returns every linear module, including the head."""
        return {name: module for name, module in self.modules.items() if module.is_projection}

    def tensor_shapes(self) -> Shapes:
        """Returns every tensor that an unquantized checkpoint must hold."""
        shapes: Shapes = {}
        for name, module in self.modules.items():
            shapes[f"{name}.weight"] = module.shape
            if module.has_bias:
                shapes[f"{name}.bias"] = module.shape[:1]
        if self.spec.tied_head:
            del shapes[f"{self.head}.weight"]
        return shapes

    @cached_property
    def stacked_experts(self) -> dict[str, StackedExperts]:
        """The stacked parameters of the MoE layers, by PEFT's names and in the order in which PEFT wraps them."""
        stacked = {}
        for index, layer in enumerate(self.spec.layers):
            if not isinstance(layer.ffn, MoeSpec):
                continue
            experts = range(layer.ffn.num_experts)
            for stacked_role, roles in _STACKED_ROLES.items():
                modules = [[self.name(role, index, expert) for role in roles] for expert in experts]
                out_features, in_features = self.modules[modules[0][0]].shape
                shape = (len(experts), len(roles) * out_features, in_features)
                stacked[self.name(stacked_role, index)] = StackedExperts(shape, modules)
        return stacked
