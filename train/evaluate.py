"""Measures a saved speculator on held-out answers, using the model class that the engine runs."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from ..core.config import DraftConfig, RunnerConfig
from ..core.messages import Chunk
from ..core.model_spec import ModelSource
from ..model.batch import flatten
from ..model.drafts.mlp import MlpSpec, MlpSpeculator
from ..model.host import usable_cores
from ..model.kernels.select import requested_back_end, select_kernels
from .corpus import Corpus

_ROWS_PER_PASS = 256


@dataclass(frozen=True, slots=True)
class Report:
    """The speculator's acceptance on the held-out answers."""

    num_answers: int
    acceptance_by_stage: list[float]  # Each rate counts only the steps in which all earlier stages were accepted.
    tokens_per_step: float


@torch.inference_mode()
def _accepted_lengths(config: DraftConfig[MlpSpec], corpus: Corpus) -> list[int]:
    """Returns, for each position, how many tokens of a proposal made there would be accepted."""
    num_stages = config.architecture.num_stages
    dtype = getattr(torch, config.dtype)
    kernels = select_kernels(torch.device("cpu"), dtype, usable_cores(), requested_back_end()).kernels
    speculator = MlpSpeculator(config, kernels)
    lengths = []
    for positions in torch.arange(len(corpus.token_ids)).split(_ROWS_PER_PASS):
        tokens = corpus.token_ids[corpus.windows(positions, num_stages + 1)]
        states = corpus.states[positions].float()
        matches = []
        for stage in range(num_stages):
            batch = flatten([Chunk(tuple(tokens[:, stage].tolist()), 0, ())], kernels)
            states = speculator.forward(batch, states, stage)
            matches.append(speculator.logits(states, stage).argmax(1) == tokens[:, stage + 1])
        lengths += torch.stack(matches).cumprod(0).sum(0).tolist()
    return lengths


def evaluate(folder: Path, mlp: MlpSpec, target: RunnerConfig, corpus: Corpus) -> Report:
    """Steps through the answers as the engine would, proposing with every stage."""
    spec = MlpSpeculator.draft_spec(target.max_model_len, mlp.num_stages)
    config = DraftConfig(ModelSource(str(folder)), spec, mlp, target, target.dtype, quantization="auto")
    accepted_lengths = _accepted_lengths(config, corpus)
    num_left = corpus.num_left.tolist()
    reached: Counter[int] = Counter()
    accepted: Counter[int] = Counter()
    position = 0
    num_steps = 0
    while position < len(accepted_lengths):
        if num_left[position]:
            num_proposed = min(mlp.num_stages, num_left[position] - 1)  # The target adds the last token itself.
            num_accepted = min(accepted_lengths[position], num_proposed)
            reached.update(range(min(num_accepted + 1, num_proposed)))
            accepted.update(range(num_accepted))
            position += num_accepted
            num_steps += 1
        position += 1
    num_answers = num_left.count(0)
    by_stage = [accepted[stage] / reached[stage] for stage in sorted(reached)]
    return Report(num_answers, by_stage, (len(accepted_lengths) - num_answers) / max(1, num_steps))
