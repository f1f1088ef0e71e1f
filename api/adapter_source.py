"""Where an adapter's files are: in a folder, under an S3 prefix, or on the hub."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.config import RunnerConfig
from ..core.errors import AdapterNotFoundError, EngineError, ModelError
from ..model import hub
from ..model.adapters.files import WEIGHT_FILES
from ..model.adapters.reader import read_digest
from . import storage
from .language import LANGUAGE_FILES, files_digest

ADAPTER_FILES = (*WEIGHT_FILES, *LANGUAGE_FILES)  # all that is looked at
_HUB = "hf://"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def locate(path: str) -> str:
    """A name is the hub's only if its first part is no folder here, so that a mistyped path is not looked up there."""
    is_on_hub = _HUB_NAME.fullmatch(path) and not os.path.isdir(path) and not os.path.isdir(path.partition("/")[0])
    return _HUB + path if is_on_hub else storage.absolute(path)


@contextmanager
def adapter_folder(location: str) -> Iterator[Path]:
    """The adapter's files in a local folder, for as long as the context lasts."""
    if location.startswith(_HUB):
        yield _download(location.removeprefix(_HUB))
    elif storage.is_url(location):
        with tempfile.TemporaryDirectory(prefix="outrider-adapter-") as folder:
            _copy(location, folder)
            yield Path(folder)
    else:
        yield Path(location)


def pinned(location: str, folder: Path) -> str:
    """Where to find the very files of `adapter_folder` again. A hub's snapshot is named after its commit."""
    return f"{location.partition('@')[0]}@{folder.name}" if location.startswith(_HUB) else location


def _download(name: str) -> Path:
    repository, _, revision = name.partition("@")
    try:
        return hub.snapshot(repository, revision or None, list(ADAPTER_FILES), "adapter")
    except ModelError as error:
        raise AdapterNotFoundError(str(error)) from None


def _copy(location: str, folder: str) -> None:
    store, prefix = storage.open_store(location)
    with storage.explaining(f"read {location}", EngineError):  # a fault of the storage is not the request's
        try:
            found = {entry["name"].rpartition("/")[2] for entry in store.ls(prefix, detail=True) if entry["size"]}
        except FileNotFoundError:
            found = set()
        except PermissionError:  # it may be allowed to read, but not to list
            found = {name for name in ADAPTER_FILES if store.isfile(f"{prefix}/{name}")}
        if found.isdisjoint(WEIGHT_FILES):
            raise AdapterNotFoundError(f"there is no adapter at {location}")
        for name in found.intersection(ADAPTER_FILES):
            store.get_file(f"{prefix}/{name}", f"{folder}/{name}")


def full_digest(of_weights: str, of_language: str) -> str:
    return f"{of_weights}+{of_language}"


def digest_at(location: str, target: RunnerConfig) -> str:
    """As an engine would find it, but with no engine."""
    with adapter_folder(location) as folder:
        return full_digest(read_digest(folder, target), files_digest(folder))


def is_same_digest(stored: str | None, current: str | None) -> bool:
    """Older states hold only the first part, that of the LoRA matrices. Any other digest has a "+"."""
    return stored in (current, current and current.partition("+")[0])
