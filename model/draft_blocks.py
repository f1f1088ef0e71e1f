"""Guesses with a block drafter, whose layers and head run once for all of a sequence's guesses.

On a GPU, one graph holds the layers, and another the head and the sampling of every slot. No further pass is at stake,
so a call's `min_margin` and `planned_tokens` do not apply.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.messages import Chunk, DraftItem, DraftOutput, Sampling, SamplingMetadata
from . import draft_chain, draft_loop, sampler
from .draft_chain import Chain
from .drafts.block import BlockDrafter
from .graphs import SIZES, Graphs
from .kernels.operands import NO_NOISE
from .kernels.reference import Kernels
from .logit_edits import has_edits


def _uses_estimate(metadata: SamplingMetadata | None) -> bool:
    """True if a confidence head applies. It is trained on the chance that plain samples of the two models agree."""
    return metadata is not None and metadata.sampling.temperature > 0 and not has_edits(metadata)


class BlockGuesser:
    """It expects the drafter's cache to hold each item's chunk already. The chunk's last token is the anchor."""

    def __init__(self, model: BlockDrafter, kernels: Kernels, graphs: Graphs, max_tokens: int) -> None:
        self._model = model
        self._kernels = kernels
        self._graphs = graphs
        self._max_tokens = max_tokens
        self._block_size = model.block.block_size

    def guess(self, items: Sequence[DraftItem]) -> tuple[DraftOutput, ...]:
        """Returns each item's guesses. A pass takes only as many blocks as fit a graph, which bounds its logits too."""
        guessing = [item for item in items if item.metadata]
        if not guessing:
            self._kernels.wait()
        size = max(1, SIZES[-1] // self._block_size)
        groups = [guessing[start : start + size] for start in range(0, len(guessing), size)]
        outputs = (output for group in groups for output in self._guess_group(group))
        return tuple(next(outputs) if item.metadata else DraftOutput() for item in items)

    def _block_of(self, chunk: Chunk) -> Chunk:
        anchor = chunk.token_ids[-1]
        masks = (self._model.block.mask_token_id,) * (self._block_size - 1)
        token_ids = (anchor if anchor < self._model.vocab_size else 0, *masks)  # An adapter may have added the token.
        return Chunk(token_ids, chunk.start + len(chunk.token_ids), chunk.block_table)

    def _guess_group(self, items: list[DraftItem]) -> list[DraftOutput]:
        batch = self._graphs.flatten([self._block_of(item.chunk) for item in items])
        [hidden] = self._graphs.run_batch("blocks", lambda blocks: [self._model.forward_blocks(blocks)], batch)
        anchor_ids = batch.token_ids[:: self._block_size][: hidden.shape[1]]
        metadata = [item.metadata for item in items if item.metadata]
        if not self._graphs.holds(len(batch.token_ids)) or any(map(has_edits, metadata)):
            return self._slot_by_slot(items, hidden, anchor_ids)
        missing = len(anchor_ids) - len(items)
        samplings = [own.sampling for own in metadata] + [Sampling()] * missing
        keys = [
            [sampler.key_of(own, depth) or NO_NOISE for own in metadata] + [NO_NOISE] * missing
            for depth in range(self._max_tokens)
        ]
        with_cuts = any(map(sampler.has_cuts, samplings))
        shaping = sampler.shaping(samplings, self._kernels)
        inputs = (hidden[: self._max_tokens], anchor_ids, self._kernels.upload(keys), shaping)
        [choices] = self._graphs.run(("slots", with_cuts), partial(self._on_device, with_cuts), *inputs)
        return [draft_loop.cut(item, *own) for item, own in zip(items, choices.tolist(), strict=False)]

    def _logits(self, hidden: Tensor) -> Tensor:
        """Runs the head once. hidden: [num_guesses, num_blocks, hidden_size]"""
        return torch.unflatten(self._model.logits(hidden.flatten(0, 1), 0), 0, hidden.shape[:2])

    def _on_device(
        self, with_cuts: bool, hidden: Tensor, anchor_ids: Tensor, keys: Tensor, shaping: Tensor
    ) -> list[Tensor]:
        """Returns [num_blocks, 2, max_tokens] for the tokens and confidences. keys: [max_tokens, num_blocks, 2]"""
        model = self._model

        def sample(logits: Tensor, keys: Tensor, shaping: Tensor) -> tuple[Tensor, Tensor]:
            self._kernels.scale_and_cut(logits, shaping, with_cuts)
            return self._kernels.argmax(logits, keys)

        logits = self._logits(hidden)
        if not model.links_guesses:
            at_once = sample(logits.flatten(0, 1), keys.flatten(0, 1), shaping.repeat(self._max_tokens, 1))
            return [torch.stack(at_once).unflatten(1, keys.shape[:2]).permute(2, 0, 1).contiguous()]
        token_ids = anchor_ids
        state = None
        choices = []
        for depth, own_keys in enumerate(keys):
            link = model.link(logits[depth], hidden[depth], token_ids.clamp(0, model.vocab_size - 1), state)
            token_ids, confidences = sample(link.logits, own_keys, shaping)
            state = link.state
            if link.acceptance is not None:  # As in `_uses_estimate`, since a greedy row's key is negative.
                confidences = torch.where(own_keys[:, 0] < 0, confidences, link.acceptance)
            choices.append(torch.stack([token_ids, confidences], dim=1))
        return [torch.stack(choices, dim=2)]

    def _slot_by_slot(self, items: list[DraftItem], hidden: Tensor, anchor_ids: Tensor) -> list[DraftOutput]:
        """Reads the tokens back after each slot, so that penalties apply and sequences can exit early."""
        model = self._model
        upload = self._kernels.upload
        hidden = hidden[: max(item.max_tokens for item in items), : len(items)].contiguous()
        chains = [Chain(item, item.chunk, item.metadata) for item in items]
        growing = list(range(len(chains)))
        previous_ids = anchor_ids[: len(items)]
        state = None
        for slot_hidden, slot_logits in zip(hidden, self._logits(hidden), strict=True):
            rows = upload(growing)
            link = model.link(slot_logits[rows], slot_hidden[rows], previous_ids, state)
            choices = draft_chain.choose([chains[index] for index in growing], link.logits, self._kernels)
            estimates = None if link.acceptance is None else link.acceptance.tolist()
            kept = []
            for row, (token_id, confidence) in enumerate(choices):
                chain = chains[growing[row]]
                if chain.add(token_id, estimates[row] if estimates and _uses_estimate(chain.metadata) else confidence):
                    kept.append(row)
            if not kept:
                break
            growing = [growing[row] for row in kept]
            previous_ids = upload([choices[row].token_id for row in kept]).clamp(max=model.vocab_size - 1)
            state = None if link.state is None else link.state[upload(kept)]
        return [chain.output for chain in chains]
