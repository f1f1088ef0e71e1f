"""Reads the config.json of a speculator, and refuses one that was made for another target."""

from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, ConfigDict, Field, PositiveInt

from ...core.errors import ConfigError, ModelError
from ...core.files import read_json
from ...core.model_spec import ModelSpec
from ...core.options import MAX_SPECULATIVE_TOKENS
from ...core.settings import Settings
from ...core.speculator_spec import EagleSpec, MlpSpec
from ..hf_config import spec_of

_EAGLE_FLAGS = {"norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"}


class _Keys(Settings):
    model_config = ConfigDict(extra="ignore")
    _kind: ClassVar[str] = "config key"


class _MlpKeys(_Keys):
    vocab_size: PositiveInt = 32000
    emb_dim: PositiveInt = Field(default=4096, validation_alias=AliasChoices("emb_dim", "hidden_size"))
    inner_dim: int = Field(default=0, ge=0)
    n_predict: int = Field(default=3, ge=1, le=MAX_SPECULATIVE_TOKENS)
    tie_weights: bool = False
    scale_input: bool = False


class _ProposalMethod(_Keys):
    speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_SPECULATIVE_TOKENS)


class _Recommendations(_Keys):
    proposal_methods: list[_ProposalMethod] = Field(default_factory=list)


class _TapKeys(_Keys):
    eagle_aux_hidden_state_layer_ids: list[int] | None = Field(default=None, min_length=1)


class _EagleKeys(_TapKeys):
    transformer_layer_config: dict[str, Any] | None = None
    speculators_config: _Recommendations = Field(default_factory=_Recommendations)
    eagle_config: _TapKeys = Field(default_factory=_TapKeys)  # where some flat configs keep the layers' ids
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


_K = TypeVar("_K", bound=_Keys)


def _read(keys: type[_K], folder: Path, name: str) -> tuple[_K, dict[str, Any]]:
    raw = {key: value for key, value in read_json(folder / "config.json").items() if value is not None}
    try:
        return keys(**raw), raw
    except ConfigError as error:
        raise ModelError(f"cannot run {name}: {error}") from None


def recognize(folder: Path, name: str, method: str | None) -> str:
    """The method that runs this checkpoint. A named one must be that."""
    raw = read_json(folder / "config.json")
    if (kind := raw.get("speculators_model_type")) not in (None, "eagle3"):
        raise ModelError(f"cannot run {name}: speculators_model_type {kind!r} is not supported; only eagle3 is")
    if raw.get("model_type") == "mlp_speculator":
        found = "mlp_speculator"
    elif kind or "draft_vocab_size" in raw or "eagle3" in str(raw.get("architectures")).lower():
        found = "eagle3"
    else:  # with the whole vocabulary, EAGLE-3's flat config can look like any Llama's
        found = "eagle3" if method == "eagle3" and raw.get("num_hidden_layers") == 1 else "draft_model"
    if method not in (None, found):
        raise ModelError(f"the method is {method}, but the config of {name} is for the method {found}")
    return found


def _check_made_for(name: str, hidden_size: int, vocab_size: int, target: ModelSpec) -> None:
    sizes = {"hidden size": (hidden_size, target.hidden_size), "vocabulary size": (vocab_size, target.vocab_size)}
    if wrong := [f"a {what} of {own}, but the target's is {its}" for what, (own, its) in sizes.items() if own != its]:
        raise ModelError(f"{name} was made for {'; and for '.join(wrong)}")


def read_mlp(folder: Path, name: str, target: ModelSpec) -> MlpSpec:
    keys, _ = _read(_MlpKeys, folder, name)
    _check_made_for(name, keys.emb_dim, keys.vocab_size, target)
    inner_size = keys.inner_dim or keys.emb_dim
    return MlpSpec(keys.vocab_size, keys.emb_dim, inner_size, keys.n_predict, keys.tie_weights, keys.scale_input)


def read_eagle(folder: Path, name: str, target: ModelSpec) -> tuple[ModelSpec, EagleSpec]:
    keys, raw = _read(_EagleKeys, folder, name)
    is_nested = "speculators_model_type" in raw
    given = (keys.transformer_layer_config or {}) if is_nested else raw
    if given.get("model_type") not in ("llama", "qwen3"):
        raise ModelError(f"cannot run {name}: its layers are {given.get('model_type')!r}, not 'llama' or 'qwen3'")
    layers = spec_of({"num_hidden_layers": 1, **{k: v for k, v in given.items() if k != "architectures"}}, name)
    target_hidden_size = keys.target_hidden_size or layers.hidden_size
    _check_made_for(name, target_hidden_size, layers.vocab_size, target)
    if keys.norm_before_fc and keys.fc_norm:
        raise ModelError(f"cannot run {name}: its config sets both norm_before_fc and fc_norm")

    depth = target.num_layers
    named = keys.eagle_aux_hidden_state_layer_ids or keys.eagle_config.eagle_aux_hidden_state_layer_ids
    tapped = tuple(named or (2, depth // 2, depth - 3))
    if not all(0 <= layer < depth for layer in tapped):
        raise ModelError(f"{name} reads the inputs of layers {list(tapped)}, but the target has {depth} layers")
    recommended = [method.speculative_tokens for method in keys.speculators_config.proposal_methods]
    return layers, EagleSpec(
        first_layer="layers.0" if is_nested else "midlayer",
        draft_vocab_size=keys.draft_vocab_size or (32000 if is_nested else layers.vocab_size),
        target_hidden_size=target_hidden_size,
        tapped_layers=tapped,
        num_tokens=next(filter(None, recommended), None),
        **keys.model_dump(include=_EAGLE_FLAGS),
    )
