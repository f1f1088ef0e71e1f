"""Applies the settings that change particular tokens' logits: grammars, bans, biases and penalties.

The host lists the edits of all rows, so the number of uploads and launches does not grow with the batch.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..core.messages import SamplingMetadata
from .kernels.reference import Kernels

_Edit = tuple[Collection[int], ArrayLike]  # An edit is some token ids, with an operand for each or one for all.


def has_edits(metadata: SamplingMetadata) -> bool:
    """True if a penalty, a bias or a ban changes the logits of particular tokens."""
    sampling = metadata.sampling
    is_held = metadata.output_position < sampling.min_tokens
    return bool(sampling.reads_output or sampling.allowed_token_ids or sampling.logit_bias or is_held)


def _bans(metadata: SamplingMetadata) -> _Edit:
    """Returns the tokens that bad_words and min_tokens ban."""
    sampling = metadata.sampling
    output = metadata.output_ids
    banned = [word[-1] for word in sampling.bad_words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
    if metadata.output_position < sampling.min_tokens:
        banned += sampling.held_token_ids
    return banned, -np.inf


def _biases(metadata: SamplingMetadata) -> _Edit:
    biases = dict(metadata.sampling.logit_bias)
    return biases.keys(), list(biases.values())


def _repetitions(metadata: SamplingMetadata) -> _Edit:
    penalty = metadata.sampling.repetition_penalty
    return {*metadata.prompt_ids, *metadata.output_ids} if penalty != 1 else (), penalty


def _frequencies(metadata: SamplingMetadata) -> _Edit:
    sampling = metadata.sampling
    if not (sampling.presence_penalty or sampling.frequency_penalty):
        return (), 0
    counts = Counter(metadata.output_ids)
    frequencies = np.fromiter(counts.values(), np.float32, len(counts))
    return counts.keys(), frequencies * sampling.frequency_penalty + sampling.presence_penalty


# Each kind of edit has a function that lists it for a row, and one that applies its operands. They apply in this order.
_KINDS: list[tuple[Callable[[SamplingMetadata], _Edit], Callable[[Tensor, Tensor], Tensor]]] = [
    (_bans, lambda _, operands: operands),
    (_biases, torch.add),
    (_repetitions, lambda own, penalties: torch.where(own > 0, own / penalties, own * penalties)),
    (_frequencies, torch.sub),
]


def _only(token_ids: Sequence[int], width: int) -> np.ndarray:
    allowed = np.zeros(width, np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little")


def _mask_of(metadata: SamplingMetadata, grammar_mask: bytes | None, width: int) -> np.ndarray | None:
    """Returns the bits of the tokens that the grammar, allowed_token_ids and thinking_token_budget leave, or None."""
    sampling = metadata.sampling
    mask = None
    if grammar_mask is not None:
        size = -(-width // 8)
        mask = np.frombuffer(grammar_mask.ljust(size, b"\0"), np.uint8, size)
    if sampling.allowed_token_ids:
        allowed = _only(sampling.allowed_token_ids, width)
        mask = allowed if mask is None else mask & allowed
    if (budget := sampling.thinking_budget) and budget.is_spent(metadata.output_ids):
        closer = _only([budget.closer_id], width)
        # The closing token waits for as long as it is banned, as it is by a grammar inside a character.
        if (mask is None or (mask & closer).any()) and budget.closer_id not in _bans(metadata)[0]:
            return closer
    return mask


def _apply_kinds(logits: Tensor, rows: dict[int, SamplingMetadata], kernels: Kernels) -> None:
    by_kind = [[list_edit(metadata) for metadata in rows.values()] for list_edit, _ in _KINDS]
    edits = list(chain.from_iterable(by_kind))
    lengths = [len(token_ids) for token_ids, _ in edits]
    if not any(lengths):
        return
    row_indices = np.repeat([*rows] * len(_KINDS), lengths)
    columns = np.fromiter(chain.from_iterable(token_ids for token_ids, _ in edits), np.int64, len(row_indices))
    values = np.concatenate([np.full(len(token_ids), own, np.float32) for token_ids, own in edits if token_ids])
    sizes = [sum(len(token_ids) for token_ids, _ in kind) for kind in by_kind]
    places = kernels.upload(np.stack([row_indices, columns])).split(sizes, dim=1)
    operands = kernels.upload(values, np.float32).split(sizes)
    for (_, apply), (own_rows, own_columns), own_operands in zip(_KINDS, places, operands, strict=True):
        if len(own_operands):
            logits[own_rows, own_columns] = apply(logits[own_rows, own_columns], own_operands)


def apply_edits(
    logits: Tensor, rows: Sequence[SamplingMetadata], grammar_masks: Sequence[bytes | None], kernels: Kernels
) -> None:
    """Edits the logits in place. `grammar_masks` is empty, or has an entry for each row.

    A mask has a bit for each allowed token, the lowest first.
    """
    edited = {index: metadata for index, metadata in enumerate(rows) if has_edits(metadata)}
    guided = {index: mask for index, mask in enumerate(grammar_masks) if mask is not None}
    masks = {}
    for index in edited.keys() | guided.keys():
        if (mask := _mask_of(rows[index], guided.get(index), logits.shape[1])) is not None:
            masks[index] = mask
    if masks:
        kernels.mask_tokens(logits, kernels.upload([*masks]), kernels.upload([*masks.values()], np.uint8))
    if edited:
        _apply_kinds(logits, edited, kernels)
