"""The output folder of a training run. Its subfolder `training/` holds what a killed run needs in order to resume."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..api.adapters.source import is_same_digest
from ..core.errors import ConfigError, OutriderError, first_line
from ..core.files import read_json
from ..model.checkpoint import Checkpoint

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class RecordedAnswer:
    """The target's answer to one prompt, with its hidden states."""

    token_ids: Tensor  # [length]
    states: Tensor  # [length, hidden_size] bfloat16: the output head's input when each token was chosen


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and then renames it, so that `path` is never partly written."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors lets only the owner read a file, and a server may be another user.
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:  # safetensors raises an error type of its own.
        raise OutriderError(f"cannot write {path}: {first_line(error)}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, {"format": "pt"}
        )


def read_tensors(path: Path) -> dict[str, Tensor]:
    checkpoint = Checkpoint([path], ConfigError)
    return {name: checkpoint.read(name) for name in checkpoint.shapes}


class Workspace:
    """The `training/` folder. It stores the answers in shards, each with those that finished between two saves."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder = folder
        self.identity = identity
        self.report = folder / "report.json"  # A draft model's scores are written here once it has been saved.

    def shard(self, first_number: int) -> Path:
        return self.folder / f"answers-{first_number:06}.safetensors"

    def shards(self) -> list[Path]:
        return sorted(self.folder.glob("answers-*.safetensors"))

    def checkpoint(self, settings_digest: str) -> Path:
        return self.folder / f"fit-{settings_digest}.safetensors"

    def checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("fit-*.safetensors"))

    def list_answers(self, prompts: Mapping[int, object], answer_ids: Mapping[int, Sequence[int]]) -> None:
        """Writes answers.jsonl for `outrider bench --memory`. That takes no chats, so they are left out."""
        rows = ({"prompt": p, "answer_ids": answer_ids[n]} for n, p in prompts.items() if isinstance(p, str))
        with replacing(self.folder / "answers.jsonl") as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def read_answers(self) -> dict[int, RecordedAnswer]:
        """Returns the answers that are stored for an MLP speculator, keyed by the line number of their prompt."""
        answers: dict[int, RecordedAnswer] = {}
        for path in self.shards():
            shard = read_tensors(path)
            lengths = shard["lengths"].tolist()
            parts = map(RecordedAnswer, shard["token_ids"].split(lengths), shard["states"].split(lengths))
            answers |= dict(zip(shard["numbers"].tolist(), parts, strict=True))
        return answers

    def add_answers(self, answers: dict[int, RecordedAnswer]) -> None:
        shard = {
            "numbers": torch.tensor(list(answers)),
            "lengths": torch.tensor([len(answer.token_ids) for answer in answers.values()]),
            "token_ids": torch.cat([answer.token_ids for answer in answers.values()]),
            "states": torch.cat([answer.states for answer in answers.values()]),
        }
        write_tensors(self.shard(min(answers)), shard)


@contextmanager
def open_workspace(output: Path, identity: dict[str, Any]) -> Iterator[Workspace]:
    """Creates or reopens the workspace, and locks it for as long as the context lasts.

    `identity` is all that decides the answers. A folder with answers of another identity is refused.
    """
    folder = output / "training"
    with ExitStack() as stack:
        try:
            if not (folder / "lock").exists() and any(path != folder for path in output.rglob("*")):
                raise ConfigError(f"{output} holds other files; name an empty or a new folder")
            folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds users' text.
            fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is training in {output}") from None
        except OSError as error:
            raise ConfigError(f"cannot write to {output}: {error.strerror}") from None
        if any(folder.glob("answers-*.safetensors")):
            identity = _check_identity(read_json(folder / "state.json", ConfigError), identity, output)
        else:
            write_json(folder / "state.json", {"version": FORMAT_VERSION, "identity": identity})
        yield Workspace(folder, identity)


def _check_identity(state: dict[str, Any], identity: dict[str, Any], output: Path) -> dict[str, Any]:
    """Refuses a stored state that does not match. Returns the identity in the form in which it was stored."""
    if state.get("version") != FORMAT_VERSION:
        raise ConfigError(f"{output} has format version {state.get('version')!r}; this release reads {FORMAT_VERSION}")
    stored = state.get("identity", {})
    if is_same_digest(stored.get("lora"), identity["lora"]):
        identity = identity | {"lora": stored.get("lora")}
    if stored.get("method") != identity.get("method"):  # A speculator's state names no method.
        raise ConfigError(f"the answers in {output} were written for another method; name a new folder")
    if changed := [name for name, value in identity.items() if stored.get(name) != value]:
        raise ConfigError(
            f"the answers in {output} were written with another value of: {', '.join(changed)}; name a new folder"
        )
    return {name: value for name, value in identity.items() if name in stored}
