"""Fetches the files of an adapter's draft from a folder, an S3 prefix or the hub.

Files are asked for by name, and only directly in the draft's folder. Its subfolder `training/` holds users' prompts.
"""

import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from ...core.config import EngineConfig
from ...core.errors import ConfigError, ModelError, ModelStorageError, OutriderError
from ...core.storage_faults import is_folder, is_wrong_path, readable_size, reason
from ...model import hub
from ...model.file_versions import stamp_of
from .. import storage
from ..inputs.tokenization import TOKENIZER_FILES
from . import source as adapter_source
from .registry import DraftSource

_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = (
    _CONFIG,
    _ADAPTER_CONFIG,
    "hf_quant_config.json",
    "quantize_config.json",
    *(name for name in TOKENIZER_FILES if "*" not in name and not name.startswith("chat_template")),
)


class UnfitDraftError(ModelError):
    """The draft is one that this engine may not run, as opposed to one that is missing or damaged."""


class _File(NamedTuple):
    size: int
    stamp: object  # It changes whenever the file does.


class _LocalFolder:
    """A draft on a disk. With a `root`, no link may lead out of it."""

    def __init__(self, folder: Path, root: str | None = None) -> None:
        self._folder = folder
        self._root = root

    def _real_path(self, name: str) -> Path:
        """Resolves links. The refusal comes before any look at their end, so it does not tell whether that exists."""
        path = Path(os.path.realpath(self._folder / name))
        if self._root is not None and not path.is_relative_to(os.path.realpath(self._root)):
            raise UnfitDraftError(f"{self._folder / name} is a link to outside lora_root")
        return path

    def exists(self) -> bool:
        return os.path.islink(self._folder) or is_folder(self._folder)

    def find(self, names: Iterable[str]) -> dict[str, _File]:
        self._real_path("")
        paths = {name: self._real_path(name) for name in names}
        sizes = {name: readable_size(path) for name, path in paths.items()}
        return {name: _File(size, stamp_of(paths[name])) for name, size in sizes.items() if size is not None}

    def read(self, name: str) -> bytes:
        return self._real_path(name).read_bytes()

    def fetch(self, name: str, copy: Path) -> None:
        """Copies the file. Weights are memory-mapped, so a process whose file is overwritten meanwhile would crash."""
        shutil.copyfile(self._real_path(name), copy / name)


class _HubFolder(_LocalFolder):
    """A draft on the hub. Finding a file downloads it into the hub's cache."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._repository, self._revision, self._subfolder = adapter_source.hub_parts(location)
        self._root = None

    def exists(self) -> bool:
        """Goes by the list of files that came with the adapter, so an adapter without a draft costs no call."""
        with suppress(CachedRepoTreeNotFoundError):
            files = huggingface_hub.get_cached_repo_tree(self._repository, revision=self._revision)
            return any(file.path.startswith(f"{self._subfolder}/") for file in files)
        cached = huggingface_hub.try_to_load_from_cache(
            self._repository, f"{self._subfolder}/{_CONFIG}", revision=self._revision
        )
        return isinstance(cached, str)

    def find(self, names: Iterable[str]) -> dict[str, _File]:
        names = list(names)
        patterns = [glob.escape(name) for name in names]
        snapshot = hub.snapshot(self._repository, self._revision, patterns, subfolder=self._subfolder)
        self._revision = snapshot.name  # All files come from one commit, even if the branch moves meanwhile.
        self._folder = snapshot / self._subfolder
        return super().find(names)

    def fetch(self, name: str, copy: Path) -> None:
        (copy / name).symlink_to(self._real_path(name))

    def pinned(self) -> str:
        self.find([_CONFIG])
        return f"{self._location.partition('@')[0]}@{self._revision}"


class _S3Folder:
    """A draft under an S3 prefix. If the credentials may not list it, each file is asked for."""

    def __init__(self, location: str) -> None:
        self._store, self._prefix = storage.open_store(location)
        self._listed: dict[str, dict[str, Any]] | None = None
        try:
            self._listed = {entry["name"]: entry for entry in self._store.ls(f"{self._prefix}/", detail=True)}
        except PermissionError as refusal:
            if "(AccessDenied)" not in reason(refusal):  # The credentials themselves are bad.
                raise
        except OSError as error:
            if not is_wrong_path(error):
                raise
            self._listed = {}

    def exists(self) -> bool:
        if self._listed is None:
            return self._entry(_CONFIG) is not None
        return any(key.startswith(f"{self._prefix}/") for key in self._listed)

    def _entry(self, name: str) -> dict[str, Any] | None:
        if self._listed is not None:
            return self._listed.get(f"{self._prefix}/{name}")
        with suppress(PermissionError, FileNotFoundError):  # To such credentials, S3 also refuses a missing key.
            return dict(self._store.info(f"{self._prefix}/{name}"))
        return None

    def find(self, names: Iterable[str]) -> dict[str, _File]:
        entries = {name: entry for name in names if (entry := self._entry(name)) and entry["type"] == "file"}
        return {name: _File(int(entry["size"]), entry.get("ETag")) for name, entry in entries.items()}

    def read(self, name: str) -> bytes:
        return bytes(self._store.cat_file(f"{self._prefix}/{name}"))

    def fetch(self, name: str, copy: Path) -> None:
        self._store.get_file(f"{self._prefix}/{name}", str(copy / name))


_Folder = _LocalFolder | _S3Folder


def _open(source: DraftSource) -> _Folder:
    if adapter_source.is_on_hub(source.path):
        return _HubFolder(source.path)
    return _S3Folder(source.path) if storage.is_url(source.path) else _LocalFolder(Path(source.path), source.root)


def _small_files(folder: _Folder) -> dict[str, _File]:
    found = folder.find(_SMALL_FILES)
    if found.pop(_ADAPTER_CONFIG, None) and _CONFIG not in found:
        raise UnfitDraftError("it is a LoRA adapter, and a draft is a whole model or speculator with plain weights")
    if _CONFIG not in found:
        raise ModelError(f"there is no {_CONFIG} to be read there")
    _check_text_sizes(found)
    return found


def _check_text_sizes(files: dict[str, _File]) -> None:
    for name, file in files.items():
        if file.size > adapter_source.MAX_TEXT_BYTES:
            raise UnfitDraftError(f"its {name} has {file.size} bytes; the limit is {adapter_source.MAX_TEXT_BYTES}")


def _weight_files(folder: _Folder) -> dict[str, _File]:
    """Returns the first weight file in transformers' order of preference, or an index with its shards."""
    for name in hub.WEIGHT_FILES:
        if not (found := folder.find([name])):
            continue
        if not name.endswith(".index.json"):
            return found
        _check_text_sizes(found)
        names = _shard_names(name, folder.read(name))
        shards = folder.find(names)
        if missing := [shard for shard in names if shard not in shards]:
            raise ModelError(f"it lacks {missing[0]!r}, which its {name} names")
        return found | shards
    raise ModelError(f"it has no weights: looked for {', '.join(hub.WEIGHT_FILES)}")


