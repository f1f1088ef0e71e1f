"""The sampling noise that draft and target share. Test vectors pin it: a change here changes every seeded text."""

import hashlib

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def noise_key(seed: int, sample_index: int, output_position: int) -> tuple[int, int]:
    """Two 32-bit words. The step is not among the inputs, so the draft length cannot change the text."""
    counter = b"".join((n % 2**64).to_bytes(8, "little") for n in (seed, sample_index, output_position))
    digest = hashlib.blake2b(counter, digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")


def _scramble(words: Tensor) -> Tensor:
    # MurmurHash3's 32-bit finaliser. Its multipliers are written minus 2^32, so that no product leaves int64.
    words = ((words ^ (words >> 16)) * (0x85EBCA6B - 2**32)) & _MASK
    words = ((words ^ (words >> 13)) * (0xC2B2AE35 - 2**32)) & _MASK
    return words ^ (words >> 16)


def uniform(keys: Tensor, vocab_size: int) -> Tensor:
    """[num_rows, 2] keys to [num_rows, vocab_size] float64, strictly inside (0, 1).

    All 32 bits are kept: with float32's 24, a large vocabulary's unlikely tokens would be drawn too rarely.
    """
    token_ids = torch.arange(vocab_size, device=keys.device)
    words = _scramble(_scramble(token_ids ^ keys[:, :1]) ^ keys[:, 1:])
    return (words.double() + 0.5) / 2**32


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    return uniform(keys, vocab_size).log_().neg_().log_().neg_().float()
