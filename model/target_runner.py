"""One rank of the target: runs a step's rows, and on rank 0 decides which proposed tokens stand."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.messages import SamplingMetadata, TokenLogprobs, Verdict, VerifyBatch, VerifyItem, VerifyReply
from . import sampler
from .batch import Batch
from .decoder import Decoder
from .graphs import Graphs
from .kernels.operands import NO_TOKEN

LOGIT_ROWS = 128  # rows of the whole vocabulary that exist at once
_NO_TOKEN = "no token can be chosen: the sampling settings allow none, or the logits are not finite"


@dataclass
class _Judgement:
    """One item's verdict, as it builds up."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    states: tuple[bytes, ...] = ()
    shared_rows: range | None = None
    error: str | None = None
    is_open: bool = True  # false after the first token that differs from the proposal

    def verdict(self) -> Verdict:
        logprobs = (tuple(self.logprobs), tuple(self.prompt_logprobs))
        return Verdict(tuple(self.token_ids), *logprobs, self.states, self.error, self.shared_rows)


@dataclass(frozen=True, slots=True)
class _Question:
    """A row whose logits are needed, to choose a token or to score one of the prompt."""

    row: int
    judgement: _Judgement
    metadata: SamplingMetadata | None  # None for a prompt token
    follower: int | None  # the proposed or prompt token after this row; None at the bonus position
    num_top: int | None
    slot: int | None
    mask: bytes | None = None

    def take(self, token_id: int) -> int | None:
        """Adds the target's choice to the verdict, and returns it, unless the verdict ends before it."""
        judgement = self.judgement
        if not judgement.is_open:
            return None
        judgement.is_open = token_id == self.follower  # the whole acceptance rule
        if token_id == NO_TOKEN:
            judgement.error = _NO_TOKEN
            return None
        judgement.token_ids.append(token_id)
        return token_id


def _questions(item: VerifyItem, end: int, judgement: _Judgement) -> list[_Question]:
    questions, token_ids, slot = [], item.chunk.token_ids, item.adapter_slot
    if (scoring := item.scoring) is not None:
        for row, token_id in enumerate(scoring.token_ids, end - len(token_ids) + scoring.offset):
            questions.append(_Question(row, judgement, None, token_id, scoring.num_top, slot))
    if (metadata := item.metadata) is not None:
        masks = iter(item.masks)
        for row, proposed in enumerate(token_ids[len(token_ids) - item.num_proposed :], end - item.num_proposed - 1):
            questions.append(
                _Question(row, judgement, metadata, proposed, metadata.sampling.logprobs, slot, next(masks, None))
            )
            metadata = metadata.after(proposed)
        questions.append(
            _Question(end - 1, judgement, metadata, None, metadata.sampling.logprobs, slot, next(masks, None))
        )
    return questions


