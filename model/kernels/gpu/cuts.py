"""These kernels drop tokens from rows of scores: by a bit mask, or by min-p, top-k and top-p, without sorting.

A radix search finds a row's threshold. Its first digit is a bucket of the distance from the row's peak, for which all
of the row's programs fill one histogram. The few tokens that remain are then copied out, and one program finds the
other digits. Atomics add only integers, so their order changes no result. A row without cuts ends its programs at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ..operands import UNIT_WEIGHT
from .launch import launch

_CHUNK = tl.constexpr(4096)  # A program takes this many tokens of a row.
_BUCKETS = tl.constexpr(2048)
_SEARCH_BLOCK = tl.constexpr(256)
_UNIT_WEIGHT = tl.constexpr(UNIT_WEIGHT)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _precise_exp(x):
    """Returns the exponential as torch computes it on a GPU. Triton's own is less exact."""
    if _IS_INTERPRETED:  # noqa: SIM108 (the interpreter has no libdevice)
        y = tl.exp(x.to(tl.float64)).to(tl.float32)
    else:
        y = libdevice.exp(x)
    return y


@triton.jit
def _weights_of(values, peak):
    return (_precise_exp(values - peak) * _UNIT_WEIGHT).to(tl.int64)


@triton.jit
def _buckets_of(values, peak):
    """Returns buckets that count up from the peak's, with 128 of them for each doubling of 1 + the distance."""
    bits = (peak - values + 1.0).to(tl.int32, bitcast=True)
    return tl.minimum((bits - 0x3F800000) >> 16, _BUCKETS - 1)


@triton.jit
def _load_cuts(settings, row, width):
    """Returns min-p, top-k and top-p. A top-k that drops nothing is not positive."""
    top_k = tl.load(settings + 4 * row + 2)
    min_p = tl.load(settings + 4 * row + 1).to(tl.float32)
    return min_p, tl.where(top_k < width, top_k, -top_k), tl.load(settings + 4 * row + 3)


@triton.jit
def _load_peak(maxima, row, num_chunks, BLOCK: tl.constexpr):
    chunks = tl.arange(0, BLOCK)
    return tl.max(tl.load(maxima + row * num_chunks + chunks, chunks < num_chunks, -float("inf")))


@triton.jit
def _find_bucket(histograms, row, top_k, top_p):
    """Returns the bucket that holds the threshold, the sum of the buckets before it, and the sum that the cut needs."""
    amounts = tl.load(histograms + row * _BUCKETS + tl.arange(0, _BUCKETS))
    needed = tl.where(top_k > 0, top_k, top_p * tl.sum(amounts).to(tl.float64))
    is_short = tl.cumsum(amounts, 0).to(tl.float64) < needed
    return tl.sum(is_short.to(tl.int32)), tl.sum(tl.where(is_short, amounts, 0)), needed


@triton.jit
def _score_of(keys):
    """Returns the float32 values of int64 keys, which order as those values do."""
    bits = keys.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _radix_search(candidates, count, peak, above, needed, BY_WEIGHT: tl.constexpr):
    """Returns the highest score at which `above` and the candidates' number or weight reach `needed`."""
    digits = tl.arange(0, 16).to(tl.int64)
    key = tl.full((), -(2**31), tl.int64)
    for step in range(8):
        shift = 28 - 4 * step
        pivots = _score_of(key + (digits << shift))
        sums = tl.zeros((16, _SEARCH_BLOCK), tl.int64)
        for start in range(0, count, _SEARCH_BLOCK):
            index = start + tl.arange(0, _SEARCH_BLOCK)
            values = tl.load(candidates + index, index < count, -float("inf"))
            amounts = _weights_of(values, peak) if BY_WEIGHT else (index < count).to(tl.int64)
            sums += tl.where(values[None, :] >= pivots[:, None], amounts[None, :], 0)
        is_enough = (above + tl.sum(sums, 1)).to(tl.float64) >= needed
        key += tl.max(tl.where(is_enough, digits, 0)) << shift
    return _score_of(key)


