"""Follows how much faster speculation has lately made decoding, for each size of batch."""

from collections import defaultdict

from .acceptance import MovingAverage


def _size_class(num_sequences: int) -> int:
    """The classes end at 1, 2, 4, 8 and so on."""
    return (num_sequences - 1).bit_length()


class Speedups:
    """The sizes are kept apart, since the batch changes much faster than an average could follow.

    A lone request's speed-up would otherwise make the tokens of the burst after it seem too cheap to guess.
    """

    def __init__(self) -> None:
        # Both are relative to a step without speculation. The key is the size class.
        self._tokens_per_step: defaultdict[int, MovingAverage] = defaultdict(lambda: MovingAverage(0.95, 1))
        self._time_per_step: defaultdict[int, MovingAverage] = defaultdict(lambda: MovingAverage(0.95, 1))

    def at(self, num_sequences: int) -> float:
        size = _size_class(num_sequences)
        return max(1.0, self._tokens_per_step[size].given(1) / self._time_per_step[size].given(1))

    def add(self, num_sequences: int, tokens_per_sequence: float, relative_time: float) -> None:
        size = _size_class(num_sequences)
        self._tokens_per_step[size].add(tokens_per_sequence)
        self._time_per_step[size].add(relative_time)
