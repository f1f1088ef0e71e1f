"""What a drafter is configured from, and the checks that most drafters share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field

from ...core.config import DraftArchitecture, DraftConfig, RunnerConfig
from ...core.draft_spec import DraftSpec
from ...core.errors import ConfigError, ModelError
from ...core.model_spec import ModelSource, ModelSpec
from ...core.options import DEFAULT_SPECULATIVE_TOKENS, MAX_SPECULATIVE_TOKENS, EngineOptions, within_limits
from ...core.quantization import on_load_method
from ...core.settings import Settings


class ConfigKeys(Settings):
    """A base for the keys that a drafter reads from its config.json. Other keys are ignored."""

    model_config = ConfigDict(extra="ignore")
    _kind: ClassVar[str] = "config key"


class _ProposalMethod(ConfigKeys):
    speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_SPECULATIVE_TOKENS)


class _Recommendations(ConfigKeys):
    proposal_methods: list[_ProposalMethod] = Field(default_factory=list)


class SpeculatorsKeys(ConfigKeys):
    """A base for the keys of a drafter that the speculators library may have saved."""

    speculators_config: _Recommendations = Field(default_factory=_Recommendations)

    @property
    def recommended_tokens(self) -> int | None:
        """The length of a proposal, if the config names one."""
        return next(filter(None, (own.speculative_tokens for own in self.speculators_config.proposal_methods)), None)


Keys = TypeVar("Keys", bound=ConfigKeys)
Architecture = TypeVar("Architecture", bound=DraftArchitecture)


@dataclass(frozen=True, slots=True)
class DraftContext:
    """A draft checkpoint, with the target and the options that it is to run under."""

    name: str  # This is the checkpoint as the user named it, for messages.
    source: ModelSource
    folder: Path  # It holds the small files. The weights may not have been fetched yet.
    hf_config: dict[str, Any]  # This is the content of config.json.
    target: RunnerConfig
    options: EngineOptions

    def refusal(self, reason: object) -> ModelError:
        return ModelError(f"cannot run {self.name}: {reason}")

    @property
    def given_keys(self) -> dict[str, Any]:
        """The config without its null values, which stand for the defaults."""
        return {key: value for key, value in self.hf_config.items() if value is not None}

    def read_keys(self, keys: type[Keys]) -> Keys:
        try:
            return keys(**self.given_keys)
        except ConfigError as error:
            raise self.refusal(error) from None

    def check_made_for(self, hidden_size: int, vocab_size: int) -> None:
        """Refuses a drafter that was trained for a target of other sizes."""
        target = self.target.spec
        sizes = [("hidden size", hidden_size, target.hidden_size), ("vocabulary size", vocab_size, target.vocab_size)]
        if wrong := [f"a {what} of {own}, but the target's is {its}" for what, own, its in sizes if own != its]:
            raise ModelError(f"{self.name} was made for {'; and for '.join(wrong)}")

    def max_model_len(self, own_limit: int) -> int:
        """Returns the length of the longest sequence to draft for."""
        limits = {"the draft's limit": own_limit, "the target's max_model_len": self.target.max_model_len}
        return within_limits("speculative_config's max_model_len", self.options.speculation.max_model_len, limits)

    def max_tokens(self, recommended: int | None = None) -> int:
        """Returns the length of the longest proposal, for a drafter that can go on to any length."""
        return self.options.speculation.num_speculative_tokens or recommended or DEFAULT_SPECULATIVE_TOKENS

    def max_tokens_within(self, limit: int, limit_name: str) -> int:
        """Returns the length of the longest proposal, for a drafter whose stages or block size limit it."""
        given = self.options.speculation.num_speculative_tokens
        return within_limits("num_speculative_tokens", given, {f"{limit_name} of {self.name}": limit})

    def config(
        self, spec: DraftSpec, architecture: Architecture, dtype: str | None = None
    ) -> DraftConfig[Architecture]:
        """Returns the finished config. The drafter runs in the target's dtype unless it names another."""
        assert spec.has_cache or spec.reads_states, "a drafter needs a cache or the target's states to know the text"
        assert spec.reads_states or not spec.tapped_layers, "only a drafter that reads states can tap layers"
        speculation = self.options.speculation
        model = architecture if isinstance(architecture, ModelSpec) else None
        return DraftConfig(
            self.source,
            spec,
            architecture,
            self.target,
            dtype or self.target.dtype,
            on_load_method(speculation.quantization, model, self.name, is_draft=True),
            enforce_eager=self.options.enforce_eager or speculation.enforce_eager,
        )
