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
    """Returns the cosines and then the sines of each position's angles, as [num_positions, 2, head_dim / 2].

    The table also expresses two things for which the attention kernel has no argument. A layer without rope gets angles
    of zero. A layer with its own attention scale gets a table multiplied by a constant, which the kernel applies to
    both the queries and the keys before it divides their product by sqrt(head_dim).
    """
    head_dim = attention.head_dim
    frequencies = torch.zeros(head_dim // 2) if attention.rope is None else _frequencies(attention.rope, head_dim)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    table = torch.stack([angles.cos(), angles.sin()], dim=1)
    return table if attention.scale is None else table * math.sqrt(attention.scale * math.sqrt(head_dim))
