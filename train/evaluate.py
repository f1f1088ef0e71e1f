"""How a saved speculator does on answers that it has not seen, through the code that the engine runs it with."""

from collections import Counter
from dataclasses import dataclass

import torch

from ..core.config import DraftConfig
from ..core.messages import Chunk
from ..model.batch import flatten
from ..model.drafts.mlp import MlpSpec, MlpSpeculator
from ..model.host import usable_cores
from ..model.kernels.select import requested_back_end, select_kernels
from .corpus import Corpus

_ROWS = 256


@dataclass(frozen=True, slots=True)
class Report:
    num_answers: int
    acceptance_by_stage: list[float]  # of the steps that reach each stage
    tokens_per_step: float


@torch.inference_mode()
def _run_lengths(config: DraftConfig[MlpSpec], corpus: Corpus) -> list[int]:
    """For each position, how many of the guesses from there are right before the first wrong one."""
    kernels = select_kernels(
        torch.device("cpu"), getattr(torch, config.dtype), usable_cores(), requested_back_end()
    ).kernels
    speculator, runs = MlpSpeculator(config, kernels), []
    for positions in torch.arange(len(corpus.token_ids)).split(_ROWS):
        windows = corpus.windows(positions, config.architecture.num_stages + 1)
        tokens, states = corpus.token_ids[windows], corpus.states[positions].float()
        hits = []
        for stage in range(config.architecture.num_stages):
            states = speculator.forward(
                flatten([Chunk(tuple(tokens[:, stage].tolist()), 0, ())], kernels), states, stage
            )
            hits.append(speculator.logits(states, stage).argmax(1) == tokens[:, stage + 1])
        runs += torch.stack(hits).cumprod(0).sum(0).tolist()
    return runs


def evaluate(config: DraftConfig[MlpSpec], corpus: Corpus) -> Report:
    """Steps through the answers as the engine would, proposing with every stage."""
    runs, num_left = _run_lengths(config, corpus), corpus.num_left.tolist()
    tried: Counter[int] = Counter()
    accepted: Counter[int] = Counter()
    position = num_steps = 0
    while position < len(runs):
        if num_left[position]:
            count = min(config.architecture.num_stages, num_left[position] - 1)  # the target adds the last token itself
            run = min(runs[position], count)
            tried.update(range(min(run + 1, count)))
            accepted.update(range(run))
            position, num_steps = position + run, num_steps + 1
        position += 1
    num_answers = num_left.count(0)
    by_stage = [accepted[stage] / tried[stage] for stage in sorted(tried)]
    return Report(num_answers, by_stage, (len(runs) - num_answers) / max(1, num_steps))
