"""Packs step messages for a channel, leaving out what the other end was sent for the same sequence before.

A block table, a prompt and an output only grow at their ends, and sampling settings never change. Both ends remember
the same things in the same order, so the messages come out whole, and a runner still keeps no request state.
"""

import copyreg
import pickle
from dataclasses import fields
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from .messages import (
    Chunk,
    DraftBatch,
    DraftItem,
    DraftOutput,
    DraftReply,
    EarlyExit,
    Sampling,
    SamplingMetadata,
    StepTag,
    TokenLogprobs,
    Verdict,
    VerifyBatch,
    VerifyItem,
    VerifyReply,
)
from .requests import Update

Batch = TypeVar("Batch", DraftBatch, VerifyBatch)
_Ints = tuple[int, ...]
_Change = tuple[int, _Ints]  # how many are kept, and what follows them
_LOOSE_BLOCKS = 16  # at a table's end, which a rejected proposal may have given back


def _pickle_by_fields(kind: Any) -> None:
    """A frozen class's own way looks its fields up anew for each object."""
    values = attrgetter(*(field.name for field in fields(kind)))
    copyreg.pickle(kind, lambda message: (kind, values(message)))


for _kind in (StepTag, EarlyExit, DraftOutput, DraftReply, Verdict, VerifyReply, TokenLogprobs, Update):
    _pickle_by_fields(_kind)


class _Known(NamedTuple):
    block_table: _Ints = ()
    sampling: Sampling | None = None
    prompt_ids: _Ints = ()
    output_ids: _Ints = ()


def _change(old: _Ints, new: _Ints) -> _Change:
    most = min(len(old), len(new))
    for kept in (most, max(0, most - _LOOSE_BLOCKS)):
        if old[:kept] == new[:kept]:
            return kept, new[kept:]
    return 0, new


def _apply(old: _Ints, change: _Change) -> _Ints:
    return old[: change[0]] + change[1]


class Wire(Generic[Batch]):
    """One end of one channel. Both are made with the same arguments."""

    def __init__(self, batch_type: type[Batch], max_sequences: int) -> None:
        self._batch_type: type[Batch] = batch_type
        self._item_type: Any = DraftItem if issubclass(batch_type, DraftBatch) else VerifyItem
        self._names = [field.name for field in fields(self._item_type) if field.name not in ("chunk", "metadata")]
        self._others = attrgetter(*self._names)
        self._extras = [field.name for field in fields(batch_type)][2:]  # after the tag and the items
        self._known: dict[int, _Known] = {}  # least recently sent first
        self._capacity = 2 * max_sequences

    def _remember(self, chunk: Chunk, metadata: SamplingMetadata | None, old: _Known) -> None:
        drawn = (metadata.sampling, metadata.prompt_ids, metadata.output_ids) if metadata else old[1:]
        self._known[chunk.sequence_id] = _Known(chunk.block_table, *drawn)
        if len(self._known) > self._capacity:
            del self._known[next(iter(self._known))]

    def _pack_item(self, item: DraftItem | VerifyItem) -> tuple[Any, ...]:
        chunk, metadata = item.chunk, item.metadata
        drawn = None
        old = self._known.pop(chunk.sequence_id, None) or _Known()
        if metadata is not None:
            sampling = None if metadata.sampling is old.sampling else metadata.sampling
            prompt, output = _change(old.prompt_ids, metadata.prompt_ids), _change(old.output_ids, metadata.output_ids)
            drawn = (sampling, metadata.sample_index, metadata.output_position, prompt, output)
        self._remember(chunk, metadata, old)
        table = _change(old.block_table, chunk.block_table)
        return chunk.sequence_id, chunk.token_ids, chunk.start, table, drawn, self._others(item)

    def _unpack_item(self, packed: tuple[Any, ...]) -> Any:
        sequence_id, token_ids, start, table, drawn, others = packed
        old, metadata = self._known.pop(sequence_id, None) or _Known(), None
        if drawn is not None:
            sampling, index, position, prompt, output = drawn
            texts = _apply(old.prompt_ids, prompt), _apply(old.output_ids, output)
            sampling = sampling or old.sampling
            assert sampling is not None
            metadata = SamplingMetadata(sampling, index, position, *texts)
        chunk = Chunk(token_ids, start, _apply(old.block_table, table), sequence_id)
        self._remember(chunk, metadata, old)
        return self._item_type(chunk=chunk, metadata=metadata, **dict(zip(self._names, others, strict=True)))

    def pack(self, batch: Batch) -> bytes:
        items, extras = list(map(self._pack_item, batch.items)), [getattr(batch, name) for name in self._extras]
        return pickle.dumps((batch.tag.epoch, batch.tag.step_id, items, extras), pickle.HIGHEST_PROTOCOL)

    def unpack(self, message: bytes) -> Batch:
        epoch, step_id, items, extras = pickle.loads(message)
        return self._batch_type(StepTag(epoch, step_id), tuple(map(self._unpack_item, items)), *extras)
