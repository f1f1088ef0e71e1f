"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from ..core.model_spec import ModelSpec


def rope_table(spec: ModelSpec, num_positions: int) -> Tensor:
    """[num_positions, 2, head_dim / 2]: cosines, then sines."""
    frequencies = 1.0 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim)
    slowed = frequencies / spec.rope_factor
    if (llama3 := spec.llama3_rope) is not None:
        # A pair that turns often over the original context keeps its frequency, and one that turns little is slowed.
        turns = llama3.original_max_positions * frequencies / (2 * math.pi)
        kept = (turns - llama3.low_freq_factor) / (llama3.high_freq_factor - llama3.low_freq_factor)
        slowed = torch.lerp(slowed, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), slowed)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
