"""Encodes the messages of a step as MessagePack, for the channels in actors/channel.py.

A batch is sent as a delta. A sequence's block table, prompt and output change only near their ends, and its sampling
settings hardly ever do, so the encoder leaves out what it has already sent for that sequence id. The decoder keeps the
same history and restores the whole batch, so a runner needs no request state.

Decoding checks each message against its declared type and builds nothing else.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder, Ext
from msgspec.structs import replace

from .messages import DraftBatch, DraftItem, Message, Sampling, SamplingMetadata, VerifyBatch, VerifyItem

T = TypeVar("T")
Batch = TypeVar("Batch", DraftBatch, VerifyBatch)
Item = TypeVar("Item")
_Ints = tuple[int, ...]

_ARRAY_CODE = 1  # This MessagePack extension code marks a NumPy array.
_MAX_INT = 2**63 - 1
_ROLLBACK_BLOCKS = 16  # A rejected proposal frees at most about this many blocks at the end of a table.


def _encode_extra(value: object) -> object:
    """Converts the types that MessagePack lacks."""
    if isinstance(value, range):
        return value.start, value.stop, value.step
    if isinstance(value, np.ndarray):
        return Ext(_ARRAY_CODE, msgspec.msgpack.encode((value.dtype.str, value.shape, value.ravel().data)))
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"a message cannot hold a {type(value).__name__}")


def _decode_extra(annotation: type, value: Any) -> object:
    """Restores a field that is annotated `range` or `object`."""
    return range(*value) if annotation is range else value


def _decode_array(_: int, payload: memoryview) -> object:
    """Returns an array with memory of its own, since its bytes in the message may not be aligned."""
    dtype, shape, data = _ARRAY_DECODER.decode(payload)
    return np.frombuffer(data, dtype).reshape(shape)


_ENCODER = Encoder(enc_hook=_encode_extra)
_ARRAY_DECODER = Decoder(tuple[str, _Ints, bytearray])


@cache
def _decoder(message_type: Any) -> Decoder[Any]:
    return Decoder(message_type, dec_hook=_decode_extra, ext_hook=_decode_array)


def _escape_surrogates(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: _escape_surrogates(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_surrogates(part) for part in value]
    return value


def encode(message: object) -> bytes:
    """Encodes a whole message. A lone surrogate, as in an error that quotes a user's text, arrives as its escape."""
    try:
        return _ENCODER.encode(message)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(message, builtin_types=(bytes, Ext), enc_hook=_encode_extra)
        return _ENCODER.encode(_escape_surrogates(plain))


def decode(data: bytes, message_type: type[T]) -> T:
    """Decodes a whole message, or raises msgspec.ValidationError if it is not of this type."""
    message: T = _decoder(cast(Hashable, message_type)).decode(data)
    return message


class _MetadataDelta(Message, frozen=True):
    """A SamplingMetadata, less what was sent for its sequence before."""

    sampling: Sampling | None  # This is None if the settings have not changed.
    sample_index: int
    output_position: int
    num_prompt_kept: int
    new_prompt_ids: _Ints
    num_output_kept: int
    new_output_ids: _Ints


class _ItemDelta(Message, Generic[Item], frozen=True):
    """A DraftItem or VerifyItem, less what was sent for its sequence before."""

    item: Item  # The item has no metadata here, and its block tables hold only the new blocks.
    num_blocks_kept: int
    metadata: _MetadataDelta | None
    num_window_blocks_kept: int = 0


class _BatchDelta(Message, Generic[Batch, Item], frozen=True):
    """A batch as it travels on a channel."""

    batch: Batch  # The batch has no items here.
    items: list[_ItemDelta[Item]]


class _Sent(msgspec.Struct):
    """The values that were last sent for one sequence."""

    block_table: _Ints = ()
    window_table: _Ints = ()
    sampling: Sampling | None = None
    prompt_ids: _Ints = ()
    output_ids: _Ints = ()


class _History:
    """What was sent for the most recent sequences. Both ends look up the same ids in order, and so evict the same."""

    def __init__(self, max_sequences: int) -> None:
        self._sent: dict[int, _Sent] = {}  # The least recently used comes first.
        self._capacity = 2 * max_sequences

    def of(self, sequence_id: int) -> _Sent:
        """Returns a sequence's record, which is empty if the sequence is new or has been evicted."""
        sent = self._sent.pop(sequence_id) if sequence_id in self._sent else _Sent()
        self._sent[sequence_id] = sent
        if len(self._sent) > self._capacity:
            del self._sent[next(iter(self._sent))]
        return sent


def split_at_change(old: _Ints, new: _Ints) -> tuple[int, _Ints]:
    """Returns how many leading values of `old` are kept, and the values that follow them in `new`."""
    if old is new:
        return len(old), ()
    most = min(len(old), len(new))
    for num_kept in (most, max(0, most - _ROLLBACK_BLOCKS)):
        if old[:num_kept] == new[:num_kept]:
            return num_kept, new[num_kept:]
    return 0, new


