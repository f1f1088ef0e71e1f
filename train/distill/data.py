"""Gets the examples into the workspace, from the target's answers to a file of prompts or from a server's recording."""

import json
from typing import Any

from ...api import storage
from ...api.engine.identity import digest
from ...api.engine.resolve import Resolved
from ...api.engine.stream import Stream
from ...api.recording import read_answers
from ...core.train_options import TrainOptions
from ..answers import adapter_digest, identify_answers, write_answers
from ..prompts import read_distinct_prompts
from ..workspace import Workspace
from .examples import Example, read_examples, write_examples


class GeneratedAnswers:
    """The target's greedy answers to `options.prompts`."""

    def __init__(self, options: TrainOptions, resolved: Resolved) -> None:
        assert options.prompts is not None
        self._options = options
        self._resolved = resolved
        self._prompts = read_distinct_prompts(options.prompts)
        self.identity: dict[str, Any] = identify_answers(options, resolved, self._prompts)

    def examples(self, workspace: Workspace) -> list[Example]:
        """Has the target write the answers that the workspace lacks, and returns them all."""

        def save(streams: dict[int, Stream]) -> None:
            examples = {number: Example.of_output(stream.output) for number, stream in streams.items()}
            write_examples(workspace.shard(min(examples)), examples)

        write_answers(self._options, self._resolved, self._prompts, read_examples(workspace.shards()).keys(), save)
        examples = read_examples(workspace.shards())
        workspace.list_answers(self._prompts, {number: example.answer_ids for number, example in examples.items()})
        return list(examples.values())


class RecordedAnswers:
    """The answers that a server has recorded in `options.answers`. The target is neither loaded nor run."""

    def __init__(self, options: TrainOptions, resolved: Resolved) -> None:
        assert options.answers is not None
        self._location = storage.absolute(options.answers)
        self._max_tokens = options.max_tokens
        self._tokenizer_json = resolved.config.tokenizer_json
        self._adapter_digest = adapter_digest(options, resolved)
        self.identity: dict[str, Any] = {
            "answers": self._location,
            "tokenizer": digest(self._tokenizer_json),
            "lora": self._adapter_digest,
            "max_tokens": self._max_tokens,
        }

    def examples(self, workspace: Workspace) -> list[Example]:
        """Returns the latest answers. The server goes on recording, so a killed fit resumes on a copy of its own."""
        if not (workspace.shards() and workspace.checkpoints()):
            answers = read_answers(self._location, self._adapter_digest, self._tokenizer_json)
            texts = dict.fromkeys((answer.prompt_ids, answer.answer_ids[: self._max_tokens]) for answer in answers)
            write_examples(workspace.shard(0), {number: Example.of_tokens(*text) for number, text in enumerate(texts)})
        return list(read_examples(workspace.shards()).values())


def digest_of(examples: list[Example]) -> str:
    return digest(json.dumps([(example.prompt_ids, example.answer_ids) for example in examples]))
