"""EAGLE-3: decoder layers whose input at each position is the target's state there and the token that follows.

It reads two layouts of checkpoint. The speculators library nests the layers' config under `transformer_layer_config`.
SafeAILab's flat layout is a Llama's config with a few more keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from ...core.cache_layout import PoolSizes
from ...core.config import DraftConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ModelError
from ...core.model_spec import DTYPE_BYTES, ModelSpec, Shapes
from ..batch import NO_ADAPTERS, Batch
from ..checkpoint import CPU, Checkpoint
from ..hf_config import spec_of
from ..kernels.reference import Kernels
from ..layers.decoder_layer import DecoderLayer
from ..layout import Layout
from ..loader import Loader
from ..parallel import Group
from .base import DraftModel
from .context import ConfigKeys, DraftContext, SpeculatorsKeys
from .vocabulary import TargetTables, load_target_ids

# The layers are Llama's or Qwen3's, and so are these names.
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class _LayerIds(ConfigKeys):
    eagle_aux_hidden_state_layer_ids: list[int] | None = Field(default=None, min_length=1)


class _Keys(_LayerIds, SpeculatorsKeys):
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: _LayerIds = Field(default_factory=_LayerIds)  # Some flat configs keep the layers' ids here.
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True, slots=True)
class EagleSpec:
    """The sizes of an EAGLE-3 drafter, and the tensors in its checkpoint."""

    layers: ModelSpec  # This describes its own decoder layers.
    first_layer: str  # This is the checkpoint's name for layer 0.
    draft_vocab_size: int
    target_hidden_size: int
    num_tapped_layers: int
    norm_before_residual: bool  # True if the residual stream starts from the normalized state
    norm_before_fc: bool  # True if the tapped states are normalized together before they are projected
    fc_norm: bool  # True if each tapped state is normalized alone before they are projected
    norm_output: bool  # True if the next pass reads the state after the final norm

    def stored_name(self, name: str) -> str:
        """Returns the checkpoint's name for the tensor that a decoder calls `name`."""
        return name.removeprefix("model.").replace("layers.0.", f"{self.first_layer}.")

    def tensor_shapes(self) -> Shapes:
        """Returns the tensors that it loads, under a decoder's names."""
        hidden = self.layers.hidden_size
        features = self.num_tapped_layers * self.target_hidden_size
        shapes = Layout(self.layers).tensor_shapes() | {
            f"{EMBEDDING}.weight": (self.layers.vocab_size, hidden),
            f"{HEAD}.weight": (self.draft_vocab_size, hidden),
            "fc.weight": (hidden, features),
            "model.layers.0.hidden_norm.weight": (hidden,),
        }
        for projection in "qkv":  # These read the token's embedding and the state, concatenated.
            name = f"model.layers.0.self_attn.{projection}_proj.weight"
            shapes[name] = (shapes[name][0], 2 * hidden)
        if self.draft_vocab_size != self.layers.vocab_size:
            shapes["d2t"] = (self.draft_vocab_size,)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (features,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{part}.weight": (self.target_hidden_size,) for part in range(self.num_tapped_layers)}
        return shapes

    def weight_bytes(self, dtype: str) -> int:
        return sum(map(prod, self.tensor_shapes().values())) * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int:
        return self.layers.kv_bytes_per_token(dtype, world_size)


def _read_layers(context: DraftContext, given: dict[str, Any]) -> ModelSpec:
    if given.get("model_type") not in ("llama", "qwen3"):
        raise context.refusal(f"its layers are {given.get('model_type')!r}, not 'llama' or 'qwen3'")
    keys = {key: value for key, value in given.items() if key != "architectures"}
    return spec_of({"num_hidden_layers": 1, **keys}, context.name)


def _tapped_layers(context: DraftContext, keys: _Keys) -> tuple[int, ...]:
    """Returns the target layers that the config names, or else the low, middle and high one of EAGLE-3's paper."""
    depth = context.target.spec.num_layers
    named = keys.eagle_aux_hidden_state_layer_ids or keys.eagle_config.eagle_aux_hidden_state_layer_ids
    tapped = named or [2, depth // 2, depth - 3]
    if not all(0 <= layer < depth for layer in tapped):
        raise ModelError(f"{context.name} reads the inputs of layers {tapped}, but the target has {depth} layers")
    return tuple(tapped)


def _open_checkpoint(config: DraftConfig[EagleSpec], device: torch.device) -> Checkpoint:
    """Checks the checkpoint under its own names, so that errors show those, and then gives it a decoder's names."""
    eagle = config.architecture
    required = eagle.tensor_shapes()
    optional: Shapes = {"d2t": (eagle.draft_vocab_size,), "t2d": (eagle.layers.vocab_size,)}
    if eagle.target_hidden_size == eagle.layers.hidden_size:  # The target's embedding can then replace a missing one.
        optional[f"{EMBEDDING}.weight"] = required.pop(f"{EMBEDDING}.weight")

    def stored(shapes: Shapes) -> Shapes:
        return {eagle.stored_name(name): shape for name, shape in shapes.items()}

    checkpoint = Checkpoint.of_model(config.source, stored(required), device)
    checkpoint.check_fits(stored(required), stored(optional), config.source.name)
    names = {eagle.stored_name(name): name for name in required | optional}
    checkpoint.rename(lambda name: names.get(name, name))
    return checkpoint


def _load_feature_norms(eagle: EagleSpec, loader: Loader) -> Tensor | None:
    """Returns the gains [num_parts, width] for the tapped states. Each part is normalized alone."""
    if eagle.fc_norm:
        return torch.stack([loader.vector(f"fc_norm.{part}.weight") for part in range(eagle.num_tapped_layers)])
    return loader.vector("input_norm.weight")[None] if eagle.norm_before_fc else None


class Eagle3(DraftModel):
    """Its KV cache is computed from the target's states, so it reads the states of every token."""

    method = "eagle3"
    speculators_model_types = ("eagle3",)
    num_stages = 2  # Only the first pass projects the target's states.

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        if "draft_vocab_size" in hf_config or "eagle3" in str(hf_config.get("architectures")).lower():
            return True
        # Without a reduced vocabulary, a flat config looks like that of any Llama with one layer.
        return is_named and hf_config.get("num_hidden_layers") == 1

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[EagleSpec]:
        keys = context.read_keys(_Keys)
        is_nested = "speculators_model_type" in context.given_keys
        layers = _read_layers(context, (keys.transformer_layer_config or {}) if is_nested else context.given_keys)
        target_hidden_size = keys.target_hidden_size or layers.hidden_size
        context.check_made_for(target_hidden_size, layers.vocab_size)
        if keys.norm_before_fc and keys.fc_norm:
            raise context.refusal("its config sets both norm_before_fc and fc_norm")
        tapped_layers = _tapped_layers(context, keys)
        eagle = EagleSpec(
            layers=layers,
            first_layer="layers.0" if is_nested else "midlayer",
            draft_vocab_size=keys.draft_vocab_size or (32000 if is_nested else layers.vocab_size),
            target_hidden_size=target_hidden_size,
            num_tapped_layers=len(tapped_layers),
            norm_before_residual=keys.norm_before_residual,
            norm_before_fc=keys.norm_before_fc,
            fc_norm=keys.fc_norm,
            norm_output=keys.norm_output,
        )
        spec = DraftSpec(
            cls.method,
            max_model_len=context.max_model_len(layers.max_positions),
            max_tokens=context.max_tokens(keys.recommended_tokens),
            reads_states=True,
            tapped_layers=tapped_layers,
        )
        return context.config(spec, eagle)

    @classmethod
    def check_weights(cls, config: DraftConfig[EagleSpec]) -> None:
        load_target_ids(config, _open_checkpoint(config, CPU), config.architecture.draft_vocab_size)

    def __init__(self, config: DraftConfig[EagleSpec], kernels: Kernels) -> None:
        self._eagle = eagle = config.architecture
        self._kernels = kernels
        self.vocab_size = eagle.layers.vocab_size
        checkpoint = _open_checkpoint(config, kernels.device)
        loader = Loader(config.decoder_config(eagle.layers), kernels, Group(kernels), checkpoint)
        self._target_ids = load_target_ids(config, checkpoint, eagle.draft_vocab_size).to(kernels.device)
        has_embedding = f"{EMBEDDING}.weight" in checkpoint.shapes
        self._embedding = loader.matrix(EMBEDDING) if has_embedding else TargetTables(config, kernels).embedding
        self._fc = loader.projection("fc")
        self._head = loader.matrix(HEAD)
        self._feature_norms = _load_feature_norms(eagle, loader)
        self._state_norm = loader.vector("model.layers.0.hidden_norm.weight")
        self._layers = [DecoderLayer(loader, layer) for layer in range(eagle.layers.num_layers)]
        self._norm = loader.vector("model.norm.weight")
        self._caches: list[Tensor] = []

    @property
    def caches(self) -> Sequence[Tensor]:
        return self._caches

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self._caches = [layer.mixer.empty_cache(sizes.num_blocks) for layer in self._layers]

    def _normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, gain, self._eagle.layers.final_norm.eps)

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        assert states is not None
        kernels = self._kernels
        if depth == 0:
            if self._feature_norms is not None:
                kernels.norm_heads(states, self._feature_norms, self._eagle.layers.final_norm.eps)
            states = kernels.linear(states, self._fc)
        token = self._layers[0].mixer_norm(kernels.embed(batch.token_ids, self._embedding), NO_ADAPTERS)
        state = self._normalize(states, self._state_norm)
        residual = state if self._eagle.norm_before_residual else states
        for index, (layer, cache) in enumerate(zip(self._layers, self._caches, strict=True)):
            x = layer.mixer_norm(residual, NO_ADAPTERS) if index else torch.cat([token, state], dim=1)
            residual = residual + layer.mixer(x, batch.rows, NO_ADAPTERS, cache)
            residual = residual + layer.ffn(layer.ffn_norm(residual, NO_ADAPTERS), batch.rows, NO_ADAPTERS)
        return self._normalize(residual, self._norm) if self._eagle.norm_output else residual

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        normalized = hidden if self._eagle.norm_output else self._normalize(hidden, self._norm)
        logits = hidden.new_full((len(hidden), self.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._target_ids, self._kernels.linear(normalized, self._head))
