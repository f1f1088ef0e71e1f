"""The speculator as it is trained. Its factors multiply out to IBM's tied layout.

A few hundred answers hold too few distinct tokens to fill two tables over the vocabulary. So the embedding and the head
are linear maps of the target's own tables, which carries over to unseen tokens, plus free rows for the common ones.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.drafts.mlp import NORM_EPS, MlpSpec
from .corpus import Corpus

_MAX_COMMON = 2048
_DROPOUT = 0.3
_SAMPLE = 8192  # rows that are enough for a mean and a spread
_HEAD_SCALE = 0.125  # so that the first logits are nearly flat


def _normalize(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)


def _sample(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // _SAMPLE)].float()


class _Table(nn.Module):
    """One of the target's tables, centred and scaled."""

    rows: Tensor
    mean: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        sample = _sample(rows)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("mean", sample.mean(0), persistent=False)
        self._spread = float((sample - self.mean).std())

    def forward(self, token_ids: Tensor) -> Tensor:
        return (self.rows[token_ids].float() - self.mean) / self._spread


class Network(nn.Module):
    common: Tensor  # the tokens with free rows
    free_row: Tensor  # [vocab_size]; row 0 is for all other tokens, and stays zero
    mean_direction: Tensor
    spread: Tensor

    def __init__(self, spec: MlpSpec, embedding: Tensor, head: Tensor, corpus: Corpus) -> None:
        super().__init__()
        self.spec, self.inputs, self.outputs = spec, _Table(embedding), _Table(head)
        seen, counts = corpus.token_ids.unique(return_counts=True)
        common = seen[counts.argsort(descending=True, stable=True)[:_MAX_COMMON]]
        free_row = torch.zeros(spec.vocab_size, dtype=torch.int64).index_put((common,), torch.arange(len(common)) + 1)
        # The layout has no bias to centre the states with, so their common direction is projected out instead.
        states = _normalize(_sample(corpus.states))
        direction = F.normalize(states.mean(0), dim=0)
        spread = states.std(0, correction=0).clamp(min=0.01)
        for name, value in {
            "common": common,
            "free_row": free_row,
            "mean_direction": direction,
            "spread": spread,
        }.items():
            self.register_buffer(name, value, persistent=False)

        hidden, inner = spec.hidden_size, spec.inner_size
        self.first, self.later = nn.Linear(hidden, inner, bias=False), nn.Linear(inner, inner, bias=False)
        self.into, self.out_of = nn.Linear(hidden, inner, bias=False), nn.Linear(inner, hidden, bias=False)
        self.free_inputs = nn.Parameter(torch.zeros(len(common) + 1, inner))
        self.free_outputs = nn.Parameter(torch.zeros(len(common) + 1, inner))
        self.gain, self.shift = nn.Parameter(torch.ones(inner)), nn.Parameter(torch.zeros(inner))

    def _drop(self, x: Tensor, share: float = _DROPOUT) -> Tensor:
        return F.dropout(x, share, self.training)

    def _off_mean(self, x: Tensor) -> Tensor:
        return x - torch.outer(x @ self.mean_direction, self.mean_direction)

    def _embed(self, token_ids: Tensor) -> Tensor:
        free = F.embedding(self.free_row[token_ids], self.free_inputs, padding_idx=0)
        if self.training:  # so that it also learns to do without, as it must for an unseen token
            free = free * (torch.rand(len(free), 1, device=free.device) > _DROPOUT)
        return free + self.into.forward(self._drop(self.inputs(token_ids)))

    def _free_outputs(self, token_ids: Tensor) -> Tensor:
        return F.embedding(self.free_row[token_ids], self.free_outputs, padding_idx=0)

    def stage_logits(self, states: Tensor, token_ids: Tensor, candidates: Tensor) -> Iterator[Tensor]:
        """token_ids: [batch, num_stages], what each stage reads. Yields each one's [batch, len(candidates)]."""
        outputs, free_outputs = self.outputs(candidates) * _HEAD_SCALE, self._free_outputs(candidates)
        state = self._off_mean(_normalize(states)) / self.spread
        for stage, read in enumerate(token_ids.T):
            mixed = (self.later if stage else self.first)(self._drop(state)) + self._embed(read)
            state = F.gelu(_normalize(mixed) * self.gain + self.shift)
            thinned = self._drop(state, _DROPOUT / 2)
            yield self.out_of(thinned) @ outputs.T + thinned @ free_outputs.T

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """By IBM's names, without what its formula multiplies by."""
        self.eval()
        spec, parts = self.spec, torch.arange(self.spec.vocab_size, device=self.gain.device).split(_SAMPLE)
        heads = (self.outputs(ids) @ self.out_of.weight * _HEAD_SCALE + self._free_outputs(ids) for ids in parts)
        return {
            "proj.0.weight": self._off_mean(self.first.weight / self.spread) * 2**0.5 / spec.state_weight,
            "proj.1.weight": self.later.weight / spec.state_weight,
            "emb.0.weight": torch.cat([self._embed(ids) for ids in parts]) / spec.embedding_weight,
            "ln.0.weight": self.gain,
            "ln.0.bias": self.shift,
            "head.0.weight": torch.cat(list(heads)),
        }
