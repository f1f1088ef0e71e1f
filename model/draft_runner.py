"""Runs the draft. In one call, it catches up on each sequence, then guesses its next tokens."""

import time
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.cache_layout import PoolSizes
from ..core.config import AnyDraftConfig
from ..core.messages import Chunk, DraftBatch, DraftOutput, DraftReply
from . import draft_chain, draft_loop
from .batch import Batch
from .draft_blocks import BlockGuesser
from .draft_chain import Chain
from .drafts.block import BlockDrafter
from .drafts.registry import load_draft
from .graphs import Graphs
from .kernels.reference import Kernels


class DraftRunner:
    """It runs any drafter through the DraftModel interface, and keeps no request state."""

    def __init__(self, config: AnyDraftConfig, kernels: Kernels) -> None:
        self.model = load_draft(config, kernels)
        self._kernels = kernels
        self.config = config
        self.graphs = Graphs(kernels, config)

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self.graphs.clear()
        self.model.allocate_cache(sizes)

    @torch.inference_mode()
    def propose(self, message: DraftBatch) -> DraftReply:
        started = time.perf_counter()
        num_captures = self.graphs.num_captures
        states = self._target_states(message)
        if isinstance(self.model, BlockDrafter):
            batch, padded = self._flatten([item.chunk for item in message.items], states)
            draft_loop.forward(self.model, self.graphs, 0, batch, *padded)
            guesser = BlockGuesser(self.model, self._kernels, self.graphs, self.config.spec.max_tokens)
            drafts = guesser.guess(message.items)
        elif draft_loop.fits(message, self.graphs):
            batch, padded = self._flatten([item.chunk for item in message.items], states)
            drafts = draft_loop.run(message, batch, padded, self.model, self._kernels, self.graphs)
        else:
            drafts = self._pass_by_pass(message, states)
        return DraftReply(message.tag, drafts, time.perf_counter() - started, self.graphs.num_captures > num_captures)

    def _target_states(self, message: DraftBatch) -> Tensor | None:
        parts: list[Any] = [part for item in message.items for part in item.states]
        if not parts:
            return None
        rows = np.concatenate([part.states[part.rows.start : part.rows.stop] for part in parts])
        return self._kernels.upload(rows, np.float32)

    def _flatten(self, chunks: list[Chunk], states: Tensor | None) -> tuple[Batch, list[Tensor]]:
        """Returns the chunks as one batch, and any states padded to its size."""
        batch = self.graphs.flatten(chunks)
        # A token that only the target or an adapter has is read as token 0. That can cost a guess, but no more.
        batch.token_ids.masked_fill_(batch.token_ids >= self.model.vocab_size, 0)
        return batch, [] if states is None else [F.pad(states, (0, 0, 0, len(batch.token_ids) - len(states)))]

    def _pass_by_pass(self, message: DraftBatch, states: Tensor | None) -> tuple[DraftOutput, ...]:
        """Reads the tokens back after each pass, so that sequences can exit early."""
        growing = chains = [Chain(item, item.chunk, item.metadata) for item in message.items]
        for depth in count():
            growing, states = self._extend(growing, states, depth)
            if sum(chain.margin for chain in growing) <= message.min_margin:
                break
        return tuple(chain.output for chain in chains)

    def _extend(self, chains: list[Chain], states: Tensor | None, depth: int) -> tuple[list[Chain], Tensor | None]:
        """Adds a token to each chain that wants one. Returns those that want another, and a speculator's states."""
        batch, padded = self._flatten([chain.chunk for chain in chains], states)
        hidden = draft_loop.forward(self.model, self.graphs, depth, batch, *padded)
        sampling = [(chain, end - 1) for chain, end in zip(chains, batch.ends, strict=True) if chain.metadata]
        if not sampling:
            self._kernels.wait()
            return [], None
        last_rows = self._kernels.upload([row for _, row in sampling])
        logits = self.model.logits(hidden[last_rows], draft_loop.stage_of(self.model, depth))
        choices = draft_chain.choose([chain for chain, _ in sampling], logits, self._kernels)

        growing, rows = [], []
        for (chain, row), choice in zip(sampling, choices, strict=True):
            if chain.add(*choice):
                growing.append(chain)
                rows.append(row)
        return growing, None if states is None else hidden[self._kernels.upload(rows)]
