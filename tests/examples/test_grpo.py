"""The GRPO example on a tiny model. tests/deploy/test_ray_commands.py runs it on the real one."""

import runpy
from pathlib import Path

import torch

from support import reference
from support.local import drafted_by
from support.zoo import prompt_ids, words

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "grpo.py")


def share_of_even_ids(completion_ids, **_):
    return [sum(token_id % 2 == 0 for token_id in ids) / len(ids) for ids in completion_ids]


def test_one_seed_gives_the_same_rollouts_with_and_without_speculation(engine, zoo, target):
    example = runpy.run_path(EXAMPLE)  # This imports TRL, which takes too long for every collection of the tests.
    options = example["parse_arguments"](["--model", str(target), "--steps", "4", "--learning-rate", "0.01"])
    dataset = example["Dataset"].from_list([{"prompt": words(prompt_ids(length))} for length in (5, 9, 12, 20)])

    def train(speculative_config):
        llm = engine(target, **example["engine_options"](options) | {"speculative_config": speculative_config})
        return *example["train"](llm, options, dataset, share_of_even_ids), llm.stats().speculation

    metrics, rollouts, without = train({"method": "none"})
    _, speculated_rollouts, speculation = train(drafted_by(zoo.blurred(target), 2))
    assert without.num_draft_tokens == 0 < speculation.num_accepted_tokens < speculation.num_draft_tokens
    assert len(rollouts) == 4 and speculated_rollouts == rollouts
    assert max(step["logprob_gap"] for step in metrics) < 1e-3

    # The last rollouts come from the trained adapter: the base model gives them other log-probabilities.
    last = rollouts[-1]
    prompt, completion = last["prompt_ids"][0], last["completion_ids"][0]
    of_base = (reference.logits(target, prompt + completion)[len(prompt) - 1 : -1] / options.temperature).log_softmax(1)
    assert (of_base[range(len(completion)), completion] - torch.tensor(last["logprobs"][0])).abs().max() > 0.05