def _shard_names(index_name: str, index: bytes) -> list[str]:
    try:
        names = sorted(set(json.loads(index)["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name or name in ("", "..") or "\0" in name]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"its {index_name} has no weight_map from tensors to files") from None
    if outside:
        raise UnfitDraftError(f"its {index_name} names {outside[0]!r}, which is not directly in the draft's folder")
    return names


def has_draft(lora_path: str) -> bool:
    """True if the adapter has a `draft/` folder. Any fault is left for the read of the adapter to report."""
    with suppress(OutriderError), storage.explaining(f"read {lora_path}", ModelError):
        location = adapter_source.locate(lora_path)
        if adapter_source.is_on_hub(location):
            location = adapter_source.pinned(location, adapter_source.download(location)) or location
        return _open(adapter_source.locate_draft(location, None)).exists()
    return False


def with_version(source: DraftSource) -> DraftSource | None:
    """Returns the source with the version that its files now have, or None if an adapter has no `draft/` folder.

    It fetches no weights. A draft on the hub is pinned to a commit, which is its version.
    """
    with storage.explaining(f"read {source.path}", ModelError):
        folder = _open(source)
        if source.given_path is None and not folder.exists():
            return None
        if isinstance(folder, _HubFolder):
            return replace(source, path=folder.pinned(), version="commit")
        files = _small_files(folder) | _weight_files(folder)
    return replace(source, version=hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16])


@contextmanager
def draft_folder(source: DraftSource, config: EngineConfig, with_weights: bool) -> Iterator[Path]:
    """Yields a temporary folder that has copies of the draft's files, or links to them, and nothing else.

    It raises StorageError if the files are written within the context, since such a read could mix two versions.
    """

    def find_files(folder: _Folder) -> dict[str, _File]:
        return _small_files(folder) | (_weight_files(folder) if with_weights else {})

    limit = max(adapter_source.default_max_bytes(config), config.options.max_adapter_bytes or 0)
    with tempfile.TemporaryDirectory(prefix="outrider-draft-") as copy:
        with storage.explaining(f"read {source.path}", ModelError):
            folder = _open(source)
            files = find_files(folder)
            if (total := sum(file.size for file in files.values())) > limit:
                raise UnfitDraftError(f"its files hold {total} bytes; the limit is {limit}, or max_adapter_bytes")
            for name in files:
                folder.fetch(name, Path(copy))
        try:
            yield Path(copy)
        except ConfigError as error:
            raise type(error)(str(error).replace(copy, source.path)) from None
        with storage.explaining(f"read {source.path}", ModelError):
            if not isinstance(folder, _HubFolder) and find_files(_open(source)) != files:
                raise ModelStorageError("its files were being written while they were read")
