"""Runs a step on one rank of the target. Rank 0 also returns which proposed tokens are accepted."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.cache_layout import PoolSizes
from ..core.draft_spec import DraftSpec
from ..core.messages import StateSharing, Verdict, VerifyBatch, VerifyItem, VerifyReply
from .batch import Batch
from .decoder import Decoder
from .graphs import Graphs
from .step_sampler import SampledStep


class TargetRunner:
    """It keeps no request state: all that a step needs is in its message."""

    def __init__(self, decoder: Decoder, draft_spec: DraftSpec | None = None) -> None:
        self.decoder = decoder
        self._sharing = StateSharing.of(draft_spec)  # A message may name another.
        self.graphs = Graphs(decoder.kernels, decoder.config)

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self.graphs.clear()
        self.decoder.allocate_cache(sizes)

    @torch.inference_mode()
    def verify(self, message: VerifyBatch) -> VerifyReply | None:
        """Runs one step. Only rank 0 returns a reply.

        What the other ranks compute depends on the message alone, never on a token chosen here.
        """
        started = time.perf_counter()
        items = message.items
        upload = self.decoder.kernels.upload
        num_captures = self.graphs.num_captures
        batch = self.graphs.flatten([item.chunk for item in items], [item.adapter_slot for item in items])
        sharing = message.sharing or self._sharing
        # A graph always has the taps, so that one serves the steps that share states and those that do not.
        is_tapped = self.graphs.holds(len(batch.token_ids)) or any(item.shares_states for item in items)
        hidden, *taps = self._forward(batch, sharing.tapped_layers if is_tapped else ())

        sampled = SampledStep(self.decoder, items, batch.ends, hidden, batch.adapters)
        if self.decoder.group.rank > 0:
            return None
        verdicts = sampled.verdicts()
        shared = self._collect_states(items, batch.ends, verdicts, hidden, sharing)
        states = torch.cat([layer[upload(shared)] for layer in taps or [hidden]], 1).cpu().numpy() if shared else None
        has_captured = self.graphs.num_captures > num_captures
        return VerifyReply(message.tag, tuple(verdicts), time.perf_counter() - started, states, has_captured)

    def _forward(self, batch: Batch, tapped_layers: tuple[int, ...]) -> Sequence[Tensor]:
        decoder = self.decoder

        def run(batch: Batch, *embedded: Tensor) -> list[Tensor]:
            hidden, taps = decoder.forward_tapped(batch, tapped_layers, embedded)
            return [hidden, *taps]

        if (adapters_key := decoder.graph_key(batch.adapters)) is None:
            return run(batch)
        key = (adapters_key, tapped_layers)
        if decoder.embedding.is_adapted(batch.adapters):  # A graph cannot hold an adapted embedding.
            return self.graphs.run_batch(key, run, batch, *decoder.embedding(batch.token_ids, batch.adapters))
        return self.graphs.run_batch(key, run, batch)

    def _collect_states(
        self,
        items: Sequence[VerifyItem],
        ends: list[int],
        verdicts: list[Verdict],
        hidden: Tensor,
        sharing: StateSharing,
    ) -> list[int]:
        """Gives each verdict the hidden states that its item asked for, and returns the rows to share."""
        shared: list[int] = []
        for index, (item, end) in enumerate(zip(items, ends, strict=True)):
            num_tokens = len(verdicts[index].token_ids)
            last_row = end - item.num_proposed - 1  # This is the last committed token's row.
            if item.returns_states:
                rows = hidden[last_row : last_row + num_tokens]
                verdicts[index] = verdicts[index].replace(states=tuple(row.tobytes() for row in rows.cpu().numpy()))
            if item.shares_states:
                stop = last_row + max(1, num_tokens)  # This is the row after the accepted tokens.
                start = end - len(item.chunk.token_ids) if sharing.every_token else stop - 1
                verdicts[index] = verdicts[index].replace(shared_rows=range(len(shared), len(shared) + stop - start))
                shared += range(start, stop)
        return shared
