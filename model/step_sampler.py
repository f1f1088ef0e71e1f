"""Turns a step's hidden states into verdicts: it runs the head, samples, and accepts or rejects proposed tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..core.messages import SamplingMetadata, TokenLogprobs, Verdict, VerifyItem
from . import sampler
from .batch import RowAdapters
from .decoder import Decoder
from .kernels.operands import NO_TOKEN

LOGIT_ROWS = 128  # At most this many rows of logits exist at once, which bounds their memory.
_NO_TOKEN = "no token can be chosen: the sampling settings allow none, or the logits are not finite"


@dataclass
class _VerdictBuilder:
    """One item's verdict, as it builds up."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    error: str | None = None
    is_open: bool = True  # This turns False at the first token that differs from the proposal.

    def build(self) -> Verdict:
        return Verdict(tuple(self.token_ids), tuple(self.logprobs), tuple(self.prompt_logprobs), error=self.error)


@dataclass(frozen=True, slots=True)
class _LogitRow:
    """A row whose logits are needed, to choose a token or to score one of the prompt."""

    batch_row: int
    builder: _VerdictBuilder
    metadata: SamplingMetadata | None  # This is None for a prompt token.
    next_token_id: int | None  # This is the next proposed or prompt token, and None at the bonus position.
    num_top: int | None
    slot: int | None
    mask: bytes | None = None

    @property
    def listed(self) -> int | tuple[int, ...] | None:
        """The ids whose log-probabilities are asked for, or the number of likeliest ones, or None for no table."""
        return (self.metadata.sampling.logprob_token_ids if self.metadata else ()) or self.num_top

    def add_token(self, token_id: int) -> int | None:
        """Adds the target's choice to the verdict, and returns it, unless the verdict ends before it."""
        builder = self.builder
        if not builder.is_open:
            return None
        builder.is_open = token_id == self.next_token_id  # This line is the whole acceptance rule.
        if token_id == NO_TOKEN:
            builder.error = _NO_TOKEN
            return None
        builder.token_ids.append(token_id)
        return token_id


def _logit_rows(item: VerifyItem, end: int, builder: _VerdictBuilder) -> list[_LogitRow]:
    """Returns the item's rows that need logits. `end` is the batch's row after the item's last."""
    logit_rows = []
    token_ids = item.chunk.token_ids
    slot = item.adapter_slot
    if (scoring := item.scoring) is not None:
        for row, token_id in enumerate(scoring.token_ids, end - len(token_ids) + scoring.offset):
            logit_rows.append(_LogitRow(row, builder, None, token_id, scoring.num_top, slot))
    if (metadata := item.metadata) is not None:
        masks = iter(item.masks)
        for row, proposed in enumerate(token_ids[len(token_ids) - item.num_proposed :], end - item.num_proposed - 1):
            logit_rows.append(
                _LogitRow(row, builder, metadata, proposed, metadata.sampling.logprobs, slot, next(masks, None))
            )
            metadata = metadata.after(proposed)
        logit_rows.append(
            _LogitRow(end - 1, builder, metadata, None, metadata.sampling.logprobs, slot, next(masks, None))
        )
    return logit_rows


class SampledStep:
    """The head and the sampler of one step. Every rank makes one, and only rank 0 may read its results."""

    def __init__(
        self, decoder: Decoder, items: Sequence[VerifyItem], ends: Sequence[int], hidden: Tensor, adapters: RowAdapters
    ) -> None:
        """`ends` has the row of `hidden` after each item's last."""
        self.decoder = decoder
        self._builders = [_VerdictBuilder() for _ in items]
        logit_rows = [row for parts in zip(items, ends, self._builders, strict=True) for row in _logit_rows(*parts)]
        self._has_rows = bool(logit_rows)
        for start in range(0, len(logit_rows), LOGIT_ROWS):
            part = logit_rows[start : start + LOGIT_ROWS]
            rows = decoder.kernels.upload([logit_row.batch_row for logit_row in part])
            logits = decoder.head(hidden[rows], adapters.select(rows))
            if logits is not None:
                self._sample_by_vocabulary(part, logits)

    def verdicts(self) -> list[Verdict]:
        """Waits for the step, and returns a verdict for each item."""
        if not self._has_rows:
            self.decoder.kernels.wait()
        return [builder.build() for builder in self._builders]

    def _sample_by_vocabulary(self, logit_rows: list[_LogitRow], logits: Tensor) -> None:
        """Samples the rows in groups by vocabulary size, so that none sees a token that only another adapter has."""
        by_size: defaultdict[int, list[int]] = defaultdict(list)
        for index, logit_row in enumerate(logit_rows):
            by_size[self.decoder.head.vocab_size(logit_row.slot)].append(index)
        for size, indices in by_size.items():
            own = logits if len(by_size) == 1 else logits[self.decoder.kernels.upload(indices)]
            self._sample([logit_rows[index] for index in indices], own[:, :size].contiguous())

    def _sample(self, logit_rows: list[_LogitRow], logits: Tensor) -> None:
        """Chooses each row's token, adds it to its verdict, and computes the log-probabilities asked for."""
        kernels = self.decoder.kernels
        sampled = [index for index, logit_row in enumerate(logit_rows) if logit_row.metadata is not None]
        metadata = [logit_row.metadata for logit_row in logit_rows if logit_row.metadata is not None]
        is_raw_needed = any(logit_row.num_top is not None for logit_row in logit_rows)
        scores = logits[kernels.upload(sampled)] if is_raw_needed else logits
        sampler.apply_masks(scores, [logit_rows[index].mask for index in sampled], kernels)
        choices = iter(sampler.choose(scores, metadata, kernels))
        to_score: defaultdict[int | tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for index, logit_row in enumerate(logit_rows):
            token_id = (
                logit_row.next_token_id if logit_row.metadata is None else logit_row.add_token(next(choices).token_id)
            )
            if token_id is not None and logit_row.listed is not None:
                to_score[logit_row.listed].append((index, token_id))
        for listed, pairs in to_score.items():
            rows, token_ids = kernels.upload(pairs).T
            wanted = listed if isinstance(listed, int) else kernels.upload(listed)
            for (index, _), scored in zip(pairs, sampler.token_logprobs(logits[rows], token_ids, wanted), strict=True):
                logit_row = logit_rows[index]
                builder = logit_row.builder
                (builder.logprobs if logit_row.metadata else builder.prompt_logprobs).append(scored)
