"""Rotary position embeddings (rope). The attention kernel applies them from a table."""

import math

import torch
from torch import Tensor

from ...core.model_spec import AttentionSpec, RopeSpec


def _frequencies(rope: RopeSpec, head_dim: int) -> Tensor:
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    slowed = frequencies / rope.factor
    if (llama3 := rope.llama3) is None:
        return slowed
    # A pair that turns often over the original context keeps its frequency, and one that turns little is slowed.
    turns = llama3.original_max_positions * frequencies / (2 * math.pi)
    kept = (turns - llama3.low_freq_factor) / (llama3.high_freq_factor - llama3.low_freq_factor)
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))


def rope_table(attention: AttentionSpec, num_positions: int) -> Tensor:
    """Returns the cosines and then the sines of each position's angles, as [num_positions, 2, head_dim / 2]."""
    frequencies = _frequencies(attention.rope, attention.head_dim)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
