import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from outrider.api.openai import json_size

TEXT = st.text('"\\[]{},:a\n\u2222')
VALUES = st.recursive(TEXT | st.integers(), lambda v: st.lists(v, min_size=1) | st.dictionaries(TEXT, v, min_size=1))


def measure(value):
    """Its depth, and how many values it holds."""
    if not isinstance(value, list | dict):
        return 0, 0
    depths, counts = zip(*map(measure, value.values() if isinstance(value, dict) else value), strict=True)
    return 1 + max(depths), len(value) + sum(counts)


@given(VALUES, st.booleans())
def test_the_measures_are_the_parsed_values_whatever_its_strings_hold(value, as_ascii):
    text, (depth, count) = json.dumps(value, ensure_ascii=as_ascii), measure(value)
    for most_depth, most_values, said in (
        (depth, count, None),
        (depth - 1, count, "nests"),
        (depth, count - 1, "holds"),
    ):
        with mock.patch.multiple(json_size, MAX_JSON_DEPTH=most_depth, MAX_JSON_VALUES=most_values):
            excess = json_size.json_excess(text)
        assert (excess and excess.split()[0]) == said
