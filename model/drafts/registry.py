"""The drafters that the draft actor can run."""

from ...core.config import EagleConfig, MlpConfig, ModelConfig
from ..kernels.reference import Kernels
from .base import DraftModel
from .eagle import Eagle
from .language_model import LanguageModel
from .mlp import MlpSpeculator


def load_draft(config: ModelConfig, kernels: Kernels, target_vocab_size: int) -> DraftModel:
    if isinstance(config, MlpConfig):
        return MlpSpeculator(config, kernels)
    if isinstance(config, EagleConfig):
        return Eagle(config, kernels)
    return LanguageModel(config, kernels, target_vocab_size)
