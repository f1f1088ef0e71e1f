"""The training data as flat tensors, in which the answers are concatenated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .workspace import RecordedAnswer


@dataclass(frozen=True, slots=True)
class Corpus:
    token_ids: Tensor  # [num_tokens]
    states: Tensor  # [num_tokens, hidden_size]
    num_left: Tensor  # [num_tokens]: the number of tokens that follow in the same answer

    @staticmethod
    def of(answers: Sequence[RecordedAnswer]) -> "Corpus":
        return Corpus(
            torch.cat([answer.token_ids for answer in answers]),
            torch.cat([answer.states for answer in answers]),
            torch.cat([torch.arange(len(answer.token_ids)).flip(0) for answer in answers]),
        )

    def windows(self, positions: Tensor, length: int) -> Tensor:
        """Returns each position and those after it: [len(positions), length].

        Only the first 1 + num_left of a row belong to its answer, so the caller must mask the rest.
        """
        return (positions[:, None] + torch.arange(length)).clamp(max=len(self.token_ids) - 1)
