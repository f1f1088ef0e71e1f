"""A batch job's output, and the saved state from which a killed job resumes.

S3 cannot append, so answers are saved as numbered parts in `OUTPUT.state/` and joined at the end. `state.json` says how
many parts are valid. It is replaced atomically after each part, so it stays correct whenever the job is killed.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

from ...api import storage
from ...api.adapters.source import is_same_digest
from ...core.errors import ConfigError, OutriderError

FORMAT_VERSION = 1


@dataclass(slots=True)
class Progress:
    """The content of `state.json`. The field names are its keys, so they are part of the stored format."""

    identity: dict[str, Any]
    adapters: dict[str, str] = field(default_factory=dict)  # Each adapter that has been loaded has its digest here.
    # This part of the identity is known only once an engine has started.
    engine: dict[str, Any] = field(default_factory=dict)
    num_parts: int = 0
    num_lines: int = 0
    num_failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    complete: bool = False


class BatchOutput:
    """Writes a job's answers. Creating it loads any saved state, and raises ConfigError if that cannot be resumed."""

    def __init__(self, location: str, identity: dict[str, Any], adapter_digest: Callable[[str], str | None]) -> None:
        self._location = location
        self._is_local = not storage.is_url(location)
        self._store, self._path = storage.open_store(location)
        self._folder = f"{self._path}.state"
        self.progress = Progress(identity)
        with storage.explaining(f"write {location}", ConfigError):
            if self._store.isdir(self._path):
                raise ConfigError(f"the output {location} is a folder")
            if (saved := self._saved()) is not None:
                self._resume(saved, adapter_digest)
            self._save_progress()  # An output that cannot be written fails here, before any work is done.

    def _saved(self) -> Progress | None:
        try:
            fields = json.loads(self._store.cat_file(f"{self._folder}/state.json"))
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise ConfigError(f"{self._location}.state has format version {version}, which needs a newer Outrider")
            return Progress(**fields)
        except FileNotFoundError:
            return None
        except ConfigError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self.cannot_resume("its state.json is damaged") from None

    def _resume(self, saved: Progress, adapter_digest: Callable[[str], str | None]) -> None:
        changed = [name for name, value in self.progress.identity.items() if saved.identity.get(name) != value]
        changed += [
            f"the adapter {name!r}"
            for name, digest in saved.adapters.items()
            if not is_same_digest(digest, adapter_digest(name))
        ]
        if saved.complete:
            # A different job may write over a finished one, as it would over any other file.
            if not changed and self._store.exists(self._path):
                self.progress = saved
        elif saved.num_lines:
            if changed:
                raise self.cannot_resume(f"these have changed since it began: {', '.join(changed)}")
            if not all(self._store.exists(self._part(number)) for number in range(saved.num_parts)):
                raise self.cannot_resume("some of its parts are gone")
            self.progress = saved

    def cannot_resume(self, reason: str) -> ConfigError:
        return ConfigError(f"cannot resume {self._location}: {reason}. To start again, delete {self._location}.state")

    def record_adapters(self, digests: dict[str, str]) -> None:
        """Records the loaded adapters' digests, and raises ConfigError if one differs from an earlier record."""
        for name, digest in digests.items():
            if not is_same_digest(self.progress.adapters.setdefault(name, digest), digest):
                raise self.cannot_resume(f"the weights of the adapter {name!r} have changed")

    def record_engine(self, **facts: Any) -> None:
        """Records facts about the started engine, and raises ConfigError if one differs from an earlier run's."""
        if changed := [name for name, value in facts.items() if self.progress.engine.setdefault(name, value) != value]:
            raise self.cannot_resume(f"these have changed since it began: {', '.join(changed)}")

    def invalidate_input(self) -> None:
        """Prevents any resume. The input changed while the job ran, so no version of it matches the saved answers."""
        self.progress.identity["input"] = None
        self._save_progress()

    def _part(self, number: int) -> str:
        return f"{self._folder}/part-{number:08}.jsonl"

    @contextmanager
    def _replacing(self, path: str) -> Iterator[BinaryIO]:
        """Opens a file for an atomic write: it appears at `path` whole or not at all."""
        if self._is_local:
            with self._store.open(staged := f"{self._folder}/staged", "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(staged, path)
        else:
            with self._store.transaction, self._store.open(path, "wb") as file:
                yield file

    def _save_progress(self) -> None:
        with self._replacing(f"{self._folder}/state.json") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **asdict(self.progress)}, indent=1).encode())

    def append(self, answers: list[dict[str, Any]]) -> None:
        """Saves these output lines as the next part."""
        progress = self.progress
        with storage.explaining(f"write {self._location}", OutriderError):
            with self._replacing(self._part(progress.num_parts)) as file:
                file.write("".join(f"{json.dumps(answer)}\n" for answer in answers).encode())
            progress.num_parts += 1
            progress.num_lines += len(answers)
            for answer in answers:
                if answer["error"] is not None:
                    progress.num_failed += 1
                else:
                    progress.prompt_tokens += answer["response"]["body"]["usage"]["prompt_tokens"]
                    progress.completion_tokens += answer["response"]["body"]["usage"]["completion_tokens"]
            self._save_progress()

    def finish(self) -> None:
        """Joins the parts into the output file, and deletes them. `state.json` stays, to mark the job as complete."""
        with storage.explaining(f"write {self._location}", OutriderError):
            if not self.progress.complete:
                with self._replacing(self._path) as file:
                    for number in range(self.progress.num_parts):
                        with self._store.open(self._part(number), "rb") as part:
                            shutil.copyfileobj(part, file)
                self.progress.complete = True
                self._save_progress()
            for path in self._store.find(self._folder):
                if path.rpartition("/")[2].startswith("part-"):
                    self._store.rm_file(path)
