"""The files under a recording's location, which is a folder or an S3 prefix.

The base model and each version of an adapter have a subfolder. A file never changes: a replica adds to one by writing
a longer file under a new name. That name gives the file's age and size, so a listing is enough to bound the storage.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...core.storage_faults import is_wrong_path
from .. import storage
from ..engine.identity import digest

BASE_FOLDER = "base"
_FOLDER = re.compile(rf"{BASE_FOLDER}|adapter-[0-9a-f]{{32}}")
_FILE = re.compile(r"(\d{20})-([0-9a-f]+)-([1-9]\d*)-([1-9]\d*)\.json(\.partial)?", re.ASCII)
_PARTIAL = ".partial"


class Size(NamedTuple):
    """An amount of answers, or a limit on it. The tokens include the prompts'."""

    num_answers: int = 0
    num_tokens: int = 0

    def plus(self, other: "Size") -> "Size":
        return Size(self.num_answers + other.num_answers, self.num_tokens + other.num_tokens)

    def minus(self, other: "Size") -> "Size":
        return Size(self.num_answers - other.num_answers, self.num_tokens - other.num_tokens)

    def times(self, factor: float) -> "Size":
        return Size(int(self.num_answers * factor), int(self.num_tokens * factor))

    def fits(self, limit: "Size") -> bool:
        return self.num_answers <= limit.num_answers and self.num_tokens <= limit.num_tokens


def num_newest_within(sizes: list[Size], limit: Size) -> int:
    """Returns how many items from the end of a list fit the limit together. The last one always counts."""
    total = Size()
    for count, size in enumerate(reversed(sizes)):
        total = total.plus(size)
        if count and not total.fits(limit):
            return count
    return len(sizes)


def folder_of(adapter_digest: str | None) -> str:
    return BASE_FOLDER if adapter_digest is None else f"adapter-{digest(adapter_digest)[:32]}"


@dataclass(frozen=True, slots=True, order=True)
class FileName:
    """The parts of a file's name. They sort from the oldest file to the newest."""

    written_ns: int
    writer: str  # Each start of a replica draws its own.
    size: Size
    folder: str
    is_partial: bool = False  # True for a local file that is being written, or whose writer was killed.

    def __str__(self) -> str:
        stem = f"{self.written_ns:020}-{self.writer}-{self.size.num_answers}-{self.size.num_tokens}"
        return f"{self.folder}/{stem}.json{_PARTIAL if self.is_partial else ''}"


class Archive:
    """Lists, reads, writes and deletes the files. It never touches one whose name has another form."""

    def __init__(self, location: str) -> None:
        self.location = storage.absolute(location)
        self._store, self._root = storage.open_store(self.location)
        self._is_local = not storage.is_url(location)

    def _names_in(self, path: str) -> list[str]:
        try:
            return [entry.rpartition("/")[2] for entry in self._store.ls(path, detail=False)]
        except OSError as error:
            if is_wrong_path(error):
                return []
            raise

    def folders(self) -> list[str]:
        return sorted(filter(_FOLDER.fullmatch, self._names_in(self._root)))

    def files(self, folder: str) -> list[FileName]:
        """Returns a subfolder's files, the oldest first."""
        matches = filter(None, map(_FILE.fullmatch, self._names_in(f"{self._root}/{folder}")))
        return sorted(FileName(int(m[1]), m[2], Size(int(m[3]), int(m[4])), folder, bool(m[5])) for m in matches)

    def read(self, name: FileName) -> bytes:
        content: bytes = self._store.cat_file(f"{self._root}/{name}")
        return content

    def write(self, name: FileName | str, content: bytes) -> None:
        """Writes a file whole or not at all. Only its owner can read a local one."""
        if not self._is_local:
            self._store.pipe_file(f"{self._root}/{name}", content)
            return
        path = Path(self._root, str(name))
        partial = path.with_name(path.name + _PARTIAL)
        for folder in (Path(self._root), path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda file_name, flags: os.open(file_name, flags, 0o600)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, names: Iterable[FileName | str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):  # Another replica may have been first.
                self._store.rm_file(f"{self._root}/{name}")

    def delete_if_empty(self, folder: str) -> None:
        """Removes an empty subfolder from a disk. On S3, it has gone with its last file."""
        if self._is_local:
            with suppress(OSError):
                Path(self._root, folder).rmdir()
