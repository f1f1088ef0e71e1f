"""Packed examples give the logits and gradients that each gives alone, and the held-out prompts stay held out."""

import random
from unittest import mock

import pytest
import torch

from outrider.train.distill import student as student_module
from outrider.train.distill.evaluate import evaluate
from outrider.train.distill.examples import Example, split
from outrider.train.distill.fit import plan_steps
from outrider.train.distill.loss import distillation_loss
from outrider.train.distill.packing import PACK_TOKENS, packs
from outrider.train.distill.student import Student
from support import reference

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def float32():
    with mock.patch.object(student_module, "has_fast_bfloat16", return_value=False):
        yield


def examples(count, seed=0, shared=12):
    """Returns examples over so few tokens that they branch off each other at every depth, within the answers too."""
    generator = random.Random(seed)

    def draw():
        return tuple(generator.choices(range(6, 8), k=generator.randint(2, 6)))

    return [Example.of_tokens(tuple(range(10, 10 + shared)) + draw(), draw()) for _ in range(count)]


@pytest.mark.parametrize(
    ("family", "num_packs"),
    [
        ("llama", 1),
        ("gemma3", 20),
        pytest.param("granite", 1, marks=pytest.mark.slow),
        pytest.param("qwen3.5", 20, marks=pytest.mark.slow),
    ],
)
def test_a_pack_gives_each_examples_own_logits(zoo, family, num_packs):
    folder = zoo.model(family)
    student = Student(folder, family, CPU)
    given = examples(20)
    packed = list(student.packs(given))
    with torch.no_grad():
        logits = torch.cat([student.answer_logits(pack) for pack in packed])
    alone = [reference.logits(folder, list(example.input_ids))[-len(example.answer_ids) :] for example in given]
    torch.testing.assert_close(logits, torch.cat(alone), atol=1e-4, rtol=0)
    assert len(packed) == num_packs


def test_a_shared_prefix_is_held_once_and_a_pack_stays_short():
    given = examples(30)
    [pack] = packs(given, shares_prefixes=True)
    prefixes = {example.input_ids[: end + 1] for example in given for end in range(len(example.input_ids))}
    assert len(pack.token_ids) == len(prefixes)
    unrelated = [Example.of_tokens((first,) * 400, (1, 2)) for first in range(5)]
    assert [len(pack.examples) for pack in packs(unrelated, shares_prefixes=True)] == [2, 2, 1]
    assert len(list(packs(examples(8, shared=2 * PACK_TOKENS), shares_prefixes=True))) == 1


def test_recomputing_a_long_packs_activations_keeps_the_gradients(zoo):
    def gradients(limit):
        student = Student(zoo.model(), "draft", CPU)
        student.model.train()
        [pack] = student.packs(examples(6))
        with mock.patch.object(student_module, "PACK_TOKENS", limit):
            distillation_loss(student.answer_logits(pack), pack.examples).backward()
        return student.model.is_activation_checkpointing, [p.grad for p in student.trained_parameters().values()]

    is_kept_recomputed, kept = gradients(PACK_TOKENS)
    is_recomputed, recomputed = gradients(1)
    assert is_recomputed and not is_kept_recomputed
    torch.testing.assert_close(recomputed, kept)


def test_tokens_that_the_draft_lacks_are_not_learnt(zoo):
    student = Student(zoo.model(), "draft", CPU)
    [pack] = student.packs([Example.of_tokens((6, 9000), (7, 9001, 8))])
    logits = student.answer_logits(pack)
    logprobs = logits.log_softmax(1)
    torch.testing.assert_close(distillation_loss(logits, pack.examples), -logprobs[0, 7] - logprobs[2, 8])


def test_the_loss_is_least_where_the_draft_has_the_targets_sharpened_probabilities():
    logprobs = torch.tensor([[0.6, 0.3, 0.1]]).log()
    example = Example((6,), (2,), torch.tensor([[2, 0, 1]]), logprobs)
    best = (2 * logprobs)[:, [1, 2, 0]]
    others = best + torch.randn(50, 1, 3, generator=torch.Generator().manual_seed(0))
    assert all(distillation_loss(best, [example]) < distillation_loss(other, [example]) for other in others)


def test_a_models_own_answer_takes_the_fewest_steps(zoo):
    prompt = (6, 7, 8)
    answer = tuple(reference.greedy(zoo.model(), list(prompt), 11))
    score = evaluate(Student(zoo.model(), "draft", CPU), [Example.of_tokens(prompt, answer)], 3, "")
    assert (score.agreement, score.tokens_per_step) == (1, 10 / 3)


def test_each_epoch_takes_every_example_once():
    given = examples(37)
    taken = [example for step in plan_steps(given, 2, seed=0) for example in step]
    assert set(taken[:37]) == set(taken[37:]) == set(given) and len(taken) == 74 and taken[:37] != taken[37:]


def test_a_prompt_is_held_out_whatever_other_answers_there_are():
    given = examples(600)
    training, held_out = ({e.prompt_ids for e in part} for part in split(given, 0.3))
    assert not training & held_out and 0.2 < len(held_out) / len(training | held_out) < 0.4
    earlier_training, _ = split(given[:100], 0.3)
    assert {example.prompt_ids for example in earlier_training} <= training
    for share in (1e-9, 1 - 1e-9):
        assert all(split(given[:2], share))
