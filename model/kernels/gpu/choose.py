"""These kernels sample a token for each row: the argmax of its scores plus the Gumbel noise that noise.py defines.

The exact noise takes two float64 logarithms, which are very slow on most cards. So every token gets a float32 estimate,
and the exact noise is computed only in a row whose best tokens are too close for the estimate to tell apart.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import NO_TOKEN
from .launch import launch

_CHUNK = 2048
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_NOISE_MARGIN = tl.constexpr(1e-3)  # The noise's estimate is off by less than a tenth of this margin.
# This relative margin covers the rounding of two sums of a score and its noise.
_ROUNDING_MARGIN = tl.constexpr(2.0**-21)


@triton.jit
def _mix32(words):
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _noise_words(keys, row, token_ids):
    first_key, second_key = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    return _mix32(_mix32(token_ids.to(tl.uint32) ^ first_key) ^ second_key)


@triton.jit
def _estimate_noise(words):
    uniform = (words.to(tl.float32) + 0.5) * 2.0**-32
    # Near 1, float32 loses the digits of the uniform that its logarithm needs. A series in 1 - uniform keeps them.
    complement = ((words ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = complement * (1 + complement * (1 / 2 + complement * (1 / 3)))
    return -tl.log(tl.where(complement < 2.0**-6, series, -tl.log(uniform)))


@triton.jit
def _exact_noise(words):
    return (-tl.log(-tl.log((words.to(tl.float64) + 0.5) * 2.0**-32))).to(tl.float32)


@triton.jit
def _reduce(scores, token_ids, exp_sums):
    """Returns the highest score, the lowest id that has it, and the sum of exponentials relative to that score."""
    best = tl.max(scores)
    scaled = tl.where(scores > -float("inf"), exp_sums * tl.exp(scores - best), 0.0)
    return best, tl.min(tl.where(scores == best, token_ids, 2**31 - 1)), tl.sum(scaled)


@triton.jit(do_not_specialize=["first_id"])
def _chunk_argmax_kernel(scores, keys, maxima, runners_up, winners, exp_sums, first_id, width, CHUNK: tl.constexpr):
    """Reduces one chunk of a row's vocabulary under the estimated noise. The grid is (rows, chunks)."""
    row = tl.program_id(0).to(tl.int64)
    token_ids = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
    if tl.load(keys + 2 * row) >= 0:
        values += _estimate_noise(_noise_words(keys, row, first_id + token_ids))
    values = tl.where(values == values, values, float("inf"))  # A NaN makes the row's result NO_TOKEN.
    best, winner, exp_sum = _reduce(values, token_ids, 1.0)
    index = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(maxima + index, best)
    tl.store(runners_up + index, tl.max(tl.where(token_ids == winner, -float("inf"), values)))
    tl.store(winners + index, winner)
    tl.store(exp_sums + index, exp_sum)


@triton.jit
def _exact_argmax(scores, keys, maxima, row, first_id, width, num_chunks, threshold, CHUNK: tl.constexpr):
    """Returns the winner under the exact noise, among the chunks whose estimated maximum reaches the threshold."""
    best = tl.full((), -float("inf"), tl.float32)
    winner = tl.full((), 0, tl.int32)
    for chunk in range(num_chunks):
        if tl.load(maxima + row * num_chunks + chunk) >= threshold:
            token_ids = chunk * CHUNK + tl.arange(0, CHUNK)
            noise = _exact_noise(_noise_words(keys, row, first_id + token_ids))
            values = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
            chunk_best, token_id, _ = _reduce(values + noise, token_ids, 1.0)
            winner = tl.where(chunk_best > best, token_id, winner)
            best = tl.maximum(chunk_best, best)
    return winner


@triton.jit(do_not_specialize=["first_id"])
def _merge_chunks_kernel(
    scores, keys, maxima, runners_up, winners, exp_sums, token_ids, probabilities, best_scores, first_id, width,
    num_chunks, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merges a row's chunks into its token and probability, and settles a near tie exactly. The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, BLOCK)
    index = row * num_chunks + chunks
    is_chunk = chunks < num_chunks
    firsts = tl.load(maxima + index, is_chunk, -float("inf"))
    seconds = tl.load(runners_up + index, is_chunk, -float("inf"))
    best, winner, exp_sum = _reduce(
        firsts, tl.load(winners + index, is_chunk, 0), tl.load(exp_sums + index, is_chunk, 0.0)
    )
    is_finite = tl.abs(best) < float("inf")
    threshold = best - (_NOISE_MARGIN + tl.abs(best) * _ROUNDING_MARGIN)
    num_close = tl.sum((firsts >= threshold).to(tl.int32) + (seconds >= threshold).to(tl.int32))
    if is_finite & (tl.load(keys + 2 * row) >= 0):
        if num_close > 1:
            winner = _exact_argmax(scores, keys, maxima, row, first_id, width, num_chunks, threshold, CHUNK)
        # Ranks compare their winners' scores, so these get the exact noise.
        best = tl.load(scores + row * width + winner) + _exact_noise(_noise_words(keys, row, first_id + winner))
    tl.store(token_ids + row, tl.where(is_finite, first_id + winner, _NO_TOKEN))
    tl.store(best_scores + row, best)
    tl.store(probabilities + row, 1 / exp_sum)


def shard_argmax(scores: Tensor, keys: Tensor, first_id: int) -> tuple[Tensor, Tensor, Tensor]:
    num_rows, width = scores.shape
    grid = (num_rows, triton.cdiv(width, _CHUNK))
    maxima, runners_up, exp_sums = (scores.new_empty(grid) for _ in range(3))
    per_chunk = (maxima, runners_up, scores.new_empty(grid, dtype=torch.int32), exp_sums)
    results = (keys.new_empty(num_rows), scores.new_empty(num_rows), scores.new_empty(num_rows))
    launch(_chunk_argmax_kernel, grid, scores, keys, *per_chunk, first_id, width, CHUNK=_CHUNK, num_warps=8)
    launch(
        _merge_chunks_kernel, (num_rows,), scores, keys, *per_chunk, *results, first_id, width, grid[1],
        CHUNK=_CHUNK, BLOCK=triton.next_power_of_2(grid[1]), num_warps=8,
    )  # fmt: skip
    return results
