"""Qwen's multi-token prediction (MTP) head: one decoder layer, between the target's embedding and its LM head.

Its input at each position is the target's state there, after the final norm, and the token that follows. For each
further guess, its own output replaces the target's state.

It reads two layouts of checkpoint. A model ships its head as the tensors under `mtp.`. The speculators library saves a
head alone, and nests the model's config under `transformer_layer_config`.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from ...core.cache_layout import PoolSizes
from ...core.config import DraftConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ModelError
from ...core.model_spec import AttentionSpec, LayerSpec, ModelSpec, ModuleSpec, Role
from ..batch import NO_ADAPTERS, Batch
from ..checkpoint import CPU, Checkpoint, Shard
from ..families.registry import FAMILIES
from ..families.wrappers import text_keys
from ..hf_config import read_spec, spec_of
from ..hub import read_weight_map
from ..kernels.reference import Kernels
from ..layers.decoder_layer import DecoderLayer
from ..layers.embedding import Embeddings, Head
from ..layers.linear import Linear
from ..layers.norm import ResidualNorm
from ..loader import Loader
from ..parallel import Group
from ..quantization.registry import Quantizer
from ..stored_weights import StoredWeights
from .base import DraftModel
from .context import ConfigKeys, DraftContext, SpeculatorsKeys
from .vocabulary import TargetTables, table_pattern

logger = logging.getLogger(__name__)

_OWN_TENSOR = re.compile(r"(?<![^.])(mtp|mtp_layers)\..+")  # A multimodal model may put its prefix before this.

# Each pair is a prefix in the files and its replacement in a decoder's names. The first pair that fits a name applies.
_SHIPPED_PREFIXES = (("mtp.layers.", "model.layers."), ("mtp.norm.", "model.norm."))
_SPECULATORS_PREFIXES = (
    ("mtp_layers.0.token_layernorm.", "mtp.pre_fc_norm_embedding."),
    ("mtp_layers.0.hidden_layernorm.", "mtp.pre_fc_norm_hidden."),
    ("mtp_layers.0.input_proj.", "mtp.fc."),
    ("mtp_layers.0.final_layernorm.", "model.norm."),
    ("mtp_layers.", "model.layers."),
)


class _Keys(SpeculatorsKeys):
    transformer_layer_config: dict[str, Any] = Field(default_factory=dict)


class _TextKeys(ConfigKeys):
    num_layers: int = Field(1, ge=0, validation_alias=AliasChoices("mtp_num_hidden_layers", "num_nextn_predict_layers"))
    mtp_use_dedicated_embeddings: bool = False


def _with_prefix_replaced(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    return next((new + name.removeprefix(old) for old, new in pairs if name.startswith(old)), name)


@dataclass(frozen=True, slots=True, kw_only=True)
class MtpSpec(ModelSpec):
    """The head as a decoder of one layer. It counts the embedding and the LM head, of which the draft holds copies."""

    prefixes: tuple[tuple[str, str], ...]

    def modules(self) -> Iterator[ModuleSpec]:
        yield from ModelSpec.modules(self)
        yield ModuleSpec(Role.MTP_TOKEN_NORM, (self.hidden_size,))
        yield ModuleSpec(Role.MTP_STATE_NORM, (self.hidden_size,))
        yield ModuleSpec(Role.MTP_PROJ, (self.hidden_size, 2 * self.hidden_size))

    def decoder_name(self, file_name: str) -> str | None:
        """Returns a decoder's name for a tensor in the files, or None if the tensor is no part of the head."""
        own = _OWN_TENSOR.search(file_name)
        return _with_prefix_replaced(own[0], self.prefixes) if own else None

    def file_name(self, decoder_name: str) -> str:
        return _with_prefix_replaced(decoder_name, ((new, old) for old, new in self.prefixes))


def _check_target_family(context: DraftContext) -> None:
    family = context.target.spec.family
    supported = [name for name, known in FAMILIES.items() if Role.MTP_PROJ in known.names]
    if family not in supported:
        raise ModelError(
            f"the mtp method needs a target whose text model is one of {', '.join(supported)}, "
            f"but {context.options.model} is a {family} model"
        )


def _check_made_for_target(context: DraftContext, model: ModelSpec) -> None:
    """`model` is the one that the head was trained with."""
    family = context.target.spec.family
    if model.family != family:
        raise ModelError(f"{context.name} was made for a {model.family} model, but the target is a {family} model")
    context.check_made_for(model.hidden_size, model.vocab_size)


def _listed_tensors(folder: Path) -> set[str]:
    """Returns the tensors' names that the files at hand show. A hub model without an index shows none yet."""
    index = folder / "model.safetensors.index.json"
    single = folder / "model.safetensors"
    names = set(read_weight_map(index)) if index.is_file() else set()
    return names.union(Checkpoint([single]).shapes) if single.is_file() else names


def _without_head(name: str, evidence: str) -> ModelError:
    return ModelError(
        f"{name} has no MTP head: {evidence}. transformers leaves the head out when it saves a model, so for a "
        'fine-tune, name its base model as the "model" in speculative_config'
    )


def _check_ships_head(context: DraftContext) -> None:
    """Refuses a model that has no head, as far as that shows before its weights are fetched."""
    keys = replace(context, hf_config=text_keys(context.hf_config)).read_keys(_TextKeys)
    if keys.num_layers == 0:
        raise _without_head(context.name, "its config gives the head 0 layers")
    if keys.mtp_use_dedicated_embeddings:
        raise context.refusal("mtp_use_dedicated_embeddings=True is not supported")
    listed = set() if context.source.is_dummy else _listed_tensors(context.folder)
    if listed and not any(map(_OWN_TENSOR.search, listed)):
        raise _without_head(context.name, "its weights have no tensor under mtp.*")
    if keys.num_layers > 1:
        logger.warning("The MTP head of %s has %d layers. The first makes every guess", context.name, keys.num_layers)


