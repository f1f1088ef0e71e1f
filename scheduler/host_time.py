"""Estimates for how long the target waits for the host between two steps, unless the second is sent ahead."""

_FIXED_SEQUENCES = 16  # The part of the time that does not grow with the batch is about that of this many sequences.
_SERIAL_WEIGHT = 0.2
# A step that ran ahead had no proposals, and so shows only a part of what a serial one would cost. It still counts a
# little, so that the serial order gets another try now and then.
_AHEAD_WEIGHT = 0.005
_STALL = 3  # A step that took more than this many times the estimate counts as if it had taken that.


class HostTime:
    """A moving average over the decoding steps, scaled to the size of the batch."""

    def __init__(self) -> None:
        self._sequence_s = 0.0
        self._num_steps = 0

    def add(self, seconds: float, num_sequences: int, is_ahead: bool) -> None:
        self._num_steps += 1
        sequence_s = seconds / (_FIXED_SEQUENCES + num_sequences)
        if self._sequence_s:
            sequence_s = min(sequence_s, _STALL * self._sequence_s)
        weight = max(1 / self._num_steps, _AHEAD_WEIGHT if is_ahead else _SERIAL_WEIGHT)
        self._sequence_s += weight * (sequence_s - self._sequence_s)

    def seconds(self, num_sequences: int) -> float:
        return self._sequence_s * (_FIXED_SEQUENCES + num_sequences)
