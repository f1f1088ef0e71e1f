"""Reads a block drafter's config.json in any of its three layouts.

z-lab's is a Qwen3 config whose drafter's keys are under `dflash_config` or beside the others. DeepSpec's is a Qwen3
config with all keys at the top. The speculators library nests the Qwen3 config under `transformer_layer_config`.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod
from typing import Any, Generic, Protocol, TypeVar

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from ...core.config import DraftConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ModelError
from ...core.model_spec import DTYPE_BYTES, AttentionSpec, ModelSpec, Shapes
from ...core.options import MAX_SPECULATIVE_TOKENS
from ..hf_config import spec_of
from ..hub import has_file
from ..layers.block_attention import BlockMask
from ..layout import Layout
from .context import ConfigKeys, DraftContext, Keys, SpeculatorsKeys

EMBEDDING = "embed_tokens"
HEAD = "lm_head"
_SLIDING = "sliding_attention"
_MASK_FILE = "mask_embedding.pt"
# The layers are Qwen3's whatever their `model_type`, and only these keys shape them.
_LAYER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings", "rope_parameters",
    "rope_scaling", "rope_theta", "partial_rotary_factor", "layer_types", "sliding_window", "use_sliding_window",
    "max_window_layers",
)  # fmt: skip
# Other drafters on the same backbone use these keys. Each may only be absent or have one of the listed values.
_FIXED_KEYS: dict[str, tuple[object, ...]] = {
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "no_rope_layers": ([],),
    "projector_type": ("dflash", "dspark"),
    "use_aux_hidden_state": (True,),
}


class Maker(Enum):
    """The library whose conventions a checkpoint follows."""

    Z_LAB = auto()
    DEEPSPEC = auto()
    SPECULATORS = auto()


_MAKERS = {
    "DFlashDraftModel": Maker.Z_LAB,
    "DFlash2DraftModel": Maker.Z_LAB,
    "Qwen3DSparkModel": Maker.DEEPSPEC,
    "DSparkDraftModel": Maker.DEEPSPEC,
}


class _Keys(SpeculatorsKeys):
    block_size: int | None = Field(default=None, ge=2, le=MAX_SPECULATIVE_TOKENS)
    mask_token_id: int = Field(ge=0)
    sample_from_anchor: bool | None = None
    dspark_bonus_anchor: bool | None = None  # This is vLLM's name for the opposite of `sample_from_anchor`.
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    num_target_layers: PositiveInt | None = None
    target_layer_ids: list[int] | None = Field(default=None, min_length=1)
    aux_hidden_state_layer_ids: list[int] | None = Field(default=None, min_length=1)
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: float = 0.0
    is_causal: bool | None = None
    causal: bool | None = Field(default=None, validation_alias=AliasChoices("causal", "causal_head"))
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None
    sliding_window_non_causal: bool | None = None


class _Sections(ConfigKeys):
    dflash_config: dict[str, Any] = Field(default_factory=dict)
    transformer_layer_config: dict[str, Any] = Field(default_factory=dict)


class AddedParts(Protocol):
    """The sizes of what one drafter adds to the backbone."""

    def tensor_shapes(self, block: "BlockSpec[Any]") -> Shapes: ...


Parts = TypeVar("Parts", bound=AddedParts | None)


@dataclass(frozen=True, slots=True)
class BlockSpec(Generic[Parts]):
    """The sizes of a block drafter, and the tensors in its checkpoint."""

    layers: ModelSpec
    masks: tuple[BlockMask, ...]  # Each layer has one.
    block_size: int
    anchor_guesses: bool  # True if each slot guesses the token after its own. Otherwise a mask's slot guesses its own.
    mask_token_id: int
    draft_vocab_size: int
    target_hidden_size: int
    num_tapped_layers: int
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    parts: Parts

    @property
    def has_reduced_vocab(self) -> bool:
        return self.draft_vocab_size != self.layers.vocab_size

    def table_shapes(self) -> Shapes:
        """Returns the embedding and the head, which a checkpoint may leave to the target."""
        hidden = self.layers.hidden_size
        return {
            f"{EMBEDDING}.weight": (self.layers.vocab_size, hidden),
            f"{HEAD}.weight": (self.draft_vocab_size, hidden),
        }

    def tensor_shapes(self) -> Shapes:
        """Returns the tensors that a checkpoint must have, under its names."""
        hidden = self.layers.hidden_size
        decoder = Layout(self.layers).tensor_shapes()
        shapes = {name.removeprefix("model."): shape for name, shape in decoder.items() if ".layers." in name}
        shapes["fc.weight"] = (hidden, self.num_tapped_layers * self.target_hidden_size)
        shapes["hidden_norm.weight"] = (hidden,)
        shapes["norm.weight"] = (hidden,)
        if hidden != self.target_hidden_size:
            shapes |= self.table_shapes()
        if self.has_reduced_vocab:
            shapes[f"{HEAD}.weight"] = (self.draft_vocab_size, hidden)
            shapes["d2t"] = (self.draft_vocab_size,)
        return shapes if self.parts is None else shapes | self.parts.tensor_shapes(self)

    def weight_bytes(self, dtype: str) -> int:
        return sum(map(prod, (self.tensor_shapes() | self.table_shapes()).values())) * DTYPE_BYTES[dtype]

    def kv_bytes_per_token(self, dtype: str, world_size: int) -> int:
        return self.layers.kv_bytes_per_token(dtype, world_size)


def names_architecture(hf_config: dict[str, Any], word: str) -> bool:
    """True if the word is in the name of one of the config's architectures, in any case."""
    return word in str(hf_config.get("architectures")).lower()


