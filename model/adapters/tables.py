"""Works out an adapter's embedding and head, and keeps the rows in which they differ from the model's."""

from itertools import zip_longest

import torch
from torch import Tensor

from ...core.errors import AdapterError
from ...core.model_spec import EMBEDDING
from .base import BAND_ROWS, Base, band_prints
from .files import NEW_ROWS, TABLES, AdapterFiles
from .loras import spanned_vocab_sizes
from .weights import TableRows, to_bits

_Patch = tuple[Tensor, Tensor]  # token ids, and their rows


def _whole_tables(files: AdapterFiles) -> dict[str, str]:
    """The key of the saved table that each module ends up with. Of two that load into one tensor, the head is last."""
    keys: dict[str, str] = {}
    for saved, are_tied in ((files.overwritten, files.spec.tied_head), (files.copies, files.ties_tables)):
        for table in TABLES:
            if key := saved.get(f"{table}.weight"):
                keys |= dict.fromkeys(TABLES if are_tied else [table], key)
    return keys


def vocab_size_of(files: AdapterFiles) -> int:
    """Each tensor's shape is then checked against it."""
    own = files.spec.vocab_size
    if files.has_new_rows:
        return own + files.length(NEW_ROWS[EMBEDDING])
    if sizes := [*map(files.length, _whole_tables(files).values()), *spanned_vocab_sizes(files)]:
        return max(1, sizes[0])
    return max([own, *(token_id + 1 for table in TABLES for token_id in files.config.trained_tokens(table))])


def _trained_rows(files: AdapterFiles, table: str, vocab_size: int) -> list[_Patch]:
    has_own = table in files.token_rows and files.config.trained_tokens(table)
    if files.spec.tied_head and EMBEDDING in files.token_rows and not has_own:
        table = EMBEDDING
    token_ids, key = files.config.trained_tokens(table), files.token_rows.get(table)
    if not token_ids and key is None:
        return []
    if key is None:
        raise AdapterError(f"trainable_token_indices names tokens of {table}, but it has no rows for them")
    if not token_ids:
        raise AdapterError(f"trainable_token_indices does not say which tokens {key} is for")
    if max(token_ids) >= vocab_size or len(set(token_ids)) < len(token_ids):
        raise AdapterError(f"trainable_token_indices must be distinct, and below the vocabulary's size, {vocab_size}")
    return [(torch.tensor(token_ids), files.view(key, len(token_ids), files.spec.hidden_size))]


def _changed_rows(files: AdapterFiles, table: str, key: str, vocab_size: int, base: Base) -> _Patch:
    """PEFT saves a table whole whenever it is adapted or resized, although few of its rows may be new."""
    is_short = files.has_new_rows and files.length(key) == files.spec.vocab_size
    saved = files.view(key, files.spec.vocab_size if is_short else vocab_size, files.spec.hidden_size)
    prints = zip_longest(band_prints(saved, files.dtype), base.table_prints(table))
    is_changed = torch.tensor([own != theirs for own, theirs in prints]).repeat_interleave(BAND_ROWS)[: len(saved)]
    return is_changed.nonzero()[:, 0], saved[is_changed]


def _join(files: AdapterFiles, table: str, patches: list[_Patch]) -> TableRows:
    """A later patch goes over an earlier one."""
    token_ids = torch.cat([own for own, _ in patches]).unique()
    values = torch.empty(len(token_ids), files.spec.hidden_size, dtype=files.dtype)
    for own, rows in patches:
        values[torch.searchsorted(token_ids, own)] = files.finite(f"its {table}", rows)
    return TableRows(token_ids.numpy(), to_bits(values))


def read_tables(files: AdapterFiles, vocab_size: int, base: Base) -> dict[str, TableRows]:
    tables, whole, first_added = {}, _whole_tables(files), files.spec.vocab_size
    for table in TABLES:
        patches = [_changed_rows(files, table, whole[table], vocab_size, base)] if table in whole else []
        if files.has_new_rows:
            rows = files.view(NEW_ROWS[table], vocab_size - first_added, files.spec.hidden_size)
            patches.append((torch.arange(first_added, vocab_size), rows))
        patches += _trained_rows(files, table, vocab_size)
        if any(len(token_ids) for token_ids, _ in patches):
            tables[table] = _join(files, table, patches)
        num_added = len(tables[table].between(first_added, vocab_size).token_ids) if table in tables else 0
        if num_added < vocab_size - first_added:
            raise AdapterError(
                f"its vocabulary has {vocab_size} tokens and the model's {first_added}, but it lacks rows of {table} "
                f"for the new ones; train it with that module in modules_to_save or target_modules"
            )
    return tables