@triton.jit
def _temperature_kernel(scores, settings, maxima, histograms, counts, width):
    """Divides by the temperature, stores the chunk's maximum, and clears the row's sums. The grid is (rows, chunks)."""
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    temperature = tl.load(settings + 4 * row).to(tl.float32)
    min_p, top_k, top_p = _load_cuts(settings, row, width)
    has_cuts = (min_p > 0) | (top_k > 0) | (top_p < 1)
    if has_cuts | (temperature != 1):
        token_ids = chunk * _CHUNK + tl.arange(0, _CHUNK)
        values = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
        values = tl.div_rn(values, temperature)
        tl.store(scores + row * width + token_ids, values, token_ids < width)
        # A NaN makes the peak infinite, so that the row is not cut.
        tl.store(maxima + row * tl.num_programs(1) + chunk, tl.max(tl.where(values == values, values, float("inf"))))
    if has_cuts & (chunk == 0):
        tl.store(histograms + row * _BUCKETS + tl.arange(0, _BUCKETS), tl.zeros((_BUCKETS,), tl.int64))
        tl.store(counts + row, 0)


@triton.jit
def _histogram_kernel(scores, settings, maxima, histograms, width, BLOCK: tl.constexpr):
    """Applies min-p, and adds up tokens by bucket: their number with top-k, or else their weights for top-p."""
    row = tl.program_id(0).to(tl.int64)
    min_p, top_k, top_p = _load_cuts(settings, row, width)
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        peak = _load_peak(maxima, row, tl.num_programs(1), BLOCK)
        if tl.abs(peak) < float("inf"):
            token_ids = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
            values = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
            if min_p > 0:
                values = tl.where(_precise_exp(values - peak) < min_p, -float("inf"), values)
                tl.store(scores + row * width + token_ids, values, token_ids < width)
            histogram = histograms + row * _BUCKETS
            if top_k > 0:
                ones = tl.full((_CHUNK,), 1, tl.int64)
                tl.atomic_add(histogram + _buckets_of(values, peak), ones, values > -float("inf"), sem="relaxed")
            elif top_p < 1:
                # Even a whole row of tail tokens would weigh only half of what top-p drops. So their buckets do not
                # matter, and they share one atomic, on the last.
                is_tail = peak - values > tl.log(2.0 * width / (1 - top_p).to(tl.float32))
                weights = _weights_of(values, peak)
                tl.atomic_add(histogram + _buckets_of(values, peak), weights, ~is_tail, sem="relaxed")
                tl.atomic_add(histogram + (_BUCKETS - 1), tl.sum(tl.where(is_tail, weights, 0)), sem="relaxed")


@triton.jit
def _candidates_kernel(scores, settings, maxima, histograms, counts, candidates, width, BLOCK: tl.constexpr):
    """Copies out the scores in the threshold's bucket, in any order. With top-k, those above it come too, for top-p."""
    row = tl.program_id(0).to(tl.int64)
    _, top_k, top_p = _load_cuts(settings, row, width)
    if (top_k > 0) | (top_p < 1):
        peak = _load_peak(maxima, row, tl.num_programs(1), BLOCK)
        if tl.abs(peak) < float("inf"):
            bucket, _above, _needed = _find_bucket(histograms, row, top_k, top_p)
            token_ids = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
            values = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
            buckets = _buckets_of(values, peak)
            is_candidate = (buckets <= bucket) & (buckets >= tl.where(top_k > 0, 0, bucket)) & (values > -float("inf"))
            count = tl.sum(is_candidate.to(tl.int32))
            if count > 0:
                start = tl.atomic_add(counts + row, count, sem="relaxed")
                places = start + tl.cumsum(is_candidate.to(tl.int32), 0) - 1
                tl.store(candidates + row * width + places, values, is_candidate)


