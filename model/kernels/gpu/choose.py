"""The argmax of each row of scores plus the shared noise, which noise.py defines.

That noise takes two float64 logarithms, which most cards are very slow at. So every token gets a float32 estimate of
it, and the exact noise is computed only in a row whose best tokens are too close for the estimate to tell apart.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import NO_TOKEN
from .launch import launch

_CHUNK = 2048
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NOISE_MARGIN = tl.constexpr(1e-3)  # the estimate is off by less than a tenth of this
_ROUNDING_MARGIN = tl.constexpr(2.0**-21)  # relative; it covers the rounding of two sums of a score and its noise


@triton.jit
def _scramble(words):
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _noise_words(keys, row, token_ids):
    first_key, second_key = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    return _scramble(_scramble(token_ids.to(tl.uint32) ^ first_key) ^ second_key)


@triton.jit
def _estimate_noise(words):
    uniform = (words.to(tl.float32) + 0.5) * 2.0**-32
    # Near 1, float32 loses the digits of the uniform that its logarithm needs. A series in 1 - uniform keeps them.
    rest = ((words ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3)))
    return -tl.log(tl.where(rest < 2.0**-6, series, -tl.log(uniform)))


@triton.jit
def _best(scores, token_ids, masses):
    """The highest score, the lowest id that has it, and the total mass on its scale."""
    best = tl.max(scores)
    scaled = tl.where(scores > -float("inf"), masses * tl.exp(scores - best), 0.0)
    return best, tl.min(tl.where(scores == best, token_ids, 2**31 - 1)), tl.sum(scaled)


@triton.jit
def _choose_in_chunk(scores, keys, peaks, runners_up, winners, masses, width, CHUNK: tl.constexpr):
    row, token_ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    own = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
    if tl.load(keys + 2 * row) >= 0:
        own += _estimate_noise(_noise_words(keys, row, token_ids))
    own = tl.where(own == own, own, float("inf"))  # a NaN spoils the row
    best, winner, mass = _best(own, token_ids, 1.0)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + at, best)
    tl.store(runners_up + at, tl.max(tl.where(token_ids == winner, -float("inf"), own)))
    tl.store(winners + at, winner)
    tl.store(masses + at, mass)


@triton.jit
def _choose_exactly(scores, keys, peaks, row, width, num_chunks, threshold, CHUNK: tl.constexpr):
    """The winner under the exact noise, among the chunks whose estimated peak reaches the threshold."""
    best, winner = tl.full((), -float("inf"), tl.float32), tl.full((), 0, tl.int32)
    for chunk in range(num_chunks):
        if tl.load(peaks + row * num_chunks + chunk) >= threshold:
            token_ids = chunk * CHUNK + tl.arange(0, CHUNK)
            uniform = (_noise_words(keys, row, token_ids).to(tl.float64) + 0.5) * 2.0**-32
            own = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
            peak, token_id, _ = _best(own + (-tl.log(-tl.log(uniform))).to(tl.float32), token_ids, 1.0)
            winner = tl.where(peak > best, token_id, winner)
            best = tl.maximum(peak, best)
    return winner


@triton.jit
def _choose_chunk(
    scores, keys, peaks, runners_up, winners, masses, token_ids, chances, width, num_chunks,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, is_chunk = row * num_chunks + chunks, chunks < num_chunks
    firsts, seconds = tl.load(peaks + at, is_chunk, -float("inf")), tl.load(runners_up + at, is_chunk, -float("inf"))
    best, winner, mass = _best(firsts, tl.load(winners + at, is_chunk, 0), tl.load(masses + at, is_chunk, 0.0))
    is_finite = tl.abs(best) < float("inf")
    threshold = best - (_NOISE_MARGIN + tl.abs(best) * _ROUNDING_MARGIN)
    num_close = tl.sum((firsts >= threshold).to(tl.int32) + (seconds >= threshold).to(tl.int32))
    if is_finite & (num_close > 1) & (tl.load(keys + 2 * row) >= 0):
        winner = _choose_exactly(scores, keys, peaks, row, width, num_chunks, threshold, CHUNK)
    tl.store(token_ids + row, tl.where(is_finite, winner, _NO_TOKEN))
    tl.store(chances + row, 1 / mass)


def argmax(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    num_rows, width = scores.shape
    grid = (num_rows, triton.cdiv(width, _CHUNK))
    peaks, runners_up, masses = (scores.new_empty(grid) for _ in range(3))
    found = (peaks, runners_up, scores.new_empty(grid, dtype=torch.int32), masses)
    token_ids, chances = keys.new_empty(num_rows), scores.new_empty(num_rows)
    launch(_choose_in_chunk, grid, scores, keys, *found, width, CHUNK=_CHUNK, num_warps=8)
    launch(
        _choose_chunk, (num_rows,), scores, keys, *found, token_ids, chances, width, grid[1],
        CHUNK=_CHUNK, BLOCK=triton.next_power_of_2(grid[1]), num_warps=8,
    )  # fmt: skip
    return token_ids, chances