def _within_64_bits(sampling: Sampling) -> Sampling:
    """Caps the counts that have no upper bound, since MessagePack's integers do. At the cap they mean the same."""
    return replace(
        sampling,
        top_k=min(sampling.top_k, _MAX_INT),
        min_tokens=min(sampling.min_tokens, _MAX_INT),
        logprobs=sampling.logprobs and min(sampling.logprobs, _MAX_INT),
    )


class BatchEncoder:
    """The sending end of one channel. Its decoder must get every message, in order, and the same `max_sequences`."""

    def __init__(self, max_sequences: int) -> None:
        self._history = _History(max_sequences)

    def encode(self, batch: DraftBatch | VerifyBatch) -> bytes:
        items = [self._item_delta(item) for item in batch.items]
        header: Any = replace(batch, items=())
        return _ENCODER.encode(_BatchDelta(header, items))

    def _item_delta(self, item: DraftItem | VerifyItem) -> Any:
        """Returns an `_ItemDelta` as a tuple. It and its chunk end early if their last fields have the defaults."""
        chunk = item.chunk
        sent = self._history.of(chunk.sequence_id)
        num_kept, new_blocks = split_at_change(sent.block_table, chunk.block_table)
        sent.block_table = chunk.block_table
        metadata = None if item.metadata is None else self._metadata_delta(item.metadata, sent)
        short_chunk: tuple[object, ...] = (chunk.token_ids, chunk.start, new_blocks, chunk.sequence_id)
        rest: tuple[object, ...] = (num_kept, metadata)
        if chunk.window_table or chunk.state or chunk.copies:
            num_window_kept, new_window = split_at_change(sent.window_table, chunk.window_table)
            short_chunk += (new_window, chunk.state, chunk.copies)
            rest += (num_window_kept,)
        sent.window_table = chunk.window_table
        short_item = replace(item, chunk=short_chunk, metadata=None)
        if isinstance(short_item, VerifyItem) and (scoring := short_item.scoring) and scoring.num_top > _MAX_INT:
            short_item = replace(short_item, scoring=replace(scoring, num_top=_MAX_INT))
        return (short_item, *rest)

    @staticmethod
    def _metadata_delta(metadata: SamplingMetadata, sent: _Sent) -> _MetadataDelta:
        delta = _MetadataDelta(
            None if metadata.sampling is sent.sampling else _within_64_bits(metadata.sampling),
            metadata.sample_index,
            metadata.output_position,
            *split_at_change(sent.prompt_ids, metadata.prompt_ids),
            *split_at_change(sent.output_ids, metadata.output_ids),
        )
        sent.sampling = metadata.sampling
        sent.prompt_ids = metadata.prompt_ids
        sent.output_ids = metadata.output_ids
        return delta


class BatchDecoder(Generic[Batch]):
    """The receiving end of one channel."""

    def __init__(self, batch_type: type[Batch], max_sequences: int) -> None:
        is_draft = issubclass(batch_type, DraftBatch)
        delta_type = _BatchDelta[DraftBatch, DraftItem] if is_draft else _BatchDelta[VerifyBatch, VerifyItem]
        self._decoder = _decoder(delta_type)
        self._history = _History(max_sequences)

    def decode(self, data: bytes) -> Batch:
        delta: _BatchDelta[Batch, Any] = self._decoder.decode(data)
        return replace(delta.batch, items=tuple(map(self._whole_item, delta.items)))

    def _whole_item(self, delta: _ItemDelta[DraftItem | VerifyItem]) -> DraftItem | VerifyItem:
        chunk = delta.item.chunk
        sent = self._history.of(chunk.sequence_id)
        sent.block_table = sent.block_table[: delta.num_blocks_kept] + chunk.block_table
        metadata = None if delta.metadata is None else self._whole_metadata(delta.metadata, sent)
        sent.window_table = sent.window_table[: delta.num_window_blocks_kept] + chunk.window_table
        whole_chunk = replace(chunk, block_table=sent.block_table, window_table=sent.window_table)
        return replace(delta.item, chunk=whole_chunk, metadata=metadata)

    @staticmethod
    def _whole_metadata(delta: _MetadataDelta, sent: _Sent) -> SamplingMetadata:
        sent.sampling = delta.sampling or sent.sampling
        assert sent.sampling is not None
        sent.prompt_ids = sent.prompt_ids[: delta.num_prompt_kept] + delta.new_prompt_ids
        sent.output_ids = sent.output_ids[: delta.num_output_kept] + delta.new_output_ids
        return SamplingMetadata(
            sent.sampling, delta.sample_index, delta.output_position, sent.prompt_ids, sent.output_ids
        )
