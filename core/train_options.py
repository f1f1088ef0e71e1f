"""The options of `outrider train`. The inherited engine options apply while the target generates the answers."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .options import EngineOptions

_DRAFT_MODEL_DEFAULTS = {"epochs": 2, "learning_rate": 0.0002, "checkpoint_interval_s": 60}
_ONLY_FOR = {
    "mlp_speculator": ("num_stages", "inner_size"),
    "draft_model": ("draft_model", "answers", "install", "server_url"),
}


class TrainOptions(EngineOptions):
    method: Literal["mlp_speculator", "draft_model"] = "mlp_speculator"
    """What to train: a speculator from scratch, or a small language model, which guesses far better."""
    prompts: Path | None = None
    """A JSON Lines file. Each line has a "prompt", which is sent as one user message, or the "messages" of a chat."""
    answers: str | None = Field(default=None, min_length=1)
    """In place of prompts, for draft_model: the folder or S3 prefix that a server got as --record-answers."""
    output: Path
    """The folder for the result. The answers and the resume state are kept inside it."""
    draft_model: str | None = Field(default=None, min_length=1)
    """The small model to start from, which needs the target's tokenizer: a hub name or a folder."""
    lora: str | None = Field(default=None, min_length=1)
    """The PEFT adapter whose answers are learnt: a folder, an S3 URL or a hub name."""
    max_tokens: int = Field(default=256, ge=2)
    """The most tokens in an answer."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of the prompts that is kept out of training and used to measure acceptance."""
    num_stages: int = Field(default=4, ge=2, le=16)
    """How many tokens the speculator can guess in one step."""
    inner_size: int = Field(default=512, ge=1)
    """The speculator's width. The cost of a draft token is proportional to it."""
    epochs: int = Field(default=6, ge=1)
    """The number of passes over the answers (draft_model has a default of 2)."""
    learning_rate: float = Field(default=0.001, gt=0, le=1)
    """The peak learning rate (draft_model has a default of 0.0002)."""
    checkpoint_interval_s: float = Field(default=10, ge=0)
    """The seconds between saves of the progress (draft_model has a default of 60)."""
    install: bool = False
    """Put the draft model in the adapter's draft/ folder, unless it is no better on the held-out answers."""
    server_url: str | None = Field(default=None, min_length=1)
    """With install: a server that serves the adapter, and that is to swap the draft in while it runs."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_method_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("method") != "draft_model":
            return given
        return given | {name: value for name, value in _DRAFT_MODEL_DEFAULTS.items() if given.get(name) is None}

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        for method, names in _ONLY_FOR.items():
            given = [name for name in names if name in self.model_fields_set and getattr(self, name)]
            if given and method != self.method:
                raise ValueError(f"{given[0]} applies only with method={method}")
        if self.prompts is None and self.answers is None:
            raise ValueError("option prompts is required" + ", or else answers" * (self.method == "draft_model"))
        if self.prompts is not None and self.answers is not None:
            raise ValueError("give prompts or answers, but not both")
        if self.method == "draft_model" and self.draft_model is None:
            raise ValueError(f"option draft_model is required: a small model with the tokenizer of {self.model}")
        if self.install and self.lora is None:
            raise ValueError("install needs lora, the adapter to install the draft in")
        if self.server_url is not None and not self.install:
            raise ValueError("server_url needs install")
        return self
