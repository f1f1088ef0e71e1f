"""Saves and restores the parameters that are being trained, together with AdamW's state for them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from .workspace import read_tensors, write_tensors


def save_checkpoint(
    path: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, num_steps: int
) -> None:
    tensors = {"num_steps": torch.tensor([num_steps])}
    for name, parameter in parameters.items():
        moments = optimizer.state[parameter]
        tensors |= {name: parameter, f"{name}.mean": moments["exp_avg"], f"{name}.square": moments["exp_avg_sq"]}
    write_tensors(path, tensors)


@torch.no_grad()
def restore_checkpoint(path: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> int:
    """Loads the checkpoint if there is one, and returns the number of steps that had been taken."""
    if not path.exists():
        return 0
    saved = read_tensors(path)
    for name, parameter in parameters.items():
        parameter.copy_(saved[name])
        state = {
            "step": saved["num_steps"][0].float(),
            "exp_avg": saved[f"{name}.mean"],
            "exp_avg_sq": saved[f"{name}.square"],
        }
        optimizer.state[parameter] = {key: tensor.to(parameter.device, copy=True) for key, tensor in state.items()}
    return int(saved["num_steps"])
