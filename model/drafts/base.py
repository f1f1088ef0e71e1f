"""What the draft runner asks of a model."""

from typing import Protocol

from torch import Tensor

from ..batch import Batch


class DraftModel(Protocol):
    """`depth` counts the passes of one call from 0."""

    vocab_size: int  # it can read the ids below this
    num_stages: int  # how many passes differ in their computation; any later ones repeat the last

    def allocate_cache(self, num_blocks: int) -> None: ...

    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        """A speculator gets a state for each row: the target's in the first pass, and then one that it returned."""

    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        """[num_rows, the target's vocab_size], since requests and the shared noise name tokens by the target's ids."""
