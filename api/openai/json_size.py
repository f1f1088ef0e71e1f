"""Measures JSON without parsing it. Parsed, a few megabytes of brackets would take a hundred times the memory."""

import numpy as np

from ...core.limits import MAX_JSON_DEPTH, MAX_JSON_VALUES

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def json_excess(text: str) -> str | None:
    """Describes the limit that the text exceeds, or returns None. Invalid JSON is left for the parser to refuse."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    changes = _DEPTH_CHANGE[marks[~(is_quote | np.logical_xor.accumulate(is_quote))]]
    # A comma or an opening bracket stands before every inner value.
    if (count := np.count_nonzero(changes >= 0)) > MAX_JSON_VALUES:
        return f"holds {count} JSON values; the limit is {MAX_JSON_VALUES}"
    if (depth := changes.cumsum(dtype=np.int32).max(initial=0)) > MAX_JSON_DEPTH:
        return f"nests JSON {depth} levels deep; the limit is {MAX_JSON_DEPTH}"
    return None
