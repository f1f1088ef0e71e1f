"""The mixture-of-experts feed-forward network."""

from torch import Tensor

from ...core.model_spec import MoeSpec, Role
from ..batch import RowAdapters
from ..checkpoint import Shard
from ..kernels.operands import Rows
from ..loader import Loader
from .linear import ExpertLinear, Linear


class Moe:
    """One rank's shard of every expert. The shapes of the collectives therefore never depend on the routing."""

    is_recordable = True

    def __init__(self, loader: Loader, spec: MoeSpec, layer: int) -> None:
        def name(role: Role, expert: int | None = None) -> str:
            return loader.layout.name(role, layer, expert)

        self._kernels = loader.kernels
        self._spec = spec
        hidden = slice(0, loader.spec.hidden_size)
        router = [Shard(name(Role.ROUTER), slice(0, spec.num_experts))]
        if spec.shared_size:
            router.append(Shard(name(Role.SHARED_EXPERT_GATE), slice(0, 1)))  # Its logit follows those of the experts.
            share = loader.group.share(spec.shared_size)
            shared_gate_up = [Shard(name(role), share) for role in (Role.SHARED_GATE_PROJ, Role.SHARED_UP_PROJ)]
            self._shared_gate_up_proj = Linear(loader, *shared_gate_up)
            self._shared_down_proj = Linear(loader, Shard(name(Role.SHARED_DOWN_PROJ), hidden, inputs=share))
        self._router = Linear(loader, *router)
        self._scales = loader.vector(f"{name(Role.EXPERT_SCALES)}.weight") if spec.has_expert_scales else None

        share = loader.group.share(spec.intermediate_size)
        gate_up = []
        down = []
        for expert in range(spec.num_experts):
            gate_up.append([Shard(name(role, expert), share) for role in (Role.EXPERT_GATE_PROJ, Role.EXPERT_UP_PROJ)])
            down.append([Shard(name(Role.EXPERT_DOWN_PROJ, expert), hidden, inputs=share)])
        self._gate_up_proj = ExpertLinear(loader, gate_up)
        self._down_proj = ExpertLinear(loader, down)

    def __call__(self, x: Tensor, rows: Rows, adapters: RowAdapters, router_input: Tensor | None = None) -> Tensor:
        """Returns this rank's partial sum of the output. The router reads x, unless it is given its own input."""
        kernels = self._kernels
        spec = self._spec
        logits = self._router(x if router_input is None else router_input, adapters)
        routing = kernels.route(
            logits[:, : spec.num_experts], spec.experts_per_token, rows, spec.renormalizes, self._scales
        )
        activated = self._gate_up_proj.gated(x, routing, adapters, spec.activation)
        y = self._down_proj(activated, routing, adapters)
        if not spec.shared_size:
            return kernels.combine(y, routing)
        activated = self._shared_gate_up_proj.gated(x, adapters, spec.activation)
        return kernels.combine(y, routing, (self._shared_down_proj(activated, adapters), logits[:, spec.num_experts :]))
