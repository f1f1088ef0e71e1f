"""The argmax of each row of scores plus the shared noise, which noise.py defines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import NO_TOKEN
from .launch import launch

_CHUNK = 2048
_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit
def _scramble(words):
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _best(scores, token_ids, masses):
    """The highest score, the lowest id that has it, and the total mass on its scale."""
    best = tl.max(scores)
    scaled = tl.where(scores > -float("inf"), masses * tl.exp(scores - best), 0.0)
    return best, tl.min(tl.where(scores == best, token_ids, 2**31 - 1)), tl.sum(scaled)


@triton.jit
def _choose_in_chunk(scores, keys, peaks, winners, masses, width, CHUNK: tl.constexpr):
    row, token_ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    own = tl.load(scores + row * width + token_ids, token_ids < width, -float("inf"))
    first_key = tl.load(keys + 2 * row)
    if first_key >= 0:
        second_key = tl.load(keys + 2 * row + 1)
        words = _scramble(_scramble(token_ids.to(tl.uint32) ^ first_key.to(tl.uint32)) ^ second_key.to(tl.uint32))
        own += (-tl.log(-tl.log((words.to(tl.float64) + 0.5) * 2.0**-32))).to(tl.float32)
    best, winner, mass = _best(tl.where(own == own, own, float("inf")), token_ids, 1.0)  # a NaN spoils the row
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + at, best)
    tl.store(winners + at, winner)
    tl.store(masses + at, mass)


@triton.jit
def _choose_chunk(peaks, winners, masses, token_ids, chances, num_chunks, BLOCK: tl.constexpr):
    row, chunks = tl.program_id(0), tl.arange(0, BLOCK)
    at, is_chunk = row * num_chunks + chunks, chunks < num_chunks
    scores = tl.load(peaks + at, is_chunk, -float("inf"))
    best, winner, mass = _best(scores, tl.load(winners + at, is_chunk, 0), tl.load(masses + at, is_chunk, 0.0))
    tl.store(token_ids + row, tl.where(tl.abs(best) < float("inf"), winner, _NO_TOKEN))
    tl.store(chances + row, 1 / mass)


def argmax(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    num_rows, width = scores.shape
    grid = (num_rows, triton.cdiv(width, _CHUNK))
    found = (scores.new_empty(grid), scores.new_empty(grid, dtype=torch.int32), scores.new_empty(grid))
    token_ids, chances = keys.new_empty(num_rows), scores.new_empty(num_rows)
    launch(_choose_in_chunk, grid, scores, keys, *found, width, CHUNK=_CHUNK, num_warps=8)
    launch(_choose_chunk, (num_rows,), *found, token_ids, chances, grid[1], BLOCK=triton.next_power_of_2(grid[1]))
    return token_ids, chances
