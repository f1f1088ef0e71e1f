"""EAGLE-3: decoder layers over pairs of a state and the token after it."""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.config import EagleConfig
from ...core.errors import ModelError
from ...core.model_spec import EMBEDDING, HEAD, Shapes
from ..batch import NO_ADAPTERS, Batch
from ..checkpoint import Checkpoint
from ..decoder import empty_caches
from ..kernels.operands import Weight
from ..kernels.reference import Kernels
from ..layers import Layer
from ..loader import Loader, WeightReader
from ..parallel import Group
from ..rope import rope_table


def _open(config: EagleConfig, device: torch.device) -> Checkpoint:
    """Checked under its own names, which errors then show, and read under a decoder's."""
    eagle = config.eagle
    required = eagle.tensor_shapes(config.spec)
    optional: Shapes = {"d2t": (eagle.draft_vocab_size,), "t2d": (config.spec.vocab_size,)}
    embedding = {f"{EMBEDDING}.weight": required[f"{EMBEDDING}.weight"]}
    if eagle.target_hidden_size == config.spec.hidden_size:  # so that the target's can stand in
        required, optional = {k: v for k, v in required.items() if k not in embedding}, optional | embedding
    stored = [{eagle.stored_name(name): shape for name, shape in shapes.items()} for shapes in (required, optional)]
    checkpoint = Checkpoint.of_model(config.source, stored[0], device)
    checkpoint.check_fits(stored[0], stored[1], config.source.name)
    names = {eagle.stored_name(name): name for name in required | optional}
    checkpoint.rename(lambda name: names.get(name, name))
    return checkpoint


def _embedding(config: EagleConfig, loader: Loader) -> Weight:
    if f"{EMBEDDING}.weight" in loader.checkpoint.shapes:
        return loader.matrix(EMBEDDING)
    shapes: Shapes = {f"{EMBEDDING}.weight": (config.spec.vocab_size, config.spec.hidden_size)}
    target = Checkpoint.of_model(config.target_source, shapes, loader.kernels.device)
    return WeightReader(replace(config, source=config.target_source), loader.kernels, target).matrix(EMBEDDING)


def _target_ids(config: EagleConfig, checkpoint: Checkpoint) -> Tensor:
    """Of each token in the draft's vocabulary. The checkpoint holds their differences."""
    ids = torch.arange(config.eagle.draft_vocab_size)
    ids += checkpoint.read("d2t").long() if "d2t" in checkpoint.shapes else 0
    if ids.min() < 0 or ids.max() >= config.spec.vocab_size:
        raise ModelError(
            f"d2t of {config.source.name} leads to ids from {int(ids.min())} to {int(ids.max())}, but the target's "
            f"vocabulary size is {config.spec.vocab_size}"
        )
    return ids


class Eagle:
    num_stages = 2  # the first pass alone projects the target's states

    def __init__(self, config: EagleConfig, kernels: Kernels) -> None:
        self._config, self._kernels, eagle = config, kernels, config.eagle
        self.vocab_size = config.spec.vocab_size
        loader = Loader(config, kernels, Group(kernels), _open(config, kernels.device))
        self._target_ids = _target_ids(config, loader.checkpoint).to(kernels.device)
        self._embedding, self._fc, self._head = _embedding(config, loader), loader.matrix("fc"), loader.matrix(HEAD)
        self._feature_norms = None  # [num_parts, width]: each part of the features is normalized alone
        if eagle.norm_before_fc or eagle.fc_norm:
            parts = [f"fc_norm.{part}" for part in range(len(eagle.tapped_layers))] if eagle.fc_norm else ["input_norm"]
            self._feature_norms = torch.stack([loader.vector(f"{part}.weight") for part in parts])
        self._state_norm = loader.vector("model.layers.0.hidden_norm.weight")
        self._layers = [Layer(loader, layer) for layer in range(config.spec.num_layers)]
        self._norm = loader.vector("model.norm.weight")
        self._rope = rope_table(config.spec, config.max_model_len).to(kernels.device)
        self.caches: list[Tensor] = []

    def allocate_cache(self, num_blocks: int) -> None:
        self.caches = empty_caches(self._config, self._kernels, 1, num_blocks)

    def _normalize(self, x: Tensor, gain: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, gain, self._config.spec.norm_eps)

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        assert states is not None
        kernels, eagle = self._kernels, self._config.eagle
        if depth == 0:
            if self._feature_norms is not None:
                kernels.norm_heads(states, self._feature_norms, self._config.spec.norm_eps)
            states = kernels.linear(states, self._fc)
        token = self._layers[0].attention_norm(kernels.embed(batch.token_ids, self._embedding), NO_ADAPTERS)
        state = self._normalize(states, self._state_norm)
        residual = state if eagle.norm_before_residual else states
        for index, (layer, cache) in enumerate(zip(self._layers, self.caches, strict=True)):
            x = layer.attention_norm(residual, NO_ADAPTERS) if index else torch.cat([token, state], dim=1)
            residual = residual + layer.attention(x, batch.rows, NO_ADAPTERS, cache, self._rope)
            residual = residual + layer.mlp(layer.mlp_norm(residual, NO_ADAPTERS), batch.rows, NO_ADAPTERS)
        return self._normalize(residual, self._norm) if eagle.norm_output else residual

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        normalized = hidden if self._config.eagle.norm_output else self._normalize(hidden, self._norm)
        logits = hidden.new_full((len(hidden), self._config.spec.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._target_ids, self._kernels.linear(normalized, self._head))
