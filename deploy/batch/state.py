"""A batch job's answers, and the saved state from which a job resumes.

S3 cannot append, so answers are saved as numbered parts in `OUTPUT.state/`. `state.json` says how many parts there are,
and is replaced atomically after each. At the end the answers move to the output, and a later run reads them from there.
Each saved line is checked on its own (`answers.py`), so damage costs only the lines that it touches.
"""

import hashlib
import itertools
import json
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ...api import storage
from ...api.adapters.source import is_same_digest
from ...core.errors import ConfigError, OutriderError
from . import migration
from .answers import Answer, answer_ids, decode_answer, digest, encode_answer, id_prefix, is_intact
from .destination import Destination
from .formats import read_model
from .index import AnswerIndex
from .locations import open_to_read, read_if_present
from .reader import Line, read_lines

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_PART_PREFIX = "part-"


@dataclass(slots=True)
class Progress:
    """The content of `state.json`. The field names are its keys, so they are part of the stored format."""

    identity: dict[str, Any]
    # The answers' ids begin with this one, so that another job's answers never pass for this job's.
    job_id: str = field(default_factory=lambda: secrets.token_hex(8))
    adapters: dict[str, str] = field(default_factory=dict)  # Each adapter that has been loaded has its digest here.
    # This part of the identity is known only once an engine has started.
    engine: dict[str, Any] = field(default_factory=dict)
    num_parts: int = 0
    num_lines: int = 0  # This many of the input's lines have a saved answer.
    complete: bool = False


@dataclass(slots=True)
class Totals:
    num_lines: int = 0
    num_failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def count(self, answer: Answer) -> None:
        self.num_lines += 1
        if answer["error"] is not None:
            self.num_failed += 1
        else:
            usage = answer["response"]["body"]["usage"]
            is_response = "input_tokens" in usage  # The Responses API has its own names.
            self.prompt_tokens += usage["input_tokens" if is_response else "prompt_tokens"]
            self.completion_tokens += usage["output_tokens" if is_response else "completion_tokens"]


