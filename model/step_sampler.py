"""Turns a step's hidden states into verdicts: it runs the head, samples, and accepts or rejects proposed tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.messages import SamplingMetadata, TokenLogprobs, Verdict, VerifyItem
from . import sampler
from .batch import RowAdapters
from .decoder import Decoder
from .kernels.operands import NO_TOKEN
from .logit_edits import has_edits
from .logprobs import LogprobTables

LOGIT_ROWS = 512  # One pass over the head makes at most this many rows of logits, which bounds their memory.
_COPIED_ROWS = 128  # Work that makes further copies of the logits takes this many rows at a time.
_CPU_SCORED_ROWS = 2  # The temporaries of this many rows' log-probabilities stay in a processor's cache.
_NO_TOKEN = "no token can be chosen: the sampling settings allow none, or the logits are not finite"

_Listed = int | tuple[int, ...]  # This is the number of likeliest tokens in a table, or the ids of its tokens.


class _Route(NamedTuple):
    """How rows get from the head to their results. Rows are ordered by route, so that each route's are adjacent."""

    is_prompt: bool  # True if the rows score prompt tokens, and sample none.
    is_gathered: bool  # True if rank 0 needs all of the logits. Otherwise each rank sends it only its own best token.
    vocabulary_slot: int  # This adapter's vocabulary differs from the base model's, which is -1.


@dataclass(slots=True)
class _Row:
    """A row whose logits are needed, to choose a token or to score one of the prompt."""

    route: _Route
    batch_row: int
    metadata: SamplingMetadata | None  # This is None for a prompt token.
    next_token_id: int | None  # This is the next proposed or prompt token, and None at the bonus position.
    listed: _Listed | None  # This is None if the row needs no log-probabilities.
    mask: bytes | None = None


def _sampled_rows(item: VerifyItem, metadata: SamplingMetadata, end: int, route: _Route) -> list[_Row]:
    """Returns a row for each proposed token, and one for the bonus token. `end` is the batch's row after the item's."""
    listed = metadata.sampling.logprob_token_ids or metadata.sampling.logprobs
    if listed is None and metadata.sampling.returns_mask:
        listed = 0  # A sampling mask travels in a table.
    token_ids = item.chunk.token_ids
    masks = iter(item.masks)
    rows = []
    for row, proposed in enumerate(token_ids[len(token_ids) - item.num_proposed :], end - item.num_proposed - 1):
        rows.append(_Row(route, row, metadata, proposed, listed, next(masks, None)))
        metadata = metadata.after(proposed)
    rows.append(_Row(route, end - 1, metadata, None, listed, next(masks, None)))
    return rows


def _sibling_rows(item: VerifyItem, sampled: list[_Row], first: int) -> list[_Row]:
    """Returns the row that follows each sibling. `first` is the batch's row of the item's first sibling."""
    rows = []
    for batch_row, sibling in enumerate(item.siblings, first):
        parent = sampled[sibling.index]
        assert parent.metadata is not None and parent.mask is None
        rows.append(_Row(parent.route, batch_row, parent.metadata.after(sibling.token_id), None, parent.listed))
    return rows


def _needs_all_logits(item: VerifyItem, metadata: SamplingMetadata) -> bool:
    sampling = metadata.sampling
    has_table = sampling.logprobs is not None or sampling.logprob_token_ids
    return bool(has_table or item.masks or sampler.has_cuts(sampling) or has_edits(metadata))


def _are_reached(rows: Sequence[_Row], token_ids: Sequence[int]) -> list[bool]:
    """Returns False for each row that follows a rejected token of its proposal."""
    flags = [True]
    for row, token_id in zip(rows[:-1], token_ids, strict=False):
        flags.append(row.next_token_id is None or (flags[-1] and token_id == row.next_token_id))
    return flags


