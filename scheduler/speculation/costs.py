"""What steps cost on this hardware, fitted to every step that the workers have run."""

from collections.abc import Sequence
from math import cbrt, exp, log
from operator import mul

from ...core.messages import DraftBatch, DraftReply, VerifyBatch

# Standard deviations of logarithms.
_FIRST_DOUBT = 1.0  # about each coefficient, beside the others
_NOISE = 0.1  # of one measurement
_COMMON_DRIFT = 0.03  # of the machine's speed, from one step to the next
_OWN_DRIFT = 0.01
_OUTLIER = 2.5
_SETTLING_ROUNDS = 8

Size = tuple[float, ...]


class _Fit:
    """Positive coefficients, in seconds, tracked by an extended Kalman filter on their logarithms.

    It runs in every step, and at this size lists are faster than numpy.
    """

    def __init__(self, *first_guesses: float) -> None:
        self._coefficients = list(first_guesses)
        self._doubt()

    def _doubt(self) -> None:
        indices = range(len(self._coefficients))
        self._covariance = [[_FIRST_DOUBT**2 * (i == j) for j in indices] for i in indices]

    def _parts(self, size: Size) -> Sequence[float]:
        """The expected time, split between the coefficients."""
        raise NotImplementedError

    def start_from(self, samples: Sequence[tuple[Size, float]]) -> None:
        """The first guesses may be off by orders of magnitude, so the filter goes over these until it has settled."""
        size, seconds = samples[0]
        scale = seconds / sum(parts := self._parts(size))
        self._coefficients = [old * scale if part else old for old, part in zip(self._coefficients, parts, strict=True)]
        for _ in range(_SETTLING_ROUNDS):
            self._doubt()
            for size, seconds in samples:
                self.add(size, seconds)

    def add(self, size: Size, seconds: float) -> None:
        covariance, common = self._covariance, _COMMON_DRIFT**2
        for index, row in enumerate(covariance):
            if row[index] < _FIRST_DOUBT**2:
                row[index] += _OWN_DRIFT**2
        expected = sum(parts := self._parts(size))
        leverage = [sum(map(mul, row, parts)) / expected + common for row in covariance]
        error = log(seconds / expected)
        # A stall counts as a noisier measurement, so that it cannot throw the fit far off.
        variance = max(sum(map(mul, parts, leverage)) / expected + _NOISE**2, (max(0, error) / _OUTLIER) ** 2)
        for index, row in enumerate(covariance):
            gain = leverage[index] / variance
            self._coefficients[index] *= exp(gain * error)
            for column, other in enumerate(leverage):
                row[column] += common - gain * other


class TargetCost(_Fit):
    """Reading the weights overlaps with the rows' arithmetic, so a step costs about the larger of the two. Each
    sequence's keys and values are read on top of that, and a draft that computes meanwhile may slow it down.
    """

    def __init__(self) -> None:
        super().__init__(0.1, 0.01, 5e-6, 0.05)

    @property
    def contention(self) -> float:
        """The seconds that a step loses for each second in which the draft computes beside it."""
        return self._coefficients[3]

    def _parts(self, size: Size) -> Sequence[float]:
        (weights, row, cached_token, contention), (num_rows, context, overlapped_s) = self._coefficients, size
        reading, computing = weights**3, (row * num_rows) ** 3
        scale = (reading + computing) ** (-2 / 3)
        return reading * scale, computing * scale, cached_token * context, contention * overlapped_s

    def seconds(self, num_rows: float, context: float) -> float:
        return sum(self._parts((num_rows, context, 0)))

    def row_seconds(self, num_rows: int) -> float:
        """Of one more row."""
        reading, row = self._coefficients[0] ** 3, self._coefficients[1]
        return cbrt(reading + (row * (num_rows + 1)) ** 3) - cbrt(reading + (row * num_rows) ** 3)

    @staticmethod
    def size(batch: VerifyBatch, overlapped_s: float = 0.0) -> Size:
        num_rows = sum(len(item.chunk.token_ids) for item in batch.items)
        return num_rows, num_rows + sum(item.chunk.start for item in batch.items), overlapped_s


class DraftCost(_Fit):
    """A call, each pass over the weights, and each row."""

    def __init__(self) -> None:
        super().__init__(0.003, 0.005, 0.001)

    def _parts(self, size: Size) -> Sequence[float]:
        return [price * count for price, count in zip(self._coefficients, size, strict=True)]

    def seconds(self, num_calls: float = 0, num_passes: float = 0, num_rows: float = 0) -> float:
        call, one_pass, row = self._coefficients
        return call * num_calls + one_pass * num_passes + row * num_rows

    @staticmethod
    def size(batch: DraftBatch, reply: DraftReply) -> Size:
        further = [max(0, len(drafted.token_ids) - 1) for drafted in reply.drafts]  # passes after the first
        return 1, 1 + max(further), sum(len(item.chunk.token_ids) for item in batch.items) + sum(further)


class Costs:
    def __init__(self) -> None:
        self.target, self.draft = TargetCost(), DraftCost()
