"""This module defines the Gumbel noise that the draft and the target share when they sample.

The noise is a hash of the seed, the sample index, the output position and the token id. Test vectors pin it, because a
change here changes every seeded text. csrc/choose.h and gpu/choose.py compute the same hash.
"""

import hashlib
import struct

import torch
from torch import Tensor

_MASK = 0xFFFFFFFF


def noise_key(seed: int, sample_index: int, output_position: int) -> tuple[int, int]:
    """Returns the key of one output position's noise, as two 32-bit words.

    The engine's step is not an input, so the draft length cannot change the text.
    """
    counter = struct.pack("<3Q", seed % 2**64, sample_index % 2**64, output_position % 2**64)
    return struct.unpack("<2I", hashlib.blake2b(counter, digest_size=8).digest())


def _mix32(words: Tensor) -> Tensor:
    """Applies MurmurHash3's 32-bit finalizer. Each multiplier has 2^32 subtracted, so no product overflows int64."""
    words = ((words ^ (words >> 16)) * (0x85EBCA6B - 2**32)) & _MASK
    words = ((words ^ (words >> 13)) * (0xC2B2AE35 - 2**32)) & _MASK
    return words ^ (words >> 16)


def uniform(keys: Tensor, vocab_size: int, first_id: int = 0) -> Tensor:
    """Returns [num_rows, vocab_size] float64 values strictly inside (0, 1), for [num_rows, 2] keys.

    All 32 bits of the hash are kept. With float32's 24, a large vocabulary's unlikely tokens would be drawn too rarely.
    """
    token_ids = torch.arange(first_id, first_id + vocab_size, device=keys.device)
    words = _mix32(_mix32(token_ids ^ keys[:, :1]) ^ keys[:, 1:])
    return (words.double() + 0.5) / 2**32


def gumbel(keys: Tensor, vocab_size: int, first_id: int = 0) -> Tensor:
    """Returns [num_rows, vocab_size] float32 Gumbel noise, for [num_rows, 2] keys and the tokens from `first_id` on."""
    return uniform(keys, vocab_size, first_id).log_().neg_().log_().neg_().float()
