"""One sequence's guesses, for a draft that reads each token back before it chooses the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.messages import Chunk, DraftItem, DraftOutput, RunnerUp, SamplingMetadata
from . import sampler
from .drafts.hints import Hint
from .kernels.operands import NO_TOKEN, Choice
from .kernels.reference import Kernels

_MAX_RUNNERS_UP = 2
_MIN_REST = 0.15  # A further choice is sought only while the earlier ones leave this much of the probability.

Ranking = list[Choice]  # These are a row's choices, best first. Each one's probability leaves out those before it.


@dataclass
class Chain:
    """One item's guesses so far."""

    item: DraftItem
    chunk: Chunk  # The draft reads this in its next pass.
    metadata: SamplingMetadata | None
    token_ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    runners_up: list[RunnerUp] = field(default_factory=list)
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
        return DraftOutput(tuple(self.token_ids), tuple(self.confidences), tuple(self.runners_up))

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

    def _add_runners_up(self, choices: Sequence[Choice]) -> None:
        rest = 1.0
        for token_id, probability in choices:
            if self.item.is_known(token_id):
                self.runners_up.append(RunnerUp(len(self.token_ids), token_id, rest * probability))
            rest *= 1 - probability

    def add_hinted(self, rankings: Sequence[Ranking]) -> bool:
        """Does what `add` does with the choice of each row, for as long as the hints were the draft's own choices."""
        for (choice, *others), hint in zip(rankings, (*self.hints, None), strict=True):
            self._add_runners_up(others)
            if not self.add(*choice):
                return False
            if choice.token_id != hint:
                break
        return True


def choose(chains: Sequence[Chain], logits: Tensor, kernels: Kernels) -> list[Choice]:
    """Returns a token for each row of logits. A chain has one row, and one more for each of its hints.

    A confidence includes the noise, since it is the winner's margin there that the target must overturn.
    """
    rows = [metadata for chain in chains for metadata in chain.row_metadata()]
    return sampler.choose(_padded(logits, chains), rows, kernels)


def _padded(logits: Tensor, chains: Sequence[Chain]) -> Tensor:
    """Widens the logits to the requests' vocabularies, since their settings may name an adapter's tokens."""
    missing = max(chain.item.vocab_size for chain in chains) - logits.shape[1]
    return F.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits


def rank(chains: Sequence[Chain], logits: Tensor, kernels: Kernels) -> list[Ranking]:
    """Does what `choose` does, and adds the runners-up where a chain wants them and the draft is unsure."""
    logits = _padded(logits, chains)
    rankings = [[choice] for choice in choose(chains, logits, kernels)]  # This leaves the logits processed.
    rows = [(chain, metadata) for chain in chains for metadata in chain.row_metadata()]
    unsure = [row for row, (chain, _) in enumerate(rows) if chain.item.wants_runners_up]
    for _ in range(_MAX_RUNNERS_UP):
        if not (unsure := [row for row in unsure if _is_unsure(rankings[row])]):
            break
        for row in unsure:
            logits[row, rankings[row][-1].token_id] = -torch.inf
        keys = [sampler.key_of(rows[row][1]) for row in unsure]
        for row, choice in zip(unsure, kernels.choose(logits[kernels.upload(unsure)], keys), strict=True):
            rankings[row].append(choice)
    return rankings


def _is_unsure(ranking: Ranking) -> bool:
    return ranking[-1].token_id != NO_TOKEN and prod(1 - choice.probability for choice in ranking) > _MIN_REST
