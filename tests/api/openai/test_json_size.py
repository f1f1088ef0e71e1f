"""`json_excess` measures unparsed JSON exactly."""

import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from outrider.api.openai import json_size

TEXT = st.text('"\\[]{},:a\n\u2222')
VALUES = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(TEXT, inner, min_size=1, max_size=3),
)


def measure(value):
    """Returns the value's depth, and the number of values inside it."""
    if not isinstance(value, list | dict):
        return 0, 0
    depths, counts = zip(*map(measure, value.values() if isinstance(value, dict) else value), strict=True)
    return 1 + max(depths), len(value) + sum(counts)


@given(VALUES, st.booleans())
def test_depth_and_count_match_the_parsed_value_whatever_its_strings_hold(value, as_ascii):
    text = json.dumps(value, ensure_ascii=as_ascii)
    (depth, count) = measure(value)
    for max_depth, max_values, expected in (
        (depth, count, None),
        (depth - 1, count, "nests"),
        (depth, count - 1, "holds"),
    ):
        with mock.patch.multiple(json_size, MAX_JSON_DEPTH=max_depth, MAX_JSON_VALUES=max_values):
            excess = json_size.json_excess(text)
        assert (excess and excess.split()[0]) == expected