class SampledStep:
    """The head and the sampler of one step. Every rank makes one, and only rank 0 has results.

    Making it only queues work on the device. `verdicts` then waits for the device once.
    """

    def __init__(
        self, decoder: Decoder, items: Sequence[VerifyItem], ends: Sequence[int], hidden: Tensor, adapters: RowAdapters
    ) -> None:
        """`ends` has the row of `hidden` after each item's last."""
        self._head = decoder.head
        self._group = decoder.group
        self._kernels = decoder.kernels
        self._logprobs_mode = decoder.config.logprobs_mode
        self._rows: list[_Row] = []
        self.sampled_rows = [range(0)] * len(items)  # These are each item's indices in `token_ids`, and in `_rows`.
        self._prompt_rows = [range(0)] * len(items)
        # The key is the index of a sampled row, with a sibling's token. The value is the index of the sibling's row.
        self._siblings: dict[tuple[int, int], int] = {}
        self._order_rows(items, ends)
        self._tables: dict[int, tuple[LogprobTables, int]] = {}  # A row's index leads to its place in some tables.
        self._chosen: list[Tensor] = []
        for start in range(0, len(self._rows), LOGIT_ROWS):
            self._run_head(start, hidden, adapters)
        if not self._chosen:  # This rank is not rank 0, or the step samples nothing.
            num_sampled = sum(map(len, self.sampled_rows)) + len(self._siblings)
            self._chosen.append(torch.zeros(num_sampled, dtype=torch.int64, device=hidden.device))
        # Each sampled row's token stays on rank 0's device.
        self.token_ids = torch.cat(self._chosen) if len(self._chosen) > 1 else self._chosen[0]
        self._read_tokens = self._kernels.queue_read(self.token_ids)

    def shared_token_ids(self) -> Tensor:
        """Returns rank 0's `token_ids` on every rank's device. All ranks must call it."""
        return self._group.broadcast(self.token_ids)

    def verdicts(self) -> list[Verdict]:
        """Waits for this step and no later one, and returns a verdict for each item. Any thread may call it."""
        chosen = self._read_tokens()
        verdicts = []
        for sampled, prompt in zip(self.sampled_rows, self._prompt_rows, strict=True):
            path = self._accepted_path(sampled, chosen)
            error = None
            if path and chosen[path[-1]] == NO_TOKEN:
                error = _NO_TOKEN
                path.pop()
            token_ids = tuple([chosen[index] for index in path])
            if self._tables:
                verdicts.append(Verdict(token_ids, self._read_tables(path), self._read_tables(prompt), error=error))
            else:
                verdicts.append(Verdict(token_ids, error=error))
        return verdicts

    def accepted_sibling_rows(self) -> list[int]:
        """Returns the batch's rows of the siblings that are accepted. All ranks must call it."""
        chosen = self.shared_token_ids().tolist()
        paths = ((sampled, self._accepted_path(sampled, chosen)) for sampled in self.sampled_rows if sampled)
        return [self._rows[path[-1]].batch_row for sampled, path in paths if path[-1] not in sampled]

    def _accepted_path(self, sampled: range, chosen: Sequence[int]) -> list[int]:
        """Returns the indices of an item's rows whose tokens are emitted."""
        path = []
        for index in sampled:
            path.append(index)
            if chosen[index] != self._rows[index].next_token_id:  # This line is the whole acceptance rule.
                if self._siblings and (sibling := self._siblings.get((index, chosen[index]))) is not None:
                    path.append(sibling)
                break
        return path

    def _read_tables(self, indices: Sequence[int]) -> tuple[TokenLogprobs, ...]:
        return tuple(tables.read(place) for tables, place in filter(None, map(self._tables.get, indices)))

    def _order_rows(self, items: Sequence[VerifyItem], ends: Sequence[int]) -> None:
        """Lists the rows by route. The sampled ones come first, so that prompt rows never split their pass."""
        head = self._head
        by_route: defaultdict[_Route, list[tuple[int, list[_Row]]]] = defaultdict(list)
        sibling_row = ends[-1] if ends else 0
        for index, (item, end) in enumerate(zip(items, ends, strict=True)):
            slot = item.adapter_slot
            if slot is None or head.vocab_size(slot) == head.vocab_size(None):
                slot = -1
            if (scoring := item.scoring) is not None:
                route = _Route(True, True, slot)
                scored = enumerate(scoring.token_ids, end - len(item.chunk.token_ids) + scoring.offset)
                rows = [_Row(route, row, None, token_id, scoring.num_top) for row, token_id in scored]
                by_route[route].append((index, rows))
            if (metadata := item.metadata) is not None:
                route = _Route(False, self._group.size == 1 or slot >= 0 or _needs_all_logits(item, metadata), slot)
                rows = _sampled_rows(item, metadata, end, route)
                if item.siblings:
                    rows += _sibling_rows(item, rows, sibling_row)
                    sibling_row += len(item.siblings)
                by_route[route].append((index, rows))
        for route in sorted(by_route):
            ranges = self._prompt_rows if route.is_prompt else self.sampled_rows
            for index, rows in by_route[route]:
                siblings = () if route.is_prompt else items[index].siblings
                own = ranges[index] = range(len(self._rows), len(self._rows) + len(rows) - len(siblings))
                for row, sibling in enumerate(siblings, own.stop):
                    self._siblings[own[sibling.index], sibling.token_id] = row
                self._rows += rows

    def _run_head(self, first: int, hidden: Tensor, adapters: RowAdapters) -> None:
        """Makes one pass over the head, for the rows from `first` on, and follows each of their routes."""
        rows = self._rows[first : first + LOGIT_ROWS]
        batch_rows = self._kernels.upload([row.batch_row for row in rows])
        hidden = hidden[batch_rows]
        shard = self._head.shard(hidden, adapters.select(batch_rows))
        start = 0
        for route, adjacent in groupby(rows, attrgetter("route")):
            stop = start + len(list(adjacent))
            slot = None if route.vocabulary_slot < 0 else route.vocabulary_slot
            size = LOGIT_ROWS if slot is None else _COPIED_ROWS
            for span in (slice(at, min(stop, at + size)) for at in range(start, stop, size)):
                if not route.is_gathered:
                    self._sample_on_each_rank(rows[span], shard[span])
                elif (logits := self._head.gather(shard[span], hidden[span], slot)) is not None:
                    follow = self._score_prompt if route.is_prompt else self._sample
                    follow(first + span.start, rows[span], logits)
            start = stop

    def _sample_on_each_rank(self, rows: list[_Row], shard: Tensor) -> None:
        kernels = self._kernels
        metadata = [row.metadata for row in rows if row.metadata]
        sampler.process(shard, metadata, kernels)
        token_ids, _, maxima = kernels.shard_argmax(shard, sampler.upload_keys(metadata, kernels), self._head.first_id)
        winners = torch.stack([maxima.double(), token_ids.double()], dim=1)
        if (gathered := self._group.gather_columns(winners, 2 * self._group.size)) is not None:
            # The lowest rank wins a tie, as the lowest id does. A rank with a NaN wins too, with NO_TOKEN.
            ranks = gathered[:, 0::2].argmax(dim=1, keepdim=True)
            self._chosen.append(gathered[:, 1::2].gather(1, ranks)[:, 0].long())

    def _sample(self, first: int, rows: list[_Row], logits: Tensor) -> None:
        kernels = self._kernels
        metadata = [row.metadata for row in rows if row.metadata]
        scored = [index for index, row in enumerate(rows) if row.listed is not None]
        is_raw = self._logprobs_mode.startswith("raw")
        scores = logits[kernels.upload(scored)] if scored and is_raw else None
        sampler.process(logits, metadata, kernels, [row.mask for row in rows])
        if scored and not is_raw:
            scores = logits[kernels.upload(scored)]
        token_ids, _ = kernels.argmax(logits, sampler.upload_keys(metadata, kernels))
        self._chosen.append(token_ids)
        if scores is None:
            return
        places = {first + index: place for place, index in enumerate(scored)}
        if not kernels.is_capturable:  # The tokens are known by now, so rejected rows can be spared their tables.
            are_reached = _are_reached(rows, token_ids.tolist())
            places = {index: place for index, place in places.items() if are_reached[index - first]}
        self._queue_tables(places, scores, token_ids[kernels.upload(scored)].clamp(min=0))

    def _score_prompt(self, first: int, rows: list[_Row], logits: Tensor) -> None:
        token_ids = self._kernels.upload([row.next_token_id or 0 for row in rows])
        self._queue_tables({first + place: place for place in range(len(rows))}, logits, token_ids)

    def _queue_tables(self, places: dict[int, int], logits: Tensor, token_ids: Tensor) -> None:
        """Queues the tables of some rows. `places` maps each one's index to its place in the two tensors."""
        upload = self._kernels.upload
        by_content: defaultdict[tuple[_Listed, bool], list[int]] = defaultdict(list)
        for index in places:
            row = self._rows[index]
            by_content[row.listed or 0, row.metadata is not None and row.metadata.sampling.returns_mask].append(index)
        as_logits = self._logprobs_mode.endswith("logits")
        size = _CPU_SCORED_ROWS if logits.device.type == "cpu" else _COPIED_ROWS
        for (listed, with_masks), indices in by_content.items():
            wanted = listed if isinstance(listed, int) else upload(listed)
            for part in (indices[start : start + size] for start in range(0, len(indices), size)):
                own = upload([places[index] for index in part])
                tables = LogprobTables(logits[own], token_ids[own], wanted, as_logits, with_masks)
                self._tables.update((index, (tables, place)) for place, index in enumerate(part))
