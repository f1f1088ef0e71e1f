"""The modules that a decoder is made of, and their roles."""

from dataclasses import dataclass
from enum import Enum, auto
from math import prod

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

Shapes = dict[str, tuple[int, ...]]  # A Shapes maps each tensor's name to its shape.


class Role(Enum):
    """What a module does in the decoder."""

    EMBEDDING = auto()
    FINAL_NORM = auto()
    HEAD = auto()
    MIXER_NORM = auto()
    FFN_NORM = auto()
    MIXER_OUTPUT_NORM = auto()
    FFN_OUTPUT_NORM = auto()
    LAYER_SCALE = auto()

    # These belong to experts that run beside a dense MLP.
    DENSE_OUTPUT_NORM = auto()
    ROUTER_NORM = auto()
    EXPERTS_NORM = auto()
    EXPERTS_OUTPUT_NORM = auto()

    # The first three compute the per-layer inputs, and the others are each layer's block that takes them in.
    PER_LAYER_EMBEDDING = auto()
    PER_LAYER_INPUT_PROJ = auto()
    PER_LAYER_INPUT_NORM = auto()
    PER_LAYER_GATE_PROJ = auto()
    PER_LAYER_DOWN_PROJ = auto()
    PER_LAYER_OUTPUT_NORM = auto()

    Q_PROJ = auto()
    K_PROJ = auto()
    V_PROJ = auto()
    O_PROJ = auto()
    Q_NORM = auto()
    K_NORM = auto()
    OUTPUT_GATE_PROJ = auto()
    SINKS = auto()

    # These belong to a Gated DeltaNet layer.
    DELTA_Q_PROJ = auto()
    DELTA_K_PROJ = auto()
    DELTA_V_PROJ = auto()
    DELTA_Z_PROJ = auto()
    DELTA_B_PROJ = auto()
    DELTA_A_PROJ = auto()
    DELTA_OUT_PROJ = auto()
    DELTA_CONV = auto()
    DELTA_A_LOG = auto()
    DELTA_DT_BIAS = auto()
    DELTA_NORM = auto()

    GATE_PROJ = auto()
    UP_PROJ = auto()
    DOWN_PROJ = auto()

    ROUTER = auto()
    EXPERT_GATE_PROJ = auto()
    EXPERT_UP_PROJ = auto()
    EXPERT_DOWN_PROJ = auto()
    EXPERT_SCALES = auto()
    SHARED_GATE_PROJ = auto()
    SHARED_UP_PROJ = auto()
    SHARED_DOWN_PROJ = auto()
    SHARED_EXPERT_GATE = auto()  # The sigmoid of this projection's one output multiplies the shared expert's result.

    # An MTP head normalizes a token's embedding and a hidden state, and projects the two to its layer's input.
    MTP_TOKEN_NORM = auto()
    MTP_STATE_NORM = auto()
    MTP_PROJ = auto()


# These projections have few outputs, each of which decides much, so rounding them would cost more than it saves.
_GATES = (Role.ROUTER, Role.SHARED_EXPERT_GATE, Role.DELTA_B_PROJ, Role.DELTA_A_PROJ)


@dataclass(frozen=True, slots=True)
class ModuleSpec:
    """One module that has a weight: a projection, the embedding or a norm."""

    role: Role
    shape: tuple[int, ...]  # [out_features, in_features], [vocab_size, hidden_size] or [width]
    has_bias: bool = False
    layer: int | None = None
    expert: int | None = None
    is_fixed: bool = False  # True if the decoder cannot apply an adapter to it. It is then never quantized either.
    is_parameter: bool = False  # True for a projection that transformers holds without an `nn.Linear`

    @property
    def is_embedding(self) -> bool:
        return self.role in (Role.EMBEDDING, Role.PER_LAYER_EMBEDDING)

    @property
    def is_projection(self) -> bool:
        return len(self.shape) == 2 and not self.is_embedding and not self.is_fixed

    @property
    def is_bulk(self) -> bool:
        """True for the projections that hold most of a model's weights, which are all but the head and the gates."""
        return self.is_projection and self.role is not Role.HEAD and self.role not in _GATES

    @property
    def num_parameters(self) -> int:
        return prod(self.shape) + (self.shape[0] if self.has_bias else 0)


@dataclass(frozen=True, slots=True)
class NormSpec:
    """An RMS norm, which multiplies by `offset` plus its stored weight."""

    eps: float
    offset: float = 0.0
