"""Runs a step on one rank of the target. Rank 0 also returns which proposed tokens are accepted."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.cache_layout import PoolSizes
from ..core.draft_spec import DraftSpec
from ..core.errors import EngineError
from ..core.messages import StateSharing, StepTag, Verdict, VerifyBatch, VerifyItem, VerifyReply
from .batch import Batch, with_siblings
from .block_copies import copy_blocks
from .decoder import Decoder
from .graphs import Graphs
from .sleep import SleepingRunner
from .step_sampler import SampledStep

_NO_LAST_STEP = "the step needs the tokens of one that has failed"


def _reads_last_token(item: VerifyItem) -> bool:
    """True if the sampler needs a token on the host that the scheduler could not send, as a penalty does."""
    return item.follows and item.metadata is not None and item.metadata.sampling.reads_output


def _with_output(item: VerifyItem, token_id: int) -> VerifyItem:
    assert item.metadata is not None
    return item.replace(metadata=item.metadata.replace(output_ids=(*item.metadata.output_ids, token_id)))


class TargetRunner(SleepingRunner):
    """All that a step needs is in its message, or among the tokens that the step before it has chosen."""

    def __init__(self, decoder: Decoder, draft_spec: DraftSpec | None = None) -> None:
        super().__init__(decoder.kernels)
        self.decoder = decoder
        self._sharing = StateSharing.of(draft_spec)  # A message may name another.
        self.graphs = Graphs(decoder.kernels, decoder.config)
        self._last_step: tuple[Sequence[VerifyItem], SampledStep] | None = None
        self._replied_at = 0.0

    def allocate_cache(self, sizes: PoolSizes) -> None:
        self._last_step = None
        self.graphs.clear()
        self.decoder.allocate_cache(sizes)

    def _current_model(self) -> Decoder:
        return self.decoder

    def _drop_model(self) -> None:
        self._dropped = (self.decoder.config, self.decoder.group, self.decoder.working_bytes)
        del self.decoder

    def _load_model(self) -> None:
        config, group, working_bytes = self._dropped
        self.decoder = Decoder(config, self._kernels, group)
        self.decoder.working_bytes = working_bytes

    def verify(self, message: VerifyBatch) -> VerifyReply | None:
        """Runs one step. Only rank 0 returns a reply."""
        return self.launch(message)()

    @torch.inference_mode()
    def launch(self, message: VerifyBatch) -> Callable[[], VerifyReply | None]:
        """Queues a step on the device, and returns a function that waits for its reply.

        Another thread may call that function while the next step is launched. Replies must be awaited in order.
        """
        started = time.perf_counter()
        items = message.items
        num_captures = self.graphs.num_captures
        chunks = [item.chunk for item in items]
        copy_blocks(chunks, self.decoder.caches.of_kind, self.decoder.kernels)
        batch = self.graphs.flatten(chunks, [i.adapter_slot for i in items], [i.num_unadapted for i in items])
        if any(item.follows for item in items):
            items = self._take_chosen_tokens(items, batch)
        if has_siblings := any(item.siblings for item in items):
            batch = with_siblings(batch, items, self.decoder.kernels)
        sharing = message.sharing or self._sharing
        # A graph always has the taps, so that one serves the steps that share states and those that do not.
        is_tapped = self.graphs.holds(len(batch.token_ids)) or any(item.shares_states for item in items)
        hidden, *taps = self._forward(batch, sharing.tapped_layers if is_tapped else ())

        sampled = SampledStep(self.decoder, items, batch.ends, hidden, batch.adapters)
        self._last_step = (items, sampled)
        for row in sampled.accepted_sibling_rows() if has_siblings else ():
            self.decoder.caches.keep_sibling(batch.rows, row)
        if self.decoder.group.rank > 0:
            return lambda: None
        has_captured = self.graphs.num_captures > num_captures
        if not any(item.shares_states or item.returns_states for item in items):
            return lambda: self._reply(message.tag, sampled.verdicts(), None, started, has_captured)
        verdicts = sampled.verdicts()  # The states are read now, since the next step may overwrite them.
        shared = self._collect_states(items, batch.ends, verdicts, hidden, sharing)
        upload = self.decoder.kernels.upload
        states = torch.cat([layer[upload(shared)] for layer in taps or [hidden]], 1).cpu().numpy() if shared else None
        return lambda: self._reply(message.tag, verdicts, states, started, has_captured)

    def _reply(
        self, tag: StepTag, verdicts: list[Verdict], states: object, started: float, has_captured: bool
    ) -> VerifyReply:
        started = max(started, self._replied_at)  # A step's wait behind the one before it is not its own time.
        self._replied_at = time.perf_counter()
        return VerifyReply(tag, tuple(verdicts), self._replied_at - started, states, has_captured)

    def _take_chosen_tokens(self, items: tuple[VerifyItem, ...], batch: Batch) -> tuple[VerifyItem, ...]:
        """Copies the last step's tokens, on the device, into the rows that follow it. Returns the completed items."""
        if self._last_step is None:
            raise EngineError(_NO_LAST_STEP)
        last_items, sampled = self._last_step
        # A step with a proposal is never followed, so each of its items has sampled one row or none.
        last_rows = zip(last_items, sampled.sampled_rows, strict=True)
        row_of = {item.chunk.sequence_id: rows[0] for item, rows in last_rows if len(rows) == 1}
        if any(item.follows and item.chunk.sequence_id not in row_of for item in items):
            raise EngineError(_NO_LAST_STEP)
        pairs = zip(items, batch.ends, strict=True)
        copies = [(row_of[item.chunk.sequence_id], end - 1) for item, end in pairs if item.follows]
        sources, rows = self.decoder.kernels.upload(copies).T
        # A sequence that got no token has failed, and the scheduler drops this step's verdict for it.
        chosen = sampled.shared_token_ids().clamp(min=0)
        batch.token_ids[rows] = chosen[sources]
        if not any(map(_reads_last_token, items)):
            return items
        token_ids = chosen.tolist()  # This waits for the last step.
        return tuple(
            _with_output(item, token_ids[row_of[item.chunk.sequence_id]]) if _reads_last_token(item) else item
            for item in items
        )

    def _forward(self, batch: Batch, tapped_layers: tuple[int, ...]) -> Sequence[Tensor]:
        decoder = self.decoder

        def run(batch: Batch, *embedded: Tensor) -> list[Tensor]:
            hidden, taps = decoder.forward_tapped(batch, tapped_layers, embedded)
            return [hidden, *taps]

        # Only the taps known at start-up have covering graphs. One captured now would hold just this batch's LoRAs.
        key_of = decoder.graph_key if tapped_layers == self._sharing.tapped_layers else decoder.replay_key
        if (adapters_key := key_of(batch.adapters)) is None:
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
