"""Runs the draft. In one call, it catches up on each sequence, then guesses its next tokens."""

import time
from itertools import count, islice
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
from .block_copies import copy_blocks
from .draft_blocks import BlockGuesser
from .draft_chain import Chain
from .drafts.block import BlockDrafter
from .drafts.hints import Hinter
from .drafts.registry import load_draft
from .graphs import Graphs
from .kernels.reference import Kernels
from .sleep import SleepingRunner

# Up to this many rows, which the chains and their hints share, a pass is bound mostly by reading the weights.
_CHEAP_ROWS = 6
_MAX_HINTS = 4


class DraftRunner(SleepingRunner):
    """It runs any drafter through the DraftModel interface, and keeps no request state."""

    def __init__(self, config: AnyDraftConfig, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.model = load_draft(config, kernels)
        self.config = config
        self.graphs = Graphs(kernels, config)
        self._hinter = Hinter(config.phrases)

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self.graphs.clear()
        self.model.allocate_cache(sizes)

    def _current_model(self) -> object:
        return self.model

    def _drop_model(self) -> None:
        del self.model

    def _load_model(self) -> None:
        self.model = load_draft(self.config, self._kernels)

    @torch.inference_mode()
    def propose(self, message: DraftBatch) -> DraftReply:
        started = time.perf_counter()
        num_captures = self.graphs.num_captures
        copy_blocks((item.chunk for item in message.items), self.model.caches_of, self._kernels)
        states = self._target_states(message)
        num_spared = 0
        if isinstance(self.model, BlockDrafter):
            batch, padded = self._flatten([item.chunk for item in message.items], states)
            draft_loop.forward(self.model, self.graphs, 0, batch, *padded)
            guesser = BlockGuesser(self.model, self._kernels, self.graphs, self.config.spec.max_tokens)
            drafts = guesser.guess(message.items)
        elif draft_loop.fits(message, self.graphs):
            batch, padded = self._flatten([item.chunk for item in message.items], states)
            drafts = draft_loop.run(message, batch, padded, self.model, self._kernels, self.graphs)
        else:
            drafts, num_spared = self._pass_by_pass(message, states)
        has_captured = self.graphs.num_captures > num_captures
        return DraftReply(message.tag, drafts, time.perf_counter() - started, has_captured, num_spared)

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

    def _pass_by_pass(self, message: DraftBatch, states: Tensor | None) -> tuple[tuple[DraftOutput, ...], int]:
        """Reads the tokens back after each pass, so that sequences can exit early. It also counts the spared passes."""
        growing = chains = [Chain(item, item.chunk, item.metadata) for item in message.items]
        for depth in count():
            self._give_hints(growing)
            growing, states = self._extend(growing, states, depth)
            if sum(chain.margin for chain in growing) <= message.min_margin:
                break
        longest = max(len(chain.token_ids) for chain in chains)
        return tuple(chain.output for chain in chains), max(0, longest - depth - 1)

    def _give_hints(self, chains: list[Chain]) -> None:
        """Chooses the hints of the next pass. A hint never lies beyond the positions that the guesses would fill."""
        room = min(_MAX_HINTS, _CHEAP_ROWS // len(chains) - 1)
        for chain in chains:
            if chain.item.recent_ids:
                num_hints = min(room, chain.item.max_tokens - len(chain.token_ids) - 1)
                chain.found_hints = self._hinter.hints((*chain.item.recent_ids, *chain.token_ids), num_hints)
                chain.hints = self._hinter.worth_reading(chain.found_hints)

    def _extend(self, chains: list[Chain], states: Tensor | None, depth: int) -> tuple[list[Chain], Tensor | None]:
        """Runs a pass, which adds tokens to the chains. Returns those that want more, and a speculator's states."""
        batch, padded = self._flatten([chain.hinted_chunk for chain in chains], states)
        hidden = draft_loop.forward(self.model, self.graphs, depth, batch, *padded)
        sampling = [(chain, end) for chain, end in zip(chains, batch.ends, strict=True) if chain.metadata]
        if not sampling:
            self._kernels.wait()
            return [], None
        logit_rows = [row for chain, end in sampling for row in range(end - 1 - len(chain.hints), end)]
        logits = self.model.logits(hidden[self._kernels.upload(logit_rows)], draft_loop.stage_of(self.model, depth))
        rankings = iter(draft_chain.rank([chain for chain, _ in sampling], logits, self._kernels))

        growing, rows = [], []
        for chain, end in sampling:
            num_earlier = len(chain.token_ids)
            if chain.add_hinted(list(islice(rankings, 1 + len(chain.hints)))):
                growing.append(chain)
                rows.append(end - 1)
            self._hinter.record(chain.found_hints, chain.token_ids[num_earlier:])
        return growing, None if states is None else hidden[self._kernels.upload(rows)]
