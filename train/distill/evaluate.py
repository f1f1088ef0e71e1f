"""Measures how well a draft guesses held-out answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from tqdm.auto import tqdm

from .examples import Example
from .student import Student


@dataclass(frozen=True, slots=True)
class Score:
    """A draft's result on the held-out answers."""

    agreement: float  # The draft's likeliest token is the answer's at this share of the positions.
    tokens_per_step: float


def _count_steps(matches: Sequence[bool], max_proposal: int) -> int:
    """Returns how many steps of the target decode an answer, given where the draft's guess is right."""
    num_steps = 0
    position = 1  # The first token comes from the prompt's step, and the target adds the last one itself.
    while position < len(matches):
        position += 1 + sum(takewhile(bool, matches[position : min(position + max_proposal, len(matches) - 1)]))
        num_steps += 1
    return num_steps


@torch.inference_mode()
def evaluate(student: Student, examples: Sequence[Example], max_proposal: int, label: str) -> Score:
    """Steps through the answers as the engine would, with proposals of `max_proposal` tokens."""
    answers: list[list[bool]] = []
    with tqdm(desc=label, unit="answer", total=len(examples)) as bar:
        for pack in student.packs(sorted(examples, key=lambda example: example.prompt_ids)):
            guesses = iter(student.answer_logits(pack).argmax(1).tolist())
            answers += [[next(guesses) == token_id for token_id in example.answer_ids] for example in pack.examples]
            bar.update(len(pack.examples))
    num_decoded = sum(len(matches) - 1 for matches in answers)
    num_right = sum(sum(matches[1:]) for matches in answers)
    return Score(num_right / num_decoded, num_decoded / sum(_count_steps(m, max_proposal) for m in answers))
