"""One sequence's guesses, for a draft that reads each token back before it chooses the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.messages import Chunk, DraftItem, DraftOutput, SamplingMetadata
from . import sampler
from .drafts.hints import Hint
from .kernels.operands import Choice
from .kernels.reference import Kernels


@dataclass
class Chain:
    """One item's guesses so far."""

    item: DraftItem
    chunk: Chunk  # The draft reads this in its next pass.
    metadata: SamplingMetadata | None
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    margin: float = 0.0  # This is DraftItem.margin after the latest token.
    found_hints: tuple[Hint, ...] = ()  # See drafts/hints.py.
    hints: tuple[int, ...] = ()  # The next pass reads these first few of them after the chunk.

    @property
    def hinted_chunk(self) -> Chunk:
        return self.chunk.replace(token_ids=self.chunk.token_ids + self.hints) if self.hints else self.chunk

    def row_metadata(self) -> list[SamplingMetadata]:
        """Returns the metadata for the choice after the chunk, and for the one after each hint."""
        assert self.metadata is not None
        return list(accumulate(self.hints, SamplingMetadata.after, initial=self.metadata))

    @property
    def output(self) -> DraftOutput:
        return DraftOutput(tuple(self.token_ids), tuple(self.confidences))

    def add(self, token_id: int, confidence: float) -> bool:
        """Appends a token, unless the request's vocabulary lacks it. Returns True if the chain wants another."""
        assert self.metadata is not None
        if not self.item.is_known(token_id):
            return False
        self.token_ids.append(token_id)
        self.confidences.append(confidence)
        self.margin = self.item.margin(self.token_ids, self.confidences)
        self.chunk = self.chunk.followed_by(token_id)
        self.metadata = self.metadata.after(token_id)
        return self.margin > 0

    def add_hinted(self, choices: Sequence[Choice]) -> bool:
        """Does what `add` does with the choice of each row, for as long as the hints were the draft's own choices."""
        for choice, hint in zip(choices, (*self.hints, None), strict=True):
            if not self.add(*choice):
                return False
            if choice.token_id != hint:
                break
        return True


def choose(chains: Sequence[Chain], logits: Tensor, kernels: Kernels) -> list[Choice]:
    """Returns a token for each row of logits. A chain has one row, and one more for each of its hints.

    A confidence includes the noise, since it is the winner's margin there that the target must overturn.
    """
    if (missing := max(chain.item.vocab_size for chain in chains) - logits.shape[1]) > 0:
        logits = F.pad(logits, (0, missing), value=-torch.inf)  # The settings may name an adapter's tokens.
    return sampler.choose(logits, [metadata for chain in chains for metadata in chain.row_metadata()], kernels)