class BatchOutput:
    """Keeps a job's answers. Creating it loads any saved state, and raises ConfigError if that cannot be resumed."""

    def __init__(
        self,
        destination: Destination,
        index: AnswerIndex,
        input_location: str,
        identity: dict[str, Any],
        adapter_digest: Callable[[str], str | None],
    ) -> None:
        self._destination = destination
        self._index = index
        self._input_location = input_location
        self._adapter_digest = adapter_digest
        self._is_prepared = False
        self.progress = Progress(identity)
        with storage.explaining(f"read the state of {destination.location}", ConfigError):
            if (content := read_if_present(f"{destination.folder}/state.json")) is not None:
                self._resume(*self._parse(content))

    def _parse(self, content: bytes) -> tuple[int, Progress]:
        try:
            fields = json.loads(content)
            if (version := fields["version"]) in (1, FORMAT_VERSION):
                return version, TypeAdapter(Progress).validate_python(fields)
        except (ValueError, KeyError, TypeError):
            raise self._cannot_resume("its state.json is damaged") from None
        raise ConfigError(f"{self._destination.folder} has format version {version}, which needs a newer Outrider")

    def _resume(self, version: int, saved: Progress) -> None:
        if not saved.num_lines and not saved.num_parts:
            return
        changed = [name for name, value in self.progress.identity.items() if saved.identity.get(name) != value]
        changed += [
            f"the adapter {name!r}"
            for name, stored in saved.adapters.items()
            if not is_same_digest(stored, self._adapter_digest(name))
        ]
        if version == 1 and not changed and not self._migrate(saved):
            changed.append("input")
        if not changed:
            self._load_answers(saved)
        elif not saved.complete:  # A different job may write over a finished one, as it would over any other file.
            raise self._has_changed(changed)

    def _migrate(self, saved: Progress) -> bool:
        """Turns a version 1 state into today's. It returns False if the input's old lines have been edited."""
        count = migration.count_original_lines(self._input_location, saved.identity.pop("input", None))
        if count is None:
            return False
        # Until an old job was complete, the output was still an earlier job's.
        files = [self._destination.location] if saved.complete else self._parts(saved)
        lines = itertools.islice(read_lines(self._input_location), count)
        with self._writing():
            self._destination.write_state(migration.IDS_FILE, migration.list_ids(saved.job_id, _read(files), lines))
            self._save(saved)
        return True

    def _load_answers(self, saved: Progress) -> None:
        old_ids = migration.read_ids(read_if_present(f"{self._destination.folder}/{migration.IDS_FILE}") or b"")
        num_intact = 0
        for answer in _read([self._destination.location, *self._parts(saved)]):
            answer_id = answer["id"] if is_intact(answer) else old_ids.get(digest(answer), "")
            if answer_id.startswith(id_prefix(saved.job_id)):
                self._index.add_answer(answer_id, answer)
                num_intact += 1
        if num_intact < saved.num_lines:
            lost = saved.num_lines - num_intact
            logger.warning("%d saved answers of %s are lost or damaged", lost, self._destination.location)
        if num_intact:
            self.progress = saved

    def _parts(self, progress: Progress) -> list[str]:
        return [f"{self._destination.folder}/{_part_name(number)}" for number in range(progress.num_parts)]

    def _cannot_resume(self, reason: str) -> ConfigError:
        advice = f"To start again, delete {self._destination.folder}"
        return ConfigError(f"cannot resume {self._destination.location}: {reason}. {advice}")

    def _has_changed(self, names: list[str]) -> ConfigError:
        return self._cannot_resume(f"these have changed since it began, and must be as they were: {', '.join(names)}")

    def _writing(self) -> AbstractContextManager[None]:
        return storage.explaining(f"write {self._destination.location}", OutriderError)

    def match_input(self) -> int:
        """Reads the input, finds the lines that have no answer yet, and returns the number of all lines."""
        total = 0
        self.progress.num_lines = 0
        with storage.explaining("write a temporary file", OutriderError):
            self._index.clear_lines()
            for line in read_lines(self._input_location):
                answer_id, error_id = answer_ids(self.progress.job_id, line)
                is_answered = self._index.has_answer(answer_id) or self._has_lasting_error(line, error_id)
                self._index.add_line(line, answer_id, error_id, is_answered)
                self.progress.num_lines += is_answered
                total += 1
        if not total and self.progress.num_parts:  # A failed export must not cost an unfinished job all its answers.
            raise self._cannot_resume(f"its input {self._input_location} is now empty")
        if self.progress.num_lines < total:
            self._prepare_output()
        return total

    def _has_lasting_error(self, line: Line, error_id: str) -> bool:
        """True if the line has failed, unless that was for want of an adapter which can be read now."""
        if (answer := self._index.answer(error_id)) is None:
            return False
        model = read_model(line.fields or {}) if answer["error"].get("param") == "model" else None
        return model is None or self._adapter_digest(model) is None

    def _prepare_output(self) -> None:
        if not self._is_prepared:
            with storage.explaining(f"write {self._destination.location}", ConfigError):
                self._destination.prepare_output()
            self._is_prepared = True

    def unanswered_lines(self) -> Iterator[Line]:
        """Yields the lines for which `match_input` found no answer, as they were then."""
        return self._index.unanswered_lines()

    def record_adapters(self, digests: dict[str, str]) -> None:
        """Records the loaded adapters' digests, and raises ConfigError if one differs from an earlier record."""
        for name, current in digests.items():
            if not is_same_digest(self.progress.adapters.setdefault(name, current), current):
                raise self._has_changed([f"the adapter {name!r}"])

    def record_engine(self, **facts: Any) -> None:
        """Records facts about the started engine.

        If one differs from an earlier run's, an unfinished job raises ConfigError, and a finished one begins again.
        """
        if changed := [name for name, value in facts.items() if self.progress.engine.setdefault(name, value) != value]:
            if not self.progress.complete:
                raise self._has_changed(changed)
            self.progress = Progress(self.progress.identity, engine=facts)
            self.match_input()

    def _save(self, progress: Progress) -> None:
        content = json.dumps({"version": FORMAT_VERSION, **asdict(progress)}, indent=1)
        self._destination.write_state("state.json", [content.encode()])

    def _add_part(self, content: Iterator[bytes], num_new_lines: int) -> None:
        self._destination.write_state(_part_name(self.progress.num_parts), content)
        self.progress.num_parts += 1
        self.progress.num_lines += num_new_lines
        self.progress.complete = False
        self._save(self.progress)

    def append(self, answers: list[Answer]) -> None:
        """Saves these output lines as the next part."""
        with self._writing():
            self._add_part(map(encode_answer, answers), len(answers))
            for answer in answers:
                self._index.add_answer(answer["id"], answer)

    def finish(self) -> Totals:
        """Writes the output unless it is right already, and deletes the parts. Every line must have been answered."""
        totals = Totals()
        expected = hashlib.sha256()
        with self._writing():
            for text in self._index.output():
                totals.count(json.loads(text))
                expected.update(text)
            if _file_digest(self._destination.location) != expected.digest():
                self._prepare_output()
                if self._destination.writes_in_place:  # The output may hold the only copy of earlier answers.
                    self._add_part(self._index.output(), 0)
                self._destination.write_output(self._index.output())
            self.progress.num_parts = 0
            self.progress.complete = True
            self._save(self.progress)
            self._destination.remove_state(_PART_PREFIX)
        return totals


def _part_name(number: int) -> str:
    return f"{_PART_PREFIX}{number:08}.jsonl"


def _read(locations: list[str]) -> Iterator[Answer]:
    """Yields all that has the form of an output line in these files. A missing file has nothing."""
    for location in locations:
        with suppress(FileNotFoundError), open_to_read(location) as file:
            yield from filter(None, map(decode_answer, file))


def _file_digest(location: str) -> bytes | None:
    with suppress(FileNotFoundError), open_to_read(location) as file:
        return hashlib.file_digest(file, "sha256").digest()
    return None
