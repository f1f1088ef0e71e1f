"""Predicts what a call to each worker costs on this hardware, from every call that it has run."""

from collections.abc import Iterable, Sequence
from math import cbrt, exp, log
from operator import mul

from ...core.cache_layout import CacheLayout
from ...core.messages import DraftBatch, DraftReply, VerifyBatch
from .acceptance import MovingAverage

# These four are standard deviations of logarithms.
_PRIOR = 1.0  # Each coefficient is this uncertain at first, relative to the others.
_NOISE = 0.1  # One measurement is this far off.
_COMMON_DRIFT = 0.03  # The machine's speed moves this much from one step to the next.
_OWN_DRIFT = 0.01  # Each coefficient moves this much on its own.
_OUTLIER = 2.5  # A call that is slower by more standard deviations than this is taken for a stall.
_SETTLING_ROUNDS = 8
# Only in a batch of up to this many sequences are rows cheap enough for a draft model to read hints beside its guesses.
MAX_HINTED = 4

Size = tuple[float, ...]  # These are the counts that a call's time depends on. Each fit has its own.


class _Fit:
    """Positive coefficients, in seconds, tracked by an extended Kalman filter on their logarithms.

    It runs in every step, and at this size lists are faster than numpy.
    """

    def __init__(self, *first_guesses: float) -> None:
        self._coefficients = list(first_guesses)
        self._reset_covariance()

    def _reset_covariance(self) -> None:
        indices = range(len(self._coefficients))
        self._covariance = [[_PRIOR**2 * (i == j) for j in indices] for i in indices]

    def _parts(self, size: Size) -> Sequence[float]:
        """Returns the expected time, split between the coefficients."""
        raise NotImplementedError

    def start_from(self, samples: Sequence[tuple[Size, float]]) -> None:
        """Fits the first measurements. It goes over them repeatedly, as the first guesses may be far off."""
        size, seconds = samples[0]
        scale = seconds / sum(parts := self._parts(size))
        self._coefficients = [old * scale if part else old for old, part in zip(self._coefficients, parts, strict=True)]
        for _ in range(_SETTLING_ROUNDS):
            self._reset_covariance()
            for size, seconds in samples:
                self.add(size, seconds)

    def add(self, size: Size, seconds: float) -> None:
        """Updates the fit with one measured call."""
        covariance = self._covariance
        common = _COMMON_DRIFT**2
        for index, row in enumerate(covariance):
            if row[index] < _PRIOR**2:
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
    """The time of a target step, as a smoothed roofline.

    Reading the weights overlaps with the rows' arithmetic, so a step costs about the larger of the two. Part of a
    row's time is never hidden, such as its attention and sampling. Each sequence's caches are read on top of that, and
    a draft that computes meanwhile may slow it down.
    """

    def __init__(self) -> None:
        super().__init__(0.1, 0.009, 5e-6, 0.05, 0.001)
        self.layout = CacheLayout()  # Calibration sets this to the target's.

    def context(self, lengths: Iterable[int]) -> float:
        """Returns how many cached tokens a step reads for sequences of these lengths. A state counts by its size."""
        return sum(map(self.layout.traffic, lengths) if self.layout.is_hybrid else lengths)

    @property
    def contention(self) -> float:
        """The seconds that a step loses for each second in which the draft computes at the same time."""
        return self._coefficients[3]

    def _parts(self, size: Size) -> Sequence[float]:
        weights, row, cached_token, contention, exposed_row = self._coefficients
        num_rows, context, overlapped_s = size
        reading, computing = weights**3, (row * num_rows) ** 3
        scale = (reading + computing) ** (-2 / 3)
        added = (cached_token * context, contention * overlapped_s, exposed_row * num_rows)
        return reading * scale, computing * scale, *added

    def seconds(self, num_rows: float, context: float) -> float:
        return sum(self._parts((num_rows, context, 0)))

    def row_seconds(self, num_rows: int) -> float:
        """Returns the cost of one more row in a step that has this many."""
        weights, row, *_, exposed_row = self._coefficients
        reading = weights**3
        return cbrt(reading + (row * (num_rows + 1)) ** 3) - cbrt(reading + (row * num_rows) ** 3) + exposed_row

    def size(self, batch: VerifyBatch, overlapped_s: float = 0.0) -> Size:
        num_rows = sum(len(item.chunk.token_ids) + len(item.siblings) for item in batch.items)
        context = self.context(item.chunk.start + len(item.chunk.token_ids) for item in batch.items)
        return num_rows, context, overlapped_s


class DraftCost(_Fit):
    """The time of a draft call: a fixed part, a part for each pass over the weights, and a part for each row.

    All drafts have one shape, and so one set of prices. Each draft in a call makes its own passes.
    """

    def __init__(self, *further_prices: float) -> None:
        super().__init__(0.003, 0.005, 0.001, *further_prices)
        self.tokens_per_pass = 1  # Calibration sets this from the drafter's traits.
        self._hinted_share = MovingAverage(0.98, 4)  # With hints, a call makes this share of its passes.

    def _parts(self, size: Size) -> Sequence[float]:
        return [price * count for price, count in zip(self._coefficients, size, strict=True)]

    def seconds(self, num_calls: float = 0, num_passes: float = 0, num_rows: float = 0) -> float:
        call, one_pass, row, *_ = self._coefficients
        return call * num_calls + one_pass * num_passes + row * num_rows

    @property
    def guess_seconds(self) -> float:
        """The cost of each guessed token, apart from the passes."""
        return self.seconds(num_rows=1)

    @property
    def block_seconds(self) -> float:
        """The cost of guessing for one more sequence, however many tokens that gets."""
        return 0.0

    def passes(self, num_tokens: int) -> int:
        """Returns how many passes guess that many tokens for a sequence."""
        return -(-num_tokens // self.tokens_per_pass)

    def size(self, batch: DraftBatch, reply: DraftReply) -> Size:
        lengths = [max(1, len(output.token_ids)) for output in reply.drafts]
        num_rows = sum(len(item.chunk.token_ids) for item in batch.items) + sum(lengths) - len(lengths)
        longest = (max(lengths[index] for index in indices) for indices in batch.indices_by_draft().values())
        return 1, sum(map(self.passes, longest)) - reply.num_spared_passes, num_rows

    def add_call(self, batch: DraftBatch, reply: DraftReply, seconds: float) -> None:
        size = self.size(batch, reply)
        self.add(size, seconds)
        if any(item.recent_ids for item in batch.items):
            self._hinted_share.add(size[1] / (size[1] + reply.num_spared_passes))

    def pass_share(self, num_sequences: int) -> float:
        """Returns the share of the passes that hints should leave in a batch of this size."""
        return self._hinted_share.given(1.0) if num_sequences <= MAX_HINTED else 1.0


class BlockDraftCost(DraftCost):
    """The time of a block drafter's call. A row that it only reads is cheap, and a block costs the same for any k."""

    def __init__(self) -> None:
        super().__init__(0.005)

    @property
    def guess_seconds(self) -> float:
        return 0.0

    @property
    def block_seconds(self) -> float:
        return self.seconds(num_rows=1) + self._coefficients[-1]

    def size(self, batch: DraftBatch, reply: DraftReply) -> Size:
        draft_ids = [item.draft_id for item in batch.items if item.max_tokens]
        return 1, len(set(draft_ids)), sum(len(item.chunk.token_ids) for item in batch.items), len(draft_ids)


class CostModel:
    def __init__(self) -> None:
        self.target = TargetCost()
        self.draft = DraftCost()
