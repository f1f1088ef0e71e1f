"""One rank of the target: runs a step's rows, and on rank 0 decides which proposed tokens stand."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.messages import Draw, TokenLogprobs, Verdict, VerifyBatch, VerifyItem, VerifyReply
from ..core.model_spec import EMBEDDING
from . import sampler
from .adapter import Adapter, SavedTable
from .batch import flatten
from .checkpoint import Checkpoint, fingerprint
from .decoder import Decoder
from .hub import fetch_weights
from .kernels.operands import NO_TOKEN

_LOGIT_ROWS = 128  # rows of the whole vocabulary that exist at once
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
    draw: Draw | None  # None for a prompt token
    follower: int | None  # the proposed or prompt token after this row; None at the bonus position
    num_top: int | None


def _questions(item: VerifyItem, end: int, judgement: _Judgement) -> list[_Question]:
    questions = []
    token_ids = item.chunk.token_ids
    if (scoring := item.scoring) is not None:
        for row, token_id in enumerate(scoring.token_ids, end - len(token_ids) + scoring.offset):
            questions.append(_Question(row, judgement, None, token_id, scoring.num_top))
    if (draw := item.draw) is not None:
        for row, proposed in enumerate(token_ids[len(token_ids) - item.num_proposed :], end - item.num_proposed - 1):
            questions.append(_Question(row, judgement, draw, proposed, draw.sampling.logprobs))
            draw = draw.after(proposed)
        questions.append(_Question(end - 1, judgement, draw, None, draw.sampling.logprobs))
    return questions


class TargetRunner:
    def __init__(self, decoder: Decoder, tapped_layers: tuple[int, ...] = ()) -> None:
        self.decoder, self._tapped_layers = decoder, tapped_layers
        self._fingerprints: dict[tuple[str, torch.dtype], str] = {}

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self.decoder.load_adapter(slot, adapter)

    def has_table(self, table: SavedTable) -> bool:
        """Whether the model's own table, in the saved one's dtype, is the same."""
        key = (table.module, table.dtype)
        if key not in self._fingerprints:
            checkpoint = Checkpoint(fetch_weights(self.decoder.config.source))
            module = table.module if f"{table.module}.weight" in checkpoint.shapes else EMBEDDING  # a tied head
            self._fingerprints[key] = fingerprint(checkpoint.read(f"{module}.weight").to(table.dtype))
        return self._fingerprints[key] == table.fingerprint

    @torch.inference_mode()
    def verify(self, message: VerifyBatch) -> VerifyReply | None:
        """The other ranks return None. What they compute depends on the message alone, never on a token chosen here."""
        started, items, device = time.perf_counter(), message.items, self.decoder.kernels.device
        batch = flatten([item.chunk for item in items], device, [item.adapter_slot for item in items])
        is_sharing = any(item.shares_states for item in items)
        hidden, taps = self.decoder.forward_tapped(batch, self._tapped_layers if is_sharing else ())

        judgements = [_Judgement() for _ in items]
        questions = [q for parts in zip(items, batch.ends, judgements, strict=True) for q in _questions(*parts)]
        for start in range(0, len(questions), _LOGIT_ROWS):
            asked = questions[start : start + _LOGIT_ROWS]
            rows = torch.tensor([question.row for question in asked], device=device)
            logits = self.decoder.logits(hidden[rows], batch.adapters.select(rows))
            if logits is not None:
                self._answer(asked, logits)
        if self.decoder.group.rank > 0:
            return None
        shared = self._hand_over(items, batch.ends, judgements, hidden)
        states = torch.cat([part[shared] for part in taps or [hidden]], dim=1).cpu().numpy() if shared else None
        verdicts = tuple(judgement.verdict() for judgement in judgements)
        return VerifyReply(message.tag, verdicts, time.perf_counter() - started, states)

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

    def _answer(self, questions: list[_Question], logits: Tensor) -> None:
        drawn = [index for index, question in enumerate(questions) if question.draw is not None]
        draws = [question.draw for question in questions if question.draw is not None]
        choices = iter(sampler.choose(logits[drawn], draws, self.decoder.kernels))
        for index, question in enumerate(questions):
            judgement = question.judgement
            if question.draw is None:
                assert question.follower is not None and question.num_top is not None
                scored = sampler.token_logprobs(logits[index], question.follower, question.num_top)
                judgement.prompt_logprobs.append(scored)
                continue
            token_id = next(choices).token_id
            if not judgement.is_open:
                continue
            judgement.is_open = token_id == question.follower  # the whole acceptance rule
            if token_id == NO_TOKEN:
                judgement.error = _NO_TOKEN
                continue
            judgement.token_ids.append(token_id)
            if question.num_top is not None:
                judgement.logprobs.append(sampler.token_logprobs(logits[index], token_id, question.num_top))
