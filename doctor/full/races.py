"""The stage `races` repeats the matmuls of small steps many times, on inputs whose answer is exact.

A race is rare, and shows mostly on a full card. The LM head's grid puts several programs on each multiprocessor.
A narrow matrix has the most pieces, which one program reads after the others have written them.
"""

import torch
from torch import Tensor

from .. import models, timing
from .stage import Failure, Stage

_ROW_COUNTS = (8, 64, 128)


def _small_integers(stage: Stage, *shape: int) -> Tensor:
    """Returns random integers from -2 to 2, whose products sum exactly in any order. The sums fit float16 too."""
    return stage.normal(*shape).round_().clamp_(-2, 2)


def _count_wrong(stage: Stage, matrix: Tensor, num_rows: int) -> int:
    # Two inputs take turns, so that a piece which is left over from the run before is wrong.
    inputs = [_small_integers(stage, num_rows, matrix.shape[1]).float() for _ in range(2)]
    answers = [(x.double() @ matrix.double().T).float() for x in inputs]
    weight = stage.kernels.pack(matrix)
    num_wrong = torch.zeros((), dtype=torch.int64, device=stage.device)

    def run_both() -> None:
        for x, exact in zip(inputs, answers, strict=True):
            num_wrong.add_((stage.kernels.linear(x, weight) != exact).sum())

    replay = timing.replayed(run_both, stage.kernels)
    num_wrong.zero_()  # Only the replays count.
    for _ in range(0, stage.scale.num_replays, len(inputs)):
        replay()
    return int(num_wrong)


def run(stage: Stage) -> None:
    scale = stage.scale
    num_ranks = max(scale.rank_counts)
    narrowest = models.layer_matrices(models.per_rank_spec(scale.target, num_ranks))["qkv"]
    for name, shape in {**models.all_matrices(scale.target), f"TP={num_ranks} qkv": narrowest}.items():
        with stage.check(f"the {name} matmul is exact in {scale.num_replays} runs at each size"):
            matrix = _small_integers(stage, *shape)
            for num_rows in _ROW_COUNTS:
                if num_wrong := _count_wrong(stage, matrix, num_rows):
                    raise Failure(f"{num_wrong} values were wrong at {num_rows} rows")
