"""The options of `outrider train`. The engine's are for the target, while it writes the answers."""

from pathlib import Path

from pydantic import Field

from .options import EngineOptions


class TrainOptions(EngineOptions):
    prompts: Path
    """JSON Lines, each with a "prompt" that is sent as one user message."""
    output: Path
    """The folder for the speculator. The answers and the resume state are kept inside it."""
    lora: str | None = Field(default=None, min_length=1)
    """A PEFT adapter to write the answers with: a folder or an S3 URL."""
    max_tokens: int = Field(default=256, ge=2)
    """The longest answer."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of the prompts that is not trained on, to report acceptance."""
    num_stages: int = Field(default=4, ge=2, le=16)
    """How many tokens the speculator can guess in one step."""
    inner_size: int = Field(default=512, ge=1)
    """The speculator's width. A guess costs in proportion to it."""
    epochs: int = Field(default=6, ge=1)
    """Passes over the answers."""
    learning_rate: float = Field(default=0.001, gt=0, le=1)
    """At its peak."""
    checkpoint_interval_s: float = Field(default=10, ge=0)
    """How often progress is saved."""
