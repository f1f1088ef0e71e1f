"""Carries rows from `preprocess`, through the engine's stage, to `postprocess`.

Between stages, each row is pickled into one binary column. Arrow would give all of a block's dicts the same keys and
their values the same types, so a row's settings would depend on the rows beside it.
"""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from ray.cloudpickle.cloudpickle import dumps

from ..core.errors import ConfigError

Row = dict[str, Any]
RowFunction = Callable[[Row], Mapping[str, Any]]

PACKED_COLUMN = "__row"
ERROR_FIELD = "__inference_error__"
MULTIMODAL_FIELDS = ("multimodal_data", "mm_processor_kwargs", "multimodal_uuids")
# As in ray.data.llm, these input fields are left out of the output.
CONSUMED_FIELDS = ("sampling_params", "tokenized_prompt", "tokenization_kwargs", *MULTIMODAL_FIELDS)
_REQUEST_FIELDS = ("messages", "prompt", "model", ERROR_FIELD, *CONSUMED_FIELDS)


def pack(row: Row) -> Row:
    return {PACKED_COLUMN: dumps(row)}  # Unlike pickle's, this `dumps` takes objects of a script's own classes.


def unpack(packed: Row) -> Row:
    row: Row = pickle.loads(packed[PACKED_COLUMN])
    return row


def _dicts_in(value: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
        value = value.values()
    elif not (isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)):
        return
    for item in value:
        if isinstance(item, dict | list | np.ndarray):
            yield from _dicts_in(item)


def _plain(value: Any, stored: Mapping[int, object]) -> Any:
    """Returns a request's field with Python's types in place of numpy's.

    A dict whose id is in `stored` comes from the dataset, where None fills the keys that only other rows have. Such a
    dict loses those keys. In a dict that `preprocess` has made, None is the user's own value and stays.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        is_stored = id(value) in stored
        return {key: _plain(item, stored) for key, item in value.items() if not (is_stored and item is None)}
    if isinstance(value, list | tuple):
        return [_plain(item, stored) for item in value]
    return value


def _checked(name: str, returned: object) -> Row:
    if not isinstance(returned, Mapping):
        raise ConfigError(f"{name} must return a dict, not {type(returned).__name__}")
    return dict(returned)


def preprocess_row(row: Row, preprocess: RowFunction | None) -> Row:
    """Adds the fields that `preprocess` returns to a row of the dataset, and packs it."""
    stored = {id(found): found for found in _dicts_in(row)}  # Holding the dicts keeps their ids from being reused.
    if preprocess is not None:
        added = _checked("preprocess", preprocess(row))
        row = row | added
    for field in row.keys() & _REQUEST_FIELDS:
        is_missing = isinstance(row[field], float) and math.isnan(row[field])  # pandas fills gaps with NaN.
        row[field] = None if is_missing else _plain(row[field], stored)
    return pack(row)


def postprocess_row(row: Row, postprocess: RowFunction | None, has_error_column: bool) -> Row:
    """Returns an answered row as the user gets it. A failed one skips `postprocess`, and so keeps all its columns."""
    if postprocess is None or row[ERROR_FIELD]:
        return row
    return _checked("postprocess", postprocess(row)) | ({ERROR_FIELD: ""} if has_error_column else {})


def postprocess_packed(packed: Row, finish: Callable[[Row], Row]) -> Row:
    return finish(unpack(packed))
