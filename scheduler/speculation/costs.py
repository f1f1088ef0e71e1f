"""What steps cost on this hardware, fitted to every step that the workers have run."""

from collections.abc import Sequence
from math import log

import numpy as np

# Standard deviations of logarithms.
_FIRST_DOUBT = 1.0  # about each coefficient, beside the others
_NOISE = 0.1  # of one measurement
_COMMON_DRIFT = 0.03  # of the machine's speed, from one step to the next
_OWN_DRIFT = 0.01
_OUTLIER = 2.5


class _Fit:
    """Positive coefficients, in seconds, tracked by an extended Kalman filter on their logarithms."""

    def __init__(self, *proportions: float) -> None:
        self.coefficients = list(proportions)
        self.is_measured = False
        self._covariance = np.eye(len(proportions)) * _FIRST_DOUBT**2

    def observe(self, parts: Sequence[float], seconds: float) -> None:
        """`parts` splits the expected time between the coefficients."""
        if not self.is_measured:  # the first measurement sets the unit
            self.coefficients = [value * seconds / sum(parts) for value in self.coefficients]
            self.is_measured = True
            return
        own_drift = _OWN_DRIFT**2 * (self._covariance.diagonal() < _FIRST_DOUBT**2)
        covariance = self._covariance + _COMMON_DRIFT**2 + np.diag(own_drift)
        shares = np.array(parts) / sum(parts)
        leverage, error = covariance @ shares, log(seconds / sum(parts))
        # A stall counts as a noisier measurement, so that it cannot throw the fit far off.
        variance = max(shares @ leverage + _NOISE**2, (error / _OUTLIER) ** 2)
        self.coefficients = (self.coefficients * np.exp(leverage * error / variance)).tolist()
        self._covariance = covariance - np.outer(leverage, leverage) / variance


class TargetCost(_Fit):
    """Reading the weights overlaps with the rows' arithmetic, so a step costs about the larger of the two. Each
    sequence's keys and values are read on top of that.
    """

    def __init__(self) -> None:
        super().__init__(7, 1, 0.0004)

    def _parts(self, num_rows: int, context: int) -> tuple[float, float, float]:
        weights, row, cached_token = self.coefficients
        reading, computing = weights**3, (row * num_rows) ** 3
        scale = (reading + computing) ** (-2 / 3)
        return reading * scale, computing * scale, cached_token * context

    def seconds(self, num_rows: int, context: int) -> float:
        return sum(self._parts(num_rows, context))

    def add(self, num_rows: int, context: int, seconds: float) -> None:
        self.observe(self._parts(num_rows, context), seconds)


class DraftCost(_Fit):
    """A call, each pass over the weights, and each row."""

    def __init__(self) -> None:
        super().__init__(2, 3, 1)

    def _parts(self, num_calls: float, num_passes: float, num_rows: float) -> tuple[float, float, float]:
        call, one_pass, row = self.coefficients
        return call * num_calls, one_pass * num_passes, row * num_rows

    def seconds(self, num_calls: float = 0, num_passes: float = 0, num_rows: float = 0) -> float:
        """Nothing until it has been measured, so that it gets its turn."""
        return sum(self._parts(num_calls, num_passes, num_rows)) if self.is_measured else 0.0

    def add(self, num_passes: int, num_rows: int, seconds: float) -> None:
        self.observe(self._parts(1, num_passes, num_rows), seconds)


class Costs:
    def __init__(self) -> None:
        self.target, self.draft = TargetCost(), DraftCost()
