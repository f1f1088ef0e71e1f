"""Checks that a draft is of the same kind and shape as an engine's others.

They share one KV pool, one set of tapped layers and one cost model. Whatever none of those depends on may differ, such
as the stored dtype, the rope's settings or the version of the library that saved the checkpoint.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

from ...core.config import AnyDraftConfig
from ...core.errors import ModelError
from ...core.model_spec import ModelSpec

_TRAIT_NAMES = {"method": "method", "tapped_layers": "tapped layers", "tokens_per_pass": "guesses per pass"}
_LIMITS = ("max_model_len", "max_tokens")  # The engine's own values replace these two traits.


def _facts(config: AnyDraftConfig) -> Iterator[tuple[str, object]]:
    """Yields what must be equal, by its name in errors. The likeliest causes of a difference come first."""
    for trait, value in asdict(config.spec).items():
        if trait not in _LIMITS:
            yield _TRAIT_NAMES.get(trait, trait), value
    architecture = config.architecture
    model = architecture if isinstance(architecture, ModelSpec) else getattr(architecture, "layers", None)
    if isinstance(model, ModelSpec):
        yield "width (hidden size)", model.hidden_size
        yield "number of layers", model.num_layers
        for module in model.modules():
            if module.layer is not None and module.is_projection:
                yield f"shape of {module.role.name.lower()} in layer {module.layer}", module.shape
    if model is not architecture:
        yield "number of weights", architecture.weight_bytes("float32") // 4
    yield "cache layout", config.cache_layout()


def _check_vocabulary(draft: AnyDraftConfig, other: AnyDraftConfig) -> None:
    """A draft model's table may be padded like the other's or like the target's. A speculator has the target's."""
    if isinstance(draft.architecture, ModelSpec) and isinstance(other.architecture, ModelSpec):
        size = draft.architecture.vocab_size
        if size not in (other.architecture.vocab_size, draft.target.spec.vocab_size):
            raise ModelError(
                f"{draft.source.name} has a vocabulary size of {size}, but the target's is "
                f"{draft.target.spec.vocab_size} and that of the engine's draft is {other.architecture.vocab_size}"
            )


def conformed(draft: AnyDraftConfig, other: AnyDraftConfig) -> AnyDraftConfig:
    """Returns the draft's config with the other's limits and dtype, or raises ModelError if the two are unlike."""
    _check_vocabulary(draft, other)
    limits = {limit: getattr(other.spec, limit) for limit in _LIMITS}
    draft = replace(draft, spec=replace(draft.spec, **limits), dtype=other.dtype)
    for (what, own), (its_what, its) in zip(_facts(draft), _facts(other), strict=False):
        if (what, own) != (its_what, its):
            against = its if what == its_what else f"{its} for its {its_what}"
            raise ModelError(
                f"an engine's drafts must be of one kind and shape, but {draft.source.name} differs from the engine's "
                f"in its {what}: {own} against {against}"
            )
    return draft
