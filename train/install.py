"""Installs a trained draft in its adapter's `draft/` folder, and has a running server take it up."""

import ctypes
import filecmp
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..api import storage
from ..api.adapters.source import is_on_hub, locate, locate_draft, may_exist
from ..core.errors import ConfigError, EngineError, StorageError, name_some
from ..core.storage_faults import is_folder, reason
from .server_client import ServerClient

logger = logging.getLogger(__name__)

_DRAFT = "draft"
_PREVIOUS = "draft.previous"
_CONFIG = "config.json"
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def _locate(adapter_location: str) -> str:
    location = locate(adapter_location)
    if is_on_hub(location):
        raise ConfigError(f"cannot install a draft in {adapter_location}, which is on the hub; use a folder or S3")
    return location


def check_installable(adapter_location: str, server_url: str | None) -> None:
    """Raises an error now, before any training, if `install` or `swap` could not succeed."""
    location = _locate(adapter_location)
    if not may_exist(location):
        raise ConfigError(f"there is no adapter at {location}")
    store, path = storage.open_store(location)
    probe = f"{path}/.probe-{uuid.uuid4().hex}"
    with storage.explaining(f"write to {location}", ConfigError):
        store.pipe_file(probe, b"")
        store.rm_file(probe)
    if server_url is not None:
        server = ServerClient(server_url)
        server.check_can_load(location)
        served = server.served_from(location)
        if served and all(adapter.has_draft_elsewhere for adapter in served.values()):
            raise ConfigError(
                f"the server takes the draft of {name_some(map(repr, served))} from a draft_path, so it would not use "
                f"{location}/{_DRAFT}. Load the adapter without a draft_path, or else train without install"
            )


@contextmanager
def installed_draft(adapter_location: str) -> Iterator[Path | None]:
    """Yields a local folder with the files of the adapter's `draft/`, or None if it has no draft."""
    location = locate_draft(_locate(adapter_location), None).path
    if not storage.is_url(location):
        yield Path(location) if is_folder(Path(location), ConfigError) else None
        return
    store, prefix = storage.open_store(location)
    with tempfile.TemporaryDirectory(prefix="outrider-draft-") as copy:
        with storage.explaining(f"read {location}", StorageError):
            names = _objects_in(store, prefix)
            for name in names:
                store.get_file(f"{prefix}/{name}", f"{copy}/{name}")
        yield Path(copy) if names else None


def install(folder: Path, adapter_location: str) -> None:
    """Makes the files directly in `folder` the adapter's `draft/`. The draft before it is kept in `draft.previous/`."""
    location = _locate(adapter_location)
    with storage.explaining(f"install the draft in {location}", ConfigError):
        files = {path.name: path for path in sorted(folder.glob("[!.]*")) if path.is_file()}
        if _CONFIG not in files:
            raise ConfigError(f"{folder} holds no draft: it has no {_CONFIG}")
        if storage.is_url(location):
            _install_on_s3(files, location)
        else:
            _install_in_folder(files, Path(location))


def swap(server_url: str, adapter_location: str) -> list[str]:
    """Has the server read the adapter and its draft again, and returns the names under which it serves them.

    There are none for an adapter under lora_root that has had no request yet. Its first request reads the new draft.
    A name with a `draft_path` keeps that draft, with which the new one has not been compared.
    """
    server = ServerClient(server_url)
    location = _locate(adapter_location)
    swapped = []
    for name, adapter in server.served_from(location).items():
        if adapter.has_draft_elsewhere:
            logger.warning("The server's adapter %r keeps its draft_path, %r", name, adapter.draft_path)
        else:
            server.load_in_place(name, adapter.path)
            swapped.append(name)
    if any(adapter.draft_path is None for name, adapter in server.served_from(location).items() if name in swapped):
        raise EngineError(f"the server at {server_url} runs no adapter's own draft; start it with --max-drafts")
    return swapped


def _install_in_folder(files: dict[str, Path], adapter: Path) -> None:
    draft = adapter / _DRAFT
    staged = adapter / f".{_DRAFT}-{uuid.uuid4().hex}"
    staged.mkdir()
    try:
        for name, path in files.items():
            with open(shutil.copyfile(path, staged / name), "rb") as copy:
                os.fsync(copy.fileno())
        if not os.path.lexists(draft):
            staged.rename(draft)
            return
        _exchange(staged, draft)
    except Exception:
        _remove(staged)
        raise
    _remove(adapter / _PREVIOUS)
    staged.rename(adapter / _PREVIOUS)


def _remove(path: Path) -> None:
    """Removes a folder or a file, if there is one. It does not follow a link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """Gives each of two folders the other's name. NFS cannot do that in one step, so there `old` is briefly missing."""
    if ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    spare = old.rename(new.with_name(f"{new.name}.old"))
    try:
        new.rename(old)
    except BaseException:
        spare.rename(old)
        raise
    spare.rename(new)


def _objects_in(store: Any, prefix: str) -> list[str]:
    """Returns the names of the objects directly under a prefix. A listing gives a subfolder the size 0."""
    return sorted(name for name, size in storage.list_folder(store, prefix).items() if size)


def _install_on_s3(files: dict[str, Path], location: str) -> None:
    store, adapter = storage.open_store(location)
    draft = f"{adapter}/{_DRAFT}"
    previous = f"{adapter}/{_PREVIOUS}"
    with installed_draft(location) as copy:
        old = {path.name: path for path in copy.iterdir()} if copy else {}
        changed = {name for name in files if name not in old or not filecmp.cmp(files[name], old[name], shallow=False)}
        changed |= old.keys() - files.keys()
        if not changed:
            return
        if _CONFIG in old:  # Without it, these are the remains of a killed install, and the backup is the last draft.
            _put_objects(store, previous, old, {*old, *_objects_in(store, previous)})
        try:
            _put_objects(store, draft, files, changed)
        except BaseException as error:
            with suppress(Exception):
                _put_objects(store, draft, old, changed)
            if old and isinstance(error, Exception):
                kept = f"The draft before it is kept in {location}/{_PREVIOUS}"
                raise StorageError(f"cannot install the draft in {location}: {reason(error)}. {kept}") from error
            raise


def _put_objects(store: Any, prefix: str, files: dict[str, Path], names: set[str]) -> None:
    """Uploads each of `names` that is among the files, and deletes the others.

    S3 replaces one object atomically, which is enough for a draft that differs only in its weights. While several are
    replaced, config.json is absent, so that no reader takes the mixture for a draft.
    """
    if len(names) > 1:
        store.rm_file(f"{prefix}/{_CONFIG}")
        names = names | {_CONFIG}
    for name in sorted(names, key=lambda name: (name == _CONFIG, name)):
        if name in files:
            store.put_file(str(files[name]), f"{prefix}/{name}")
        else:
            store.rm_file(f"{prefix}/{name}")
