"""The training loop. The seed alone decides the order of the examples, so a resumed run ends with the same weights."""

import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...core.train_options import TrainOptions
from ..checkpoints import restore_checkpoint, save_checkpoint
from .examples import Example
from .loss import distillation_loss
from .student import Student

# A step takes a few groups of examples. Those of one group have similar prompts, whose common prefix is computed once.
_GROUP_SIZE = 4
_GROUPS_PER_STEP = 2
_WARM_UP_STEPS = 4
_MAX_GRADIENT_NORM = 1.0


def plan_steps(examples: Sequence[Example], epochs: int, seed: int) -> list[list[Example]]:
    """Returns the examples of every step."""
    generator = random.Random(seed)
    ordered = sorted(examples, key=lambda example: example.prompt_ids)
    steps = []
    for _ in range(epochs):
        # Each example moves a few places, so that the groups differ between epochs and hold no near-duplicates only.
        places = [index + generator.uniform(0, 8 * _GROUP_SIZE) for index in range(len(ordered))]
        mixed = [ordered[index] for index in sorted(range(len(ordered)), key=places.__getitem__)]
        groups = [mixed[start : start + _GROUP_SIZE] for start in range(0, len(mixed), _GROUP_SIZE)]
        generator.shuffle(groups)
        for start in range(0, len(groups), _GROUPS_PER_STEP):
            steps.append([example for group in groups[start : start + _GROUPS_PER_STEP] for example in group])
    return steps


def _backward(student: Student, examples: Sequence[Example]) -> Tensor:
    """Computes the gradients of the mean loss over the answers' tokens, and returns that loss."""
    num_tokens = sum(len(example.answer_ids) for example in examples)
    losses = []
    for pack in student.packs(examples):
        loss = distillation_loss(student.answer_logits(pack), pack.examples) / num_tokens
        torch.autograd.backward(loss)
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def fit(student: Student, examples: Sequence[Example], options: TrainOptions, checkpoint: Path) -> None:
    """Trains the student in place. It resumes from `checkpoint` if that exists, and saves its progress there."""
    seed = (options.seed or 0) % 2**62
    steps = plan_steps(examples, options.epochs, seed)
    parameters = student.trained_parameters()
    for parameter in parameters.values():  # An expert that no token reaches still needs its state in the optimizer.
        parameter.grad = torch.zeros_like(parameter)
    optimizer = torch.optim.AdamW(parameters.values(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    first_step = restore_checkpoint(checkpoint, parameters, optimizer)
    saved_at = time.monotonic()
    student.model.train()
    with tqdm(range(first_step, len(steps)), "Training", len(steps), initial=first_step, unit="step") as bar:
        for step in bar:
            torch.manual_seed(seed + step)  # A model's config may ask for dropout.
            schedule = min((step + 1) / _WARM_UP_STEPS, 1 - step / len(steps))  # It rises and then falls, linearly.
            optimizer.param_groups[0]["lr"] = options.learning_rate * schedule
            loss = _backward(student, steps[step])
            torch.nn.utils.clip_grad_norm_(parameters.values(), _MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            bar.set_postfix_str(f"loss {loss.item():.2f}", refresh=False)
            if time.monotonic() - saved_at >= options.checkpoint_interval_s:
                save_checkpoint(checkpoint, parameters, optimizer, step + 1)
                saved_at = time.monotonic()
    student.model.eval()