def _attention_layer(context: DraftContext, model: ModelSpec) -> LayerSpec:
    """Returns the model's last layer with full attention. The head's layer is built like it."""
    for layer in reversed(model.layers):
        if isinstance(layer.mixer, AttentionSpec) and not layer.mixer.window:
            return layer
    raise context.refusal("an MTP head is built like a full_attention layer, and its config has none")


def _head_weights(config: DraftConfig[MtpSpec], device: torch.device, quantizer: Quantizer | None) -> StoredWeights:
    """Returns the head's own tensors, once it has checked them."""
    head = config.architecture
    weights = StoredWeights(config.source, head, device, quantizer, head.decoder_name)
    if not weights.checkpoint.shapes:
        raise _without_head(config.source.name, f"its weights have no tensor under {head.file_name('model.layers.')}*")
    weights.check(without=(weights.layout.embedding, weights.layout.head), file_name=head.file_name)
    return weights


def _open_head(config: DraftConfig[MtpSpec], kernels: Kernels) -> Loader:
    """Returns a loader of the head's own tensors."""
    decoder = config.decoder_config(config.architecture)
    weights = _head_weights(config, kernels.device, Quantizer(decoder, kernels))
    return Loader(decoder, kernels, Group(kernels), weights.checkpoint, weights.running_format)


def _load_target_ends(config: DraftConfig[MtpSpec], kernels: Kernels) -> tuple[Embeddings, Head]:
    """Returns the target's embedding and LM head, which are quantized as the draft's settings say."""
    tables = TargetTables(config, kernels)
    embedding = Embeddings(tables.loader)
    return embedding, Head(tables.loader, embedding.weight if tables.is_tied else None)


class Mtp(DraftModel):
    """Its KV cache is computed from the target's states, so it reads the states of every token."""

    method = "mtp"
    speculators_model_types = ("mtp",)
    num_stages = 1

    @classmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        """A model that ships a head is a draft model too, so only the named method selects its head."""
        return is_named

    @classmethod
    def configure(cls, context: DraftContext) -> DraftConfig[MtpSpec]:
        _check_target_family(context)
        keys = context.read_keys(_Keys)
        target = context.target
        is_nested = "speculators_model_type" in context.given_keys
        is_targets = context.source == target.source
        if is_nested:
            model = spec_of({**keys.transformer_layer_config, "architectures": None}, context.name)
        else:
            model = target.spec if is_targets else read_spec(context.folder, context.name)  # hf_overrides thus apply.
        _check_made_for_target(context, model)
        layer = _attention_layer(context, model)
        if not is_nested:
            _check_ships_head(context)
            layer = replace(layer, ffn=model.layers[0].ffn)  # It is numbered 0, and Qwen3-Next's FFNs go by number.
        head = MtpSpec(
            family=model.family,
            layers=(layer,),
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            max_positions=model.max_positions,
            final_norm=model.final_norm,
            tied_head=target.spec.tied_head,
            stored_dtype=model.stored_dtype,
            quantization=model.quantization,
            prefixes=_SPECULATORS_PREFIXES if is_nested else _SHIPPED_PREFIXES,
        )
        spec = DraftSpec(
            cls.method,
            max_model_len=context.max_model_len(head.max_positions),
            max_tokens=context.max_tokens(keys.recommended_tokens),
            reads_states=True,
        )
        # The draft's node then downloads, and takes checksums of, only the shards that it reads.
        wanted = f"{_OWN_TENSOR.pattern}|{table_pattern(context.target.spec)}" if is_targets else _OWN_TENSOR.pattern
        return replace(context.config(spec, head), source=replace(context.source, tensor_pattern=wanted))

    @classmethod
    def check_weights(cls, config: DraftConfig[MtpSpec]) -> None:
        _head_weights(config, CPU, None)

    def __init__(self, config: DraftConfig[MtpSpec], kernels: Kernels) -> None:
        head = config.architecture
        self.vocab_size = head.vocab_size
        loader = _open_head(config, kernels)
        name = loader.layout.name
        self._embedding, self._lm_head = _load_target_ends(config, kernels)
        self._token_norm = ResidualNorm(loader, name(Role.MTP_TOKEN_NORM), head.final_norm)
        self._state_norm = ResidualNorm(loader, name(Role.MTP_STATE_NORM), head.final_norm)
        self._fc = Linear(loader, Shard(name(Role.MTP_PROJ), slice(0, head.hidden_size)))
        self._layer = DecoderLayer(loader, 0)
        self._final_norm = ResidualNorm(loader, name(Role.FINAL_NORM), head.final_norm)
        self._caches: list[Tensor] = []

    @property
    def caches(self) -> Sequence[Tensor]:
        return self._caches

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self._caches = [self._layer.mixer.empty_cache(sizes.num_blocks)]

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        assert states is not None
        [embedded] = self._embedding(batch.token_ids, NO_ADAPTERS)
        [cache] = self._caches
        joined = torch.cat([self._token_norm(embedded, NO_ADAPTERS), self._state_norm(states, NO_ADAPTERS)], dim=1)
        residual = self._fc(joined, NO_ADAPTERS)
        mixed = self._layer.mix(residual, None, batch.rows, NO_ADAPTERS, cache)
        transformed = self._layer.transform(residual, mixed, batch.rows, NO_ADAPTERS, None)
        return self._final_norm(residual, NO_ADAPTERS, transformed)

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        logits = self._lm_head(hidden, NO_ADAPTERS)
        assert logits is not None
        return logits
