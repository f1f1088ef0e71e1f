"""The prompts of a benchmark."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import ConfigError

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True, slots=True, eq=False)  # a prompt given twice is two cases
class Case:
    task: str
    prompt: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.prompt}]


@dataclass(frozen=True, slots=True)
class Limits:
    max_tokens: int
    ignore_eos: bool = False


def read_cases(path: Path, per_task: int, tasks: list[str] | None = None) -> list[Case]:
    """The first `per_task` prompts of each task, from JSON Lines with a "prompt" and optionally a "task"."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the prompts in {path}: {error}") from None
    by_task: defaultdict[str, list[Case]] = defaultdict(list)
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: not valid JSON: {error}") from None
        if not isinstance(row, dict) or not isinstance(row.get("prompt"), str):
            raise ConfigError(f'{path}, line {number}: needs an object with a "prompt" string')
        task = str(row.get("task", "default"))
        by_task[task].append(Case(task, row["prompt"]))
    if not by_task:
        raise ConfigError(f"{path} holds no prompts")
    if unknown := [task for task in tasks or () if task not in by_task]:
        raise ConfigError(f"{path} has no task {unknown[0]!r}; it has {', '.join(by_task)}")
    return [case for task in tasks or by_task for case in by_task[task][:per_task]]
