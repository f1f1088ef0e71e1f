"""The training data: prompts with the target's answers, their files, and their split into training and held-out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...api.engine.identity import digest
from ...api.outputs import RequestOutput
from ...core.errors import ConfigError
from ..workspace import read_tensors, write_tensors


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One answer, with the target's likeliest tokens at each of its positions."""

    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]
    top_ids: Tensor  # [len(answer_ids), num_top]
    top_logprobs: Tensor  # [len(answer_ids), num_top]

    @staticmethod
    def of_output(output: RequestOutput) -> "Example":
        """Converts a greedy request's output. Its token is one of the likeliest, so each table has the same size."""
        [sample] = output.outputs
        tables = sample.logprobs or []
        size = min(map(len, tables))
        top_ids = torch.tensor([[*table][:size] for table in tables])
        top_logprobs = torch.tensor([[entry.logprob for entry in table.values()][:size] for table in tables])
        return Example(tuple(output.prompt_token_ids), tuple(sample.token_ids), top_ids, top_logprobs)

    @staticmethod
    def of_tokens(prompt_ids: tuple[int, ...], answer_ids: tuple[int, ...]) -> "Example":
        """Converts a recorded answer. It has no probabilities, so each of its tokens counts as certain."""
        return Example(prompt_ids, answer_ids, torch.tensor(answer_ids)[:, None], torch.zeros(len(answer_ids), 1))

    @property
    def input_ids(self) -> tuple[int, ...]:
        """The tokens that a model reads in order to predict the whole answer."""
        return self.prompt_ids + self.answer_ids[:-1]


def write_examples(path: Path, examples: Mapping[int, Example]) -> None:
    """Writes numbered examples to one file."""
    rows = examples.values()
    num_top = min(example.top_ids.shape[1] for example in rows)
    shard = {
        "numbers": torch.tensor(list(examples)),
        "prompt_lengths": torch.tensor([len(example.prompt_ids) for example in rows]),
        "prompt_ids": torch.tensor([token_id for example in rows for token_id in example.prompt_ids]),
        "lengths": torch.tensor([len(example.answer_ids) for example in rows]),
        "token_ids": torch.tensor([token_id for example in rows for token_id in example.answer_ids]),
        "top_ids": torch.cat([example.top_ids[:, :num_top] for example in rows]),
        "top_logprobs": torch.cat([example.top_logprobs[:, :num_top] for example in rows]),
    }
    write_tensors(path, shard)


def read_examples(paths: Sequence[Path]) -> dict[int, Example]:
    """Returns the examples of all these files, in the order of their numbers."""
    examples: dict[int, Example] = {}
    for shard in map(read_tensors, paths):
        lengths = shard["lengths"].tolist()
        prompts = [tuple(ids.tolist()) for ids in shard["prompt_ids"].split(shard["prompt_lengths"].tolist())]
        answers = [tuple(ids.tolist()) for ids in shard["token_ids"].split(lengths)]
        parts = map(Example, prompts, answers, shard["top_ids"].split(lengths), shard["top_logprobs"].split(lengths))
        examples |= dict(zip(shard["numbers"].tolist(), parts, strict=True))
    return dict(sorted(examples.items()))


def split(examples: Sequence[Example], held_out: float) -> tuple[list[Example], list[Example]]:
    """Returns the training and the held-out examples. Each part gets at least one prompt.

    A prompt's side follows from its own digest. So a draft from an earlier run, on other answers, was not trained on
    what this run holds out, and the two drafts can be compared fairly.
    """
    places = {example.prompt_ids: int(digest(json.dumps(example.prompt_ids)), 16) / 2**256 for example in examples}
    if len(places) < 2:
        raise ConfigError(
            f"only {len(places)} of the prompts fit the draft's context and have an answer of more than one token. "
            "Two are needed: one to train on, and one to hold out"
        )
    ordered = sorted(places.values())
    limit = min(max(held_out, ordered[1]), ordered[-1])
    training = [example for example in examples if places[example.prompt_ids] >= limit]
    return training, [example for example in examples if places[example.prompt_ids] < limit]
