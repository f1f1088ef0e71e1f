"""The draft model: catches up on each sequence, then guesses its next tokens, all within one call."""

import time
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from ..core.messages import Chunk, DraftBatch, DraftReply, Draw
from ..core.model_spec import shared_vocab_size
from . import sampler
from .batch import flatten
from .decoder import Decoder
from .kernels.operands import NO_TOKEN


@dataclass
class _Chain:
    chunk: Chunk  # what the draft reads next
    draw: Draw | None
    max_tokens: int
    stop_before: frozenset[int]
    token_ids: list[int] = field(default_factory=list)
    confidence: float = 1.0


class DraftRunner:
    def __init__(self, decoder: Decoder, target_vocab_size: int) -> None:
        self.decoder = decoder
        self._target_vocab_size = target_vocab_size
        self._shared_vocab_size = shared_vocab_size(decoder.config.spec.vocab_size, target_vocab_size)

    @torch.inference_mode()
    def propose(self, message: DraftBatch) -> DraftReply:
        started = time.perf_counter()
        chains = [_Chain(item.chunk, item.draw, item.max_tokens, item.stop_before) for item in message.items]
        growing = chains
        while growing:
            growing = self._extend(growing, message.min_confidence)
        return DraftReply(message.tag, tuple(tuple(chain.token_ids) for chain in chains), time.perf_counter() - started)

    def _extend(self, chains: list[_Chain], min_confidence: float) -> list[_Chain]:
        """Adds a token to each chain that wants one, and returns those that want another."""
        batch = flatten([chain.chunk for chain in chains], self.decoder.kernels.device)
        # A token that only the target has is read as token 0. That can cost a guess, but never changes the text.
        batch.token_ids.masked_fill_(batch.token_ids >= self._shared_vocab_size, 0)
        hidden = self.decoder.forward(batch)

        drawing = [(chain, chain.draw, end - 1) for chain, end in zip(chains, batch.ends, strict=True) if chain.draw]
        if not drawing:
            return []
        logits = self.decoder.logits(hidden[[row for _, _, row in drawing]], batch.adapters)
        assert logits is not None
        # Requests name tokens by the target's ids, so the logits take the target's width.
        if missing := self._target_vocab_size - logits.shape[1]:
            logits = F.pad(logits, (0, missing), value=-torch.inf).contiguous()
        # A chance includes the noise, since it is the winner's margin there that the target must overturn.
        choices = sampler.choose(logits, [draw for _, draw, _ in drawing], self.decoder.kernels)

        growing = []
        for (chain, draw, _), (token_id, chance) in zip(drawing, choices, strict=True):
            if token_id == NO_TOKEN or token_id in chain.stop_before:
                continue
            chain.token_ids.append(token_id)
            chain.confidence *= chance
            if len(chain.token_ids) < chain.max_tokens and chain.confidence >= min_confidence:
                position = chain.chunk.start + len(chain.chunk.token_ids)
                chain.chunk = replace(chain.chunk, token_ids=(token_id,), start=position)
                chain.draw = draw.after(token_id)
                growing.append(chain)
        return growing