def _without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _as_deepspec_runs(keys: dict[str, Any]) -> dict[str, Any]:
    """DeepSpec copies its target's config, but always builds Qwen3's dense layers, which rotate the whole head."""
    keys = keys | {"model_type": "qwen3", "partial_rotary_factor": None}
    if isinstance(rope := keys.get("rope_parameters"), dict):
        keys["rope_parameters"] = _without_nulls(rope | {"partial_rotary_factor": None})
    return _without_nulls(keys)


class BlockConfigReader:
    """One checkpoint's config, checked against the target."""

    def __init__(self, context: DraftContext) -> None:
        sections = context.read_keys(_Sections)
        self._context = replace(context, hf_config=context.hf_config | _without_nulls(sections.dflash_config))
        self._speculators_type = context.given_keys.get("speculators_model_type")
        self.maker = Maker.SPECULATORS if self._speculators_type else self._maker_of_architecture()
        self._layer_keys = context.given_keys
        if self._speculators_type:
            self._layer_keys = _without_nulls(sections.transformer_layer_config)
        elif names_architecture(context.hf_config, "qwen3dspark"):
            self._layer_keys = _as_deepspec_runs(context.given_keys)
        self._check_fixed_keys()
        self._keys = self.read_keys(_Keys)
        self.layers = self._read_layers()
        self.draft_vocab_size = self._keys.draft_vocab_size or self.layers.vocab_size
        self.block_size = self._keys.block_size or (8 if self.maker is Maker.SPECULATORS else 16)

    def read_keys(self, keys: type[Keys]) -> Keys:
        """Reads the drafter's keys from wherever its layout keeps them."""
        return self._context.read_keys(keys)

    def _maker_of_architecture(self) -> Maker:
        architectures = self._context.given_keys.get("architectures", ["DFlashDraftModel"])
        name = str(architectures[0] if isinstance(architectures, list) and architectures else architectures)
        if name not in _MAKERS:
            raise self._context.refusal(f"architecture {name!r} is not supported; choose from {', '.join(_MAKERS)}")
        return _MAKERS[name]

    def _check_fixed_keys(self) -> None:
        context = self._context
        for key, allowed in _FIXED_KEYS.items():
            if context.given_keys.get(key, allowed[0]) not in allowed:
                raise context.refusal(f"{key}={context.given_keys[key]!r} is not supported")
        if has_file(context.source, _MASK_FILE) if context.source.hub else (context.folder / _MASK_FILE).exists():
            raise context.refusal(f"a mask embedding in {_MASK_FILE} is not supported")

    def _read_layers(self) -> ModelSpec:
        given = self._layer_keys
        model_type = given.get("model_type", "qwen3")
        if model_type not in ("llama", "qwen3"):
            raise self._context.refusal(f"its layers are {model_type!r}, not 'llama' or 'qwen3'")
        keys = {key: given[key] for key in _LAYER_KEYS if key in given}
        if model_type == "llama":  # Its heads have other defaults, and its window needs no `use_sliding_window`.
            as_llama = {key: value for key, value in keys.items() if key != "layer_types"}
            heads = spec_of({**as_llama, "model_type": "llama"}, self._context.name).layers[0].mixer
            assert isinstance(heads, AttentionSpec)
            keys |= {"head_dim": heads.head_dim, "num_key_value_heads": heads.num_kv_heads}
            keys["use_sliding_window"] = "layer_types" in keys and "sliding_window" in keys
        return spec_of({**keys, "model_type": "qwen3"}, self._context.name)

    def _masks(self) -> tuple[BlockMask, ...]:
        keys = self._keys
        windows = [layer.mixer.window for layer in self.layers.layers if isinstance(layer.mixer, AttentionSpec)]
        if self.maker is Maker.SPECULATORS:
            non_causal = keys.sliding_window_non_causal
            non_causal = self._speculators_type == "dflash2" if non_causal is None else non_causal
            return tuple(BlockMask(bool(window) and not non_causal, window, is_anchored=True) for window in windows)

        layer_types = self._layer_keys.get("layer_types")
        slides = [kind == _SLIDING for kind in layer_types] if layer_types else list(map(bool, windows))
        if keys.use_swa and not any(slides):  # Every layer then slides, and none is causal for that reason.
            if not (window := keys.swa_window_size or self._layer_keys.get("sliding_window")):
                raise self._context.refusal("use_swa needs swa_window_size or sliding_window")
            windows = [window] * len(windows)
        elif keys.swa_window_size:
            windows = [keys.swa_window_size * is_sliding for is_sliding in slides]
        is_causal = keys.causal if keys.is_causal is None else keys.is_causal
        causal = slides if is_causal is None else [is_causal] * len(slides)
        return tuple(map(BlockMask, causal, windows))

    def _anchor_guesses(self) -> bool:
        keys = self._keys
        if keys.sample_from_anchor is not None:
            return keys.sample_from_anchor
        if keys.dspark_bonus_anchor is not None:
            return not keys.dspark_bonus_anchor
        if self._speculators_type == "dspark":  # Without the key, the recommended length shows how it was trained.
            return keys.recommended_tokens != self.block_size - 1
        return self.maker is Maker.DEEPSPEC

    def _spread_layer_ids(self, depth: int) -> list[int]:
        """Returns z-lab's default, which has one target layer for each of the drafter's, from 1 to depth - 3."""
        count = self.layers.num_layers
        return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]

    def _tapped_layers(self) -> tuple[int, ...]:
        """Returns `DraftSpec.tapped_layers`. The speculators library names layers' inputs, and the others outputs."""
        context = self._context
        depth = context.target.spec.num_layers
        if self._keys.num_target_layers not in (None, depth):
            raise ModelError(
                f"{context.name} was made for a target of {self._keys.num_target_layers} layers (num_target_layers), "
                f"but the target has {depth} layers"
            )
        key, shift = ("aux_hidden_state_layer_ids", 0) if self.maker is Maker.SPECULATORS else ("target_layer_ids", 1)
        ids = getattr(self._keys, key) or (self._spread_layer_ids(depth) if self.maker is Maker.Z_LAB else None)
        if ids is None:
            raise context.refusal(f"config key {key} is required")
        tapped = [layer + shift for layer in ids]
        if not all(0 <= layer <= depth for layer in tapped):
            raise ModelError(
                f"{context.name} reads the target's layers {ids} ({key}), but the target has {depth} layers"
            )
        # z-lab reads transformers' hidden states, the last of which is normalized. The others train on raw outputs.
        return tuple(layer + (layer == depth and self.maker is Maker.Z_LAB) for layer in tapped)

    def config(self, method: str, parts: Parts) -> DraftConfig[BlockSpec[Parts]]:
        """Returns the finished config. The counters use the method that the user named, or else this one."""
        context = self._context
        keys = self._keys
        layers = self.layers
        target_hidden_size = keys.target_hidden_size or layers.hidden_size
        context.check_made_for(target_hidden_size, layers.vocab_size)
        if keys.mask_token_id >= layers.vocab_size:
            raise context.refusal(f"mask_token_id={keys.mask_token_id} is outside its {layers.vocab_size} tokens")
        if (max_model_len := context.max_model_len(layers.max_positions)) <= self.block_size:
            raise context.refusal(f"a max_model_len of {max_model_len} has no room for its block of {self.block_size}")
        tapped_layers = self._tapped_layers()
        block = BlockSpec(
            layers=layers,
            masks=self._masks(),
            block_size=self.block_size,
            anchor_guesses=self._anchor_guesses(),
            mask_token_id=keys.mask_token_id,
            draft_vocab_size=self.draft_vocab_size,
            target_hidden_size=target_hidden_size,
            num_tapped_layers=len(tapped_layers),
            embedding_scale=keys.input_embedding_scale,
            logit_scale=keys.output_multiplier,
            logit_cap=keys.final_logit_softcapping if keys.final_logit_softcapping > 0 else None,
            parts=parts,
        )
        num_guesses = self.block_size - (not block.anchor_guesses)
        # vLLM's users often give the block's size, although the anchor's slot may guess nothing.
        limit = min(num_guesses, context.max_tokens_within(self.block_size, "the block size"))
        spec = DraftSpec(
            context.options.speculation.method or method,
            max_model_len=max_model_len,
            max_tokens=min(limit, context.max_tokens(keys.recommended_tokens or limit)),
            reads_states=True,
            tapped_layers=tapped_layers,
            tokens_per_pass=num_guesses,
            num_lookahead=self.block_size - 1,
        )
        return context.config(spec, block)
