"""The draft: catches up on each sequence, then guesses its next tokens, all within one call."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.config import DraftConfig, EagleConfig, MlpConfig
from ..core.messages import Chunk, DraftBatch, Drafted, DraftItem, DraftReply, Draw
from . import sampler
from .batch import flatten
from .drafts.base import DraftModel
from .drafts.eagle import Eagle
from .drafts.language_model import LanguageModel
from .drafts.mlp import MlpSpeculator
from .kernels.operands import NO_TOKEN
from .kernels.reference import Kernels


@dataclass
class _Chain:
    item: DraftItem
    chunk: Chunk  # what the draft reads next
    draw: Draw | None
    token_ids: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    gain: float = 0.0  # of one more token


def _load(config: DraftConfig, kernels: Kernels, target_vocab_size: int) -> DraftModel:
    if isinstance(config, MlpConfig):
        return MlpSpeculator(config, kernels)
    if isinstance(config, EagleConfig):
        return Eagle(config, kernels)
    return LanguageModel(config, kernels, target_vocab_size)


class DraftRunner:
    def __init__(self, config: DraftConfig, kernels: Kernels, target_vocab_size: int) -> None:
        self.model, self._kernels = _load(config, kernels, target_vocab_size), kernels

    @torch.inference_mode()
    def propose(self, message: DraftBatch) -> DraftReply:
        started = time.perf_counter()
        growing = chains = [_Chain(item, item.chunk, item.draw) for item in message.items]
        states, depth = self._target_states(message), 0
        while True:
            growing, states = self._extend(growing, states, depth)
            depth += 1
            if sum(chain.gain for chain in growing) <= message.pass_price:
                break
        drafts = tuple(Drafted(tuple(chain.token_ids), tuple(chain.chances)) for chain in chains)
        return DraftReply(message.tag, drafts, time.perf_counter() - started)

    def _target_states(self, message: DraftBatch) -> Tensor | None:
        parts: list[Any] = [part for item in message.items for part in item.states]
        if not parts:
            return None
        rows = np.concatenate([part.states[part.rows.start : part.rows.stop] for part in parts])
        return torch.from_numpy(rows).to(self._kernels.device)

    def _extend(self, chains: list[_Chain], states: Tensor | None, depth: int) -> tuple[list[_Chain], Tensor | None]:
        """Adds a token to each chain that wants one. Returns those that want another, and a speculator's states."""
        batch = flatten([chain.chunk for chain in chains], self._kernels.device)
        hidden = self.model.forward(batch, states, depth)
        drawing = [(chain, chain.draw, end - 1) for chain, end in zip(chains, batch.ends, strict=True) if chain.draw]
        if not drawing:
            return [], None
        logits = self.model.logits(hidden[[row for _, _, row in drawing]], depth)
        # A chance includes the noise, since it is the winner's margin there that the target must overturn.
        choices = sampler.choose(logits, [draw for _, draw, _ in drawing], self._kernels)

        growing, rows = [], []
        for (chain, draw, row), (token_id, chance) in zip(drawing, choices, strict=True):
            if token_id == NO_TOKEN:
                continue
            chain.token_ids.append(token_id)
            chain.chances.append(chance)
            chain.gain = chain.item.gain(chain.token_ids, chain.chances)
            if chain.gain > 0:
                position = chain.chunk.start + len(chain.chunk.token_ids)
                chain.chunk = replace(chain.chunk, token_ids=(token_id,), start=position)
                chain.draw = draw.after(token_id)
                growing.append(chain)
                rows.append(row)
        return growing, None if states is None else hidden[rows]
