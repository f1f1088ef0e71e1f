from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.scheduler.speculation.candidate import as_text
from outrider.scheduler.speculation.lookup import ngram


def look_up(text, shortest, longest, count):
    return tuple(candidate.token_id for candidate in islice(ngram.look_up(as_text(text), shortest, longest), count))


def plain_search(text, shortest, longest, count):
    for length in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                extended = list(text)
                for offset in range(count):
                    extended.append(extended[end + offset])
                return tuple(extended[len(text) :])
    return ()


@settings(max_examples=500)
@given(
    # Python stores these characters in different widths, and one is a surrogate.
    text=st.lists(st.sampled_from([0, 256, 0xD800, 65536]), min_size=1, max_size=30),
    shortest=st.integers(1, 4),
    extra=st.integers(0, 4),
    count=st.integers(1, 128),
)
def test_lookup_equals_a_plain_search(text, shortest, extra, count):
    assert look_up(text, shortest, shortest + extra, count) == plain_search(text, shortest, shortest + extra, count)


def test_the_longest_suffix_beats_the_latest():
    assert look_up([1, 2, 3, 7, 8, 9, 3, 5, 1, 2, 3], 1, 3, 2) == (7, 8)
