"""The options of `outrider train`. The inherited engine options apply while the target generates the answers."""

from pathlib import Path

from pydantic import Field

from .options import EngineOptions


class TrainOptions(EngineOptions):
    prompts: Path
    """A JSON Lines file. Each line has a "prompt", which is sent as one user message."""
    output: Path
    """The folder for the speculator. The answers and the resume state are kept inside it."""
    lora: str | None = Field(default=None, min_length=1)
    """A PEFT adapter to write the answers with: a folder or an S3 URL."""
    max_tokens: int = Field(default=256, ge=2)
    """The most tokens in an answer."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of the prompts that is kept out of training and used to measure acceptance."""
    num_stages: int = Field(default=4, ge=2, le=16)
    """How many tokens the speculator can guess in one step."""
    inner_size: int = Field(default=512, ge=1)
    """The speculator's width. The cost of a draft token is proportional to it."""
    epochs: int = Field(default=6, ge=1)
    """The number of passes over the answers."""
    learning_rate: float = Field(default=0.001, gt=0, le=1)
    """The peak learning rate."""
    checkpoint_interval_s: float = Field(default=10, ge=0)
    """The seconds between saves of the progress."""
