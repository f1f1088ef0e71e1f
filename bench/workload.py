"""Reads a benchmark's prompts, and the earlier requests that a suffix memory starts from."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import ConfigError
from ..core.files import read_prompts

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    """One prompt to measure. Cases compare by identity, so that a prompt given twice counts as two cases."""

    task: str
    prompt: str
    prediction: str | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.prompt}]


@dataclass(frozen=True, slots=True)
class Limits:
    """The settings that decide where an answer ends."""

    max_tokens: int
    ignore_eos: bool = False


WARM_UP_CASE = Case("warm-up", "Say hello.")
WARM_UP_LIMITS = Limits(4)


@dataclass(frozen=True, slots=True)
class EarlierRequest:
    """A request whose answer is in the suffix memory when each round begins."""

    case: Case
    answer_ids: tuple[int, ...] | None  # None until an engine has written the answer


def read_memory(path: Path) -> list[EarlierRequest]:
    requests = []
    for number, row in read_prompts(path).items():
        ids = row.get("answer_ids")
        if ids is not None and not (isinstance(ids, list) and all(type(token_id) is int for token_id in ids)):
            raise ConfigError(f'{path}, line {number}: "answer_ids" must be a list of token ids')
        requests.append(EarlierRequest(Case("memory", row["prompt"]), None if ids is None else tuple(ids)))
    return requests


def read_cases(path: Path, per_task: int | None, tasks: list[str] | None = None) -> list[Case]:
    """Returns the first `per_task` prompts of each task, or all. A line may also have a "task" and a "prediction"."""
    by_task: defaultdict[str, list[Case]] = defaultdict(list)
    for number, row in read_prompts(path).items():
        task = str(row.get("task", "default"))
        prediction = row.get("prediction")
        if not isinstance(prediction, str | None):
            raise ConfigError(f'{path}, line {number}: "prediction" must be a string')
        by_task[task].append(Case(task, row["prompt"], prediction))
    if unknown := [task for task in tasks or () if task not in by_task]:
        raise ConfigError(f"{path} has no task {unknown[0]!r}; it has {', '.join(by_task)}")
    return [case for task in tasks or by_task for case in by_task[task][:per_task]]
