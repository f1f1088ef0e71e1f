"""The stage `races` repeats the decoding matmul many times, on inputs whose answer is exact.

A race is rare, and shows mostly on a full card. The LM head's grid puts several programs on each multiprocessor.
"""

import torch
from torch import Tensor

from .. import models, timing
from .stage import Failure, Stage

_ROW_COUNTS = (8, 64)


def _small_integers(stage: Stage, *shape: int) -> Tensor:
    """Returns random integers from -2 to 2, whose products sum exactly in any order. The sums fit float16 too."""
    return stage.normal(*shape).round_().clamp_(-2, 2)


def _count_wrong(stage: Stage, matrix: Tensor, num_rows: int) -> int:
    x = _small_integers(stage, num_rows, matrix.shape[1]).float()
    weight = stage.kernels.pack(matrix)
    exact = (x.double() @ matrix.double().T).float()
    num_wrong = torch.zeros((), dtype=torch.int64, device=stage.device)
    replay = timing.replayed(lambda: num_wrong.add_((stage.kernels.linear(x, weight) != exact).sum()), stage.kernels)
    num_wrong.zero_()  # Only the replays count.
    for _ in range(stage.scale.num_replays):
        replay()
    return int(num_wrong)


def run(stage: Stage) -> None:
    for name, shape in models.all_matrices(stage.scale.target).items():
        with stage.check(f"the {name} matmul is exact in {stage.scale.num_replays} runs at each size"):
            matrix = _small_integers(stage, *shape)
            for num_rows in _ROW_COUNTS:
                if num_wrong := _count_wrong(stage, matrix, num_rows):
                    raise Failure(f"{num_wrong} values were wrong at {num_rows} rows")