@triton.jit
def _threshold_kernel(settings, maxima, histograms, counts, candidates, floors, width, num_chunks, BLOCK: tl.constexpr):
    """Stores the lowest score that top-k and top-p keep, or -inf. The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    _, top_k, top_p = _load_cuts(settings, row, width)
    floor = tl.full((), -float("inf"), tl.float32)
    if (top_k > 0) | (top_p < 1):
        peak = _load_peak(maxima, row, num_chunks, BLOCK)
        if tl.abs(peak) < float("inf"):
            own = candidates + row * width
            count = tl.load(counts + row)
            _bucket, above, needed = _find_bucket(histograms, row, top_k, top_p)
            if top_k > 0:
                above = tl.zeros((), tl.int64)
                if count >= top_k:
                    floor = _radix_search(own, count, peak, above, top_k, False)
                totals = tl.zeros((_SEARCH_BLOCK,), tl.int64)
                for start in range(0, count, _SEARCH_BLOCK):
                    index = start + tl.arange(0, _SEARCH_BLOCK)
                    values = tl.load(own + index, index < count, -float("inf"))
                    totals += tl.where(values >= floor, _weights_of(values, peak), 0)
                needed = top_p * tl.sum(totals).to(tl.float64)
            if top_p < 1:
                floor = _radix_search(own, count, peak, above, needed, True)
    tl.store(floors + row, floor)


@triton.jit
def _cut_kernel(scores, floors, width):
    """Sets the scores below the row's floor to -inf. The grid is (rows, chunks)."""
    row = tl.program_id(0).to(tl.int64)
    floor = tl.load(floors + row)
    if floor > -float("inf"):
        token_ids = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
        values = tl.load(scores + row * width + token_ids, token_ids < width)
        tl.store(scores + row * width + token_ids, tl.where(values < floor, -float("inf"), values), token_ids < width)


@triton.jit(do_not_specialize=["width"])  # The probe's variant then serves every vocabulary.
def _mask_kernel(scores, rows, masks, width):
    """Sets the scores whose bit is clear to -inf. The grid is (listed rows, chunks)."""
    index = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    octets = tl.load(masks + index * tl.cdiv(width, 8) + (token_ids >> 3), token_ids < width, 0).to(tl.int32)
    is_banned = (((octets >> (token_ids & 7)) & 1) == 0) & (token_ids < width)
    tl.store(scores + tl.load(rows + index) * width + token_ids, -float("inf"), is_banned)


def mask_tokens(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    width = scores.shape[1]
    launch(_mask_kernel, (len(rows), triton.cdiv(width, _CHUNK.value)), scores, rows, masks, width, num_warps=8)


def scale_and_cut(scores: Tensor, settings: Tensor, with_cuts: bool) -> None:
    num_rows, width = scores.shape
    grid = (num_rows, triton.cdiv(width, _CHUNK.value))
    maxima = scores.new_empty(grid)
    histograms = scores.new_empty(num_rows, _BUCKETS.value, dtype=torch.int64)
    counts = scores.new_empty(num_rows, dtype=torch.int32)
    launch(_temperature_kernel, grid, scores, settings, maxima, histograms, counts, width, num_warps=8)
    if not with_cuts:
        return
    candidates = torch.empty_like(scores)  # Every token is a candidate in a row whose scores are nearly equal.
    floors = scores.new_empty(num_rows)
    options = {"BLOCK": triton.next_power_of_2(grid[1]), "num_warps": 8}
    launch(_histogram_kernel, grid, scores, settings, maxima, histograms, width, **options)
    launch(_candidates_kernel, grid, scores, settings, maxima, histograms, counts, candidates, width, **options)
    # Without maxnreg, ptxas spills here on sm_89 to fit more programs, of which this launch has few.
    launch(
        _threshold_kernel, (num_rows,), settings, maxima, histograms, counts, candidates, floors, width, grid[1],
        **options, maxnreg=255,
    )  # fmt: skip
    launch(_cut_kernel, grid, scores, floors, width, num_warps=8)
