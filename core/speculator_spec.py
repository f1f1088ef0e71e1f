"""The speculators, which guess from the target's hidden states: their sizes and the tensors in their checkpoints."""

from dataclasses import dataclass
from math import sqrt

from .model_spec import EMBEDDING, HEAD, ModelSpec, Shapes


@dataclass(frozen=True, slots=True)
class MlpSpec:
    vocab_size: int
    hidden_size: int  # the target's
    inner_size: int
    num_stages: int
    is_tied: bool
    scales_input: bool

    @property
    def state_weight(self) -> float:
        return float(0.5 ** (0.5 / self.num_stages))

    @property
    def embedding_weight(self) -> float:
        return sqrt((1 - self.state_weight**2) * self.inner_size / 2)

    def modules(self, stage: int) -> tuple[str, str, str, str]:
        """The projection, embedding, norm and head that a stage uses."""
        projection, rest = (min(stage, 1), 0) if self.is_tied else (stage, stage)
        return f"proj.{projection}", f"emb.{rest}", f"ln.{rest}", f"head.{rest}"

    def tensor_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for stage in range(self.num_stages):
            projection, embedding, norm, head = self.modules(stage)
            shapes[f"{projection}.weight"] = (self.inner_size, self.inner_size if stage else self.hidden_size)
            shapes[f"{embedding}.weight"] = shapes[f"{head}.weight"] = (self.vocab_size, self.inner_size)
            shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = (self.inner_size,)
        return shapes


@dataclass(frozen=True, slots=True)
class EagleSpec:
    """What EAGLE-3 has beyond a decoder's layers."""

    first_layer: str  # its name in the checkpoint
    draft_vocab_size: int
    target_hidden_size: int
    tapped_layers: tuple[int, ...]
    num_tokens: int | None = None  # the proposal length that its config recommends
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    def stored_name(self, name: str) -> str:
        """A checkpoint's name for what a decoder would call `name`."""
        return name.removeprefix("model.").replace("layers.0.", f"{self.first_layer}.")

    def tensor_shapes(self, layers: ModelSpec) -> Shapes:
        """By a decoder's names. The embedding may be left out of a checkpoint, and `t2d` is not needed."""
        hidden, features = layers.hidden_size, len(self.tapped_layers) * self.target_hidden_size
        shapes = layers.tensor_shapes() | {
            f"{EMBEDDING}.weight": (layers.vocab_size, hidden),
            f"{HEAD}.weight": (self.draft_vocab_size, hidden),
            "fc.weight": (hidden, features),
            "model.layers.0.hidden_norm.weight": (hidden,),
        }
        for projection in "qkv":  # these read the token and the state side by side
            name = f"model.layers.0.self_attn.{projection}_proj.weight"
            shapes[name] = (shapes[name][0], 2 * hidden)
        if self.draft_vocab_size != layers.vocab_size:
            shapes["d2t"] = (self.draft_vocab_size,)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (features,)
        for part in range(len(self.tapped_layers)) if self.fc_norm else ():
            shapes[f"fc_norm.{part}.weight"] = (self.target_hidden_size,)
        return shapes
