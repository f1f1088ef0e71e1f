"""Writes one replica's answers to files, and deletes the oldest files of all replicas beyond the limits."""

import time
import uuid
from collections import deque
from dataclasses import dataclass

from .archive import Archive, FileName, Size, folder_of, num_newest_within
from .file_format import Origin, encode_file

_FILES_PER_SAMPLE = 16  # A file is full at this fraction of an adapter's limit, which is also how finely it is pruned.
_SAMPLES_IN_MEMORY = 2  # The files that are not full yet hold at most this many times an adapter's limit together.
_SAMPLES_IN_STORAGE = 128
_MAX_FILES = 2**15


@dataclass(frozen=True, slots=True)
class Entry:
    """An answer that is ready to be written."""

    origin: Origin
    json: bytes
    size: Size


@dataclass(frozen=True, slots=True)
class _OpenFile:
    """A written file that is not full. It is replaced by a longer one, so that slow traffic makes few files."""

    name: FileName
    entries: list[Entry]


class Writer:
    """Blocks on storage, so only the recorder's thread uses it. `limit` bounds what is stored for each adapter."""

    def __init__(self, archive: Archive, limit: Size) -> None:
        self._archive = archive
        self._limit = limit
        self._id = uuid.uuid4().hex[:12]
        self._open_files: dict[str, _OpenFile] = {}  # The key is the subfolder. The least recently written comes first.
        self._in_memory = Size()

    def probe(self) -> None:
        """Tries each kind of call that recording makes, and raises the error of the first that fails."""
        name = f".probe-{self._id}"
        self._archive.write(name, b"")
        self._archive.delete([name])
        self._archive.folders()

    def write(self, entries: deque[Entry]) -> None:
        """Writes one adapter's entries. Those that are still in the queue after an error have not been written."""
        folder = folder_of(entries[0].origin.adapter_digest)
        stored = set(self._archive.files(folder))
        if folder in self._open_files and self._open_files[folder].name not in stored:
            self._close(folder)  # Answers that somebody has deleted must not come back.
        try:
            while entries:
                self._write_file(folder, entries, stored)
        finally:
            while not self._in_memory.fits(self._limit.times(_SAMPLES_IN_MEMORY)):
                self._close(next(iter(self._open_files)))
        names = sorted(stored)
        self._archive.delete(names[: len(names) - num_newest_within([name.size for name in names], self._limit)])

    def _write_file(self, folder: str, entries: deque[Entry], stored: set[FileName]) -> None:
        """Writes the open file with as many more entries as fit, or else begins a new one. It updates `stored`."""
        full = self._limit.times(1 / _FILES_PER_SAMPLE)
        earlier = self._open_files.get(folder)
        if earlier and not earlier.name.size.plus(entries[0].size).fits(full):
            earlier = None
        added: list[Entry] = []
        size = earlier.name.size if earlier else Size()
        for entry in entries:
            if added and not size.plus(entry.size).fits(full):
                break
            added.append(entry)
            size = size.plus(entry.size)
        content = [*earlier.entries, *added] if earlier else added
        name = FileName(time.time_ns(), self._id, size, folder)
        self._archive.write(name, encode_file(added[-1].origin, [entry.json for entry in content]))
        stored.add(name)
        for _ in added:
            entries.popleft()
        self._close(folder)
        self._open_files[folder] = _OpenFile(name, content)
        self._in_memory = self._in_memory.plus(size)
        if earlier:
            self._archive.delete([earlier.name])
            stored.remove(earlier.name)

    def _close(self, folder: str) -> None:
        if file := self._open_files.pop(folder, None):
            self._in_memory = self._in_memory.minus(file.name.size)

    def prune_all(self) -> None:
        """Bounds the storage of all adapters together. This is what ends the answers of adapters that are gone."""
        folders = self._archive.folders()
        names = sorted(name for folder in folders for name in self._archive.files(folder))
        num_kept = num_newest_within([name.size for name in names], self._limit.times(_SAMPLES_IN_STORAGE))
        num_deleted = len(names) - min(num_kept, _MAX_FILES)
        self._archive.delete(names[:num_deleted])
        for folder in {name.folder for name in names[:num_deleted]}:
            self._archive.delete_if_empty(folder)
