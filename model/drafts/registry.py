"""The list of drafters, and the choice among them."""

from ...core.config import AnyDraftConfig
from ...core.errors import ConfigError, ModelError
from ...core.options import METHODS_WITHOUT_DRAFT, SpeculativeConfig
from ..kernels.reference import Kernels
from . import dflash, dflash2, dspark, eagle, language_model, mlp, mtp
from .base import DraftModel
from .context import DraftContext

# A checkpoint goes to the last drafter that recognizes it, so a new one needs no change to the looser tests above it.
DRAFTERS: list[type[DraftModel]] = [
    language_model.LanguageModel,
    mlp.MlpSpeculator,
    eagle.Eagle3,
    mtp.Mtp,
    dflash.DFlash,
    dflash2.DFlash2,
    dspark.DSpark,
]


def check_method(speculation: SpeculativeConfig) -> None:
    """Refuses an unknown method, and a drafter's method without a model. The options cannot see this list."""
    method = speculation.method
    if method is None or method in METHODS_WITHOUT_DRAFT:
        return
    methods = dict.fromkeys(name for drafter in DRAFTERS for name in (drafter.method, *drafter.other_methods))
    if method not in methods:
        choices = ", ".join([*methods, *METHODS_WITHOUT_DRAFT])
        raise ConfigError(f"speculative method {method!r} is not supported; choose from {choices}")
    if not speculation.runs_draft:
        raise ConfigError(f'the {method} method needs a draft "model" in speculative_config')


def find_drafter(context: DraftContext) -> type[DraftModel]:
    """Returns the drafter that runs this checkpoint. If the user named a method, it must be that drafter's."""
    named = context.options.speculation.method
    if (model_type := context.hf_config.get("speculators_model_type")) is None:
        matches = [drafter for drafter in DRAFTERS if drafter.recognizes(context.hf_config, drafter.method == named)]
    elif not (matches := [drafter for drafter in DRAFTERS if model_type in drafter.speculators_model_types]):
        supported = " or ".join(name for drafter in DRAFTERS for name in drafter.speculators_model_types)
        raise context.refusal(f"speculators_model_type {model_type!r} is not supported; only {supported} is")
    found = matches[-1]
    if named not in (None, found.method, *found.other_methods):
        raise ModelError(f"the method is {named}, but the config of {context.name} is for the method {found.method}")
    return found


def drafter_of(config: AnyDraftConfig) -> type[DraftModel]:
    """Returns the drafter whose `configure` returned the config."""
    [drafter] = [drafter for drafter in DRAFTERS if drafter.loads(config)]
    return drafter


def load_draft(config: AnyDraftConfig, kernels: Kernels) -> DraftModel:
    return drafter_of(config)(config, kernels)