class TargetRunner:
    def __init__(self, decoder: Decoder, tapped_layers: tuple[int, ...] = ()) -> None:
        self.decoder, self._tapped_layers = decoder, tapped_layers
        self.graphs = Graphs(decoder.kernels, decoder.config)

    def allocate_cache(self, num_blocks: int) -> None:
        self.graphs.clear()
        self.decoder.allocate_cache(num_blocks)

    @torch.inference_mode()
    def verify(self, message: VerifyBatch) -> VerifyReply | None:
        """The other ranks return None. What they compute depends on the message alone, never on a token chosen here."""
        started, items, upload = time.perf_counter(), message.items, self.decoder.kernels.upload
        num_captures = self.graphs.num_captures
        batch = self.graphs.flatten([item.chunk for item in items], [item.adapter_slot for item in items])
        # A graph always has the taps, so that one serves the steps that share states and those that do not.
        is_tapped = self.graphs.holds(len(batch.token_ids)) or any(item.shares_states for item in items)
        hidden, *taps = self._forward(batch, self._tapped_layers if is_tapped else ())

        judgements = [_Judgement() for _ in items]
        questions = [q for parts in zip(items, batch.ends, judgements, strict=True) for q in _questions(*parts)]
        for start in range(0, len(questions), LOGIT_ROWS):
            asked = questions[start : start + LOGIT_ROWS]
            rows = upload([question.row for question in asked])
            logits = self.decoder.head(hidden[rows], batch.adapters.select(rows))
            if logits is not None:
                self._answer_by_vocabulary(asked, logits)
        if self.decoder.group.rank > 0:
            return None
        if not questions:
            self.decoder.kernels.wait()
        shared = self._hand_over(items, batch.ends, judgements, hidden)
        states = torch.cat([part[upload(shared)] for part in taps or [hidden]], 1).cpu().numpy() if shared else None
        verdicts = tuple(judgement.verdict() for judgement in judgements)
        has_captured = self.graphs.num_captures > num_captures
        return VerifyReply(message.tag, verdicts, time.perf_counter() - started, states, has_captured)

    def _forward(self, batch: Batch, tapped_layers: tuple[int, ...]) -> Sequence[Tensor]:
        decoder = self.decoder

        def run(batch: Batch, embedded: Tensor | None = None) -> list[Tensor]:
            hidden, taps = decoder.forward_tapped(batch, tapped_layers, embedded)
            return [hidden, *taps]

        if (key := decoder.graph_key(batch.adapters)) is None:
            return run(batch)
        if decoder.embedding.is_adapted(batch.adapters):  # a graph cannot hold that
            return self.graphs.run_batch(key, run, batch, decoder.embedding(batch.token_ids, batch.adapters))
        return self.graphs.run_batch(key, run, batch)

    def _hand_over(
        self, items: Sequence[VerifyItem], ends: list[int], judgements: list[_Judgement], hidden: Tensor
    ) -> list[int]:
        """Gives each judgement the states that its item asked for, and returns the rows to share."""
        shared: list[int] = []
        for item, end, judgement in zip(items, ends, judgements, strict=True):
            choosing = end - item.num_proposed - 1  # the row of the last committed token
            if item.returns_states:
                rows = hidden[choosing : choosing + len(judgement.token_ids)]
                judgement.states = tuple(row.tobytes() for row in rows.cpu().numpy())
            if item.shares_states:
                stop = choosing + max(1, len(judgement.token_ids))  # past the accepted tokens
                start = end - len(item.chunk.token_ids) if self._tapped_layers else stop - 1
                judgement.shared_rows = range(len(shared), len(shared) + stop - start)
                shared += range(start, stop)
        return shared

    def _answer_by_vocabulary(self, questions: list[_Question], logits: Tensor) -> None:
        """No row ever meets a column that its own vocabulary lacks."""
        by_size: defaultdict[int, list[int]] = defaultdict(list)
        for index, question in enumerate(questions):
            by_size[self.decoder.head.vocab_size(question.slot)].append(index)
        for size, indices in by_size.items():
            own = logits if len(by_size) == 1 else logits[self.decoder.kernels.upload(indices)]
            self._answer([questions[index] for index in indices], own[:, :size].contiguous())

    def _answer(self, questions: list[_Question], logits: Tensor) -> None:
        kernels = self.decoder.kernels
        drawn = [index for index, question in enumerate(questions) if question.metadata is not None]
        draws = [question.metadata for question in questions if question.metadata is not None]
        is_raw_needed = any(question.num_top is not None for question in questions)
        scores = logits[kernels.upload(drawn)] if is_raw_needed else logits
        sampler.apply_masks(scores, [questions[index].mask for index in drawn], kernels)
        choices = iter(sampler.choose(scores, draws, kernels))
        to_score: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # questions and tokens, by num_top
        for index, question in enumerate(questions):
            token_id = question.follower if question.metadata is None else question.take(next(choices).token_id)
            if token_id is not None and question.num_top is not None:
                to_score[question.num_top].append((index, token_id))
        for num_top, pairs in to_score.items():
            rows, token_ids = kernels.upload(pairs).T
            for (index, _), scored in zip(pairs, sampler.token_logprobs(logits[rows], token_ids, num_top), strict=True):
                question = questions[index]
                (question.judgement.logprobs if question.metadata else question.judgement.prompt_logprobs).append(
                    scored
                )
