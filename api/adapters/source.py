"""Fetches an adapter's files from a folder, an S3 prefix or the hub."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...core.config import EngineConfig
from ...core.errors import AdapterError, AdapterNotFoundError, ModelError, OutriderError, StorageError
from ...core.files import find_files
from ...core.storage_faults import is_folder, readable_size, reason
from ...model import hub
from ...model.adapters.files import WEIGHT_FILES
from ...model.adapters.reader import read_digest
from ...model.file_versions import Stamp, stamp_of
from .. import storage
from ..inputs.tokenization import TEMPLATE_FOLDER
from ..inputs.tokenizer_info import TOKENIZER_INFO_FILES, files_digest
from .registry import DraftSource

ADAPTER_FILES = (*WEIGHT_FILES, *TOKENIZER_INFO_FILES)  # No file of an adapter is read unless it matches one of these.
# These names are tried where a prefix cannot be listed. They include the named templates that apply unasked.
_KNOWN_NAMES = (
    *(pattern for pattern in ADAPTER_FILES if "*" not in pattern),
    f"{TEMPLATE_FOLDER}/default.jinja",
    f"{TEMPLATE_FOLDER}/tool_use.jinja",
)
_DEFAULT_MAX_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 2**27  # This limits a config or a tokenizer, which takes many times its size once it is parsed.
_HUB = "hf://"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(/\w[\w.=+-]*)*(@[\w./-]+)?")  # owner/name[/subfolder][@revision]
_CONFIG = "adapter_config.json"
_DRAFT_FOLDER = "draft"


def locate(path: str) -> str:
    """Returns the absolute path or URL that a `lora_path` stands for.

    `owner/name` means a hub repository only if there is no folder `owner` here, so that a mistyped path is not looked
    up on the hub.
    """
    is_hub_name = _HUB_NAME.fullmatch(path) and not os.path.isdir(path) and not os.path.isdir(path.partition("/")[0])
    return _HUB + path if is_hub_name else storage.absolute(path)


def locate_draft(location: str, draft_path: str | os.PathLike[str] | None, root: str | None = None) -> DraftSource:
    """Returns where to look for the draft of the adapter at `location`: at `draft_path`, or else in `draft/`."""
    if draft_path is not None:
        given = locate(os.fspath(draft_path))
        return DraftSource(given, given, root)
    path, at, revision = location.partition("@") if is_on_hub(location) else (location, "", "")
    return DraftSource(f"{path}/{_DRAFT_FOLDER}{at}{revision}", None, root)


def is_on_hub(location: str) -> bool:
    return location.startswith(_HUB)


def hub_parts(location: str) -> tuple[str, str | None, str]:
    """Splits a location on the hub into its repository, revision and subfolder."""
    path, _, revision = location.removeprefix(_HUB).partition("@")
    parts = Path(path).parts
    return "/".join(parts[:2]), revision or None, "/".join(parts[2:])


def _is_on_s3(location: str) -> bool:
    return storage.is_url(location) and not is_on_hub(location)


def default_max_bytes(config: EngineConfig) -> int:
    return max(_DEFAULT_MAX_BYTES, config.target.spec.weight_bytes("float32"))


def _check_sizes(sizes: Mapping[str, int], config: EngineConfig) -> None:
    limit = config.options.max_adapter_bytes or default_max_bytes(config)
    if (total := sum(sizes.values())) > limit:
        raise AdapterError(f"its files hold {total} bytes, more than max_adapter_bytes={limit}")
    for name, size in sizes.items():
        if size > MAX_TEXT_BYTES and not name.endswith((".safetensors", ".bin")):
            raise AdapterError(f"its {name} has {size} bytes; the limit is {MAX_TEXT_BYTES}")


@contextmanager
def adapter_folder(location: str, config: EngineConfig) -> Iterator[Path]:
    """Yields a local folder that holds the adapter's files for as long as the context lasts."""
    if _is_on_s3(location):
        with tempfile.TemporaryDirectory(prefix="outrider-adapter-") as copy:
            _copy(location, copy, config)
            yield Path(copy)
    else:
        folder = download(location) if is_on_hub(location) else Path(location)
        if not is_folder(folder, AdapterError):
            raise AdapterNotFoundError(f"there is no folder at {folder}")
        sizes = {name: readable_size(folder / name, AdapterError) or 0 for name in _KNOWN_NAMES}
        if not find_files(folder, WEIGHT_FILES):
            raise AdapterNotFoundError(f"there is no adapter at {folder}: it has no {_CONFIG}")
        _check_sizes(sizes | {n: os.path.getsize(folder / n) for n in find_files(folder, ADAPTER_FILES)}, config)
        yield folder


def adapter_paths(folder: Path) -> list[Path]:
    """Returns the paths of the files that are read from an adapter's folder."""
    return [folder / name for name in find_files(folder, ADAPTER_FILES)]


def stamps_in(folder: Path) -> dict[Path, Stamp]:
    return {path: stamp_of(path) for path in adapter_paths(folder)}


def stamp_at(location: str, config: EngineConfig) -> object:
    """Returns a value that changes whenever the adapter's files do, or None if storage cannot tell without a read."""
    with suppress(OutriderError), storage.explaining(f"read {location}", StorageError):
        if _is_on_s3(location):
            store, prefix = storage.open_store(location)
            return store.find(prefix, detail=True) or None  # Each entry has the object's ETag.
        with adapter_folder(location, config) as folder:
            return stamps_in(folder)
    return None


def has_config(location: str) -> bool:
    """True if a folder or an S3 prefix holds an adapter's config. It raises StorageError if storage does not say."""
    store, prefix = storage.open_store(location)
    with storage.explaining(f"read {location}", StorageError):
        return storage.file_size(store, f"{prefix}/{_CONFIG}") is not None


def may_exist(location: str) -> bool:
    """False if storage says that a folder or an S3 prefix holds no adapter."""
    with suppress(StorageError):
        return has_config(location)
    return True


def pinned(location: str, folder: Path) -> str | None:
    """Returns the location of the hub commit whose files are in `folder`, or None if they are not from the hub."""
    if not is_on_hub(location):
        return None
    path = location.partition("@")[0]
    depth = len(Path(path.removeprefix(_HUB)).parts[2:])
    return f"{path}@{folder.parts[-1 - depth]}"


def download(location: str) -> Path:
    repository, revision, subfolder = hub_parts(location)
    try:
        return hub.snapshot(repository, revision, [*ADAPTER_FILES], "adapter", subfolder) / subfolder
    except StorageError as error:
        raise StorageError(str(error)) from None
    except ModelError as error:
        raise AdapterNotFoundError(str(error)) from None


def _copy(location: str, folder: str, config: EngineConfig) -> None:
    store, prefix = storage.open_store(location)
    # A listed file that has gone by the time it is fetched is being replaced, so that can be retried too.
    with storage.explaining(f"read {location}", StorageError):
        try:
            listed = storage.list_folder(store, prefix)
            if TEMPLATE_FOLDER in listed:
                templates = storage.list_folder(store, f"{prefix}/{TEMPLATE_FOLDER}/")
                listed |= {f"{TEMPLATE_FOLDER}/{name}": size for name, size in templates.items()}
        except PermissionError as refusal:
            if "(AccessDenied)" not in reason(refusal):  # The credentials themselves are bad.
                raise
            listed = _probe_files(store, prefix)
        sizes = {n: size for n, size in listed.items() if size and any(fnmatchcase(n, p) for p in ADAPTER_FILES)}
        if sizes.keys().isdisjoint(WEIGHT_FILES):
            raise AdapterNotFoundError(f"there is no adapter at {location}")
        _check_sizes(sizes, config)
        for name in sizes:
            Path(folder, name).parent.mkdir(exist_ok=True)
            store.get_file(f"{prefix}/{name}", f"{folder}/{name}")


def _probe_files(store: Any, prefix: str) -> dict[str, int]:
    """Finds an adapter's files with credentials that may read but not list. S3 then refuses a missing key too."""
    sizes = {}
    for name in _KNOWN_NAMES:
        with suppress(PermissionError):
            sizes[name] = storage.file_size(store, f"{prefix}/{name}") or 0
    store.cat_file(f"{prefix}/{_CONFIG}", end=1)  # If this fails too, the refusals were not about missing keys.
    return sizes


def full_digest(of_weights: str, of_tokenizer: str) -> str:
    """Joins the digests of an adapter's weights and of its tokenizer files. Resume states store the result."""
    return f"{of_weights}+{of_tokenizer}"


def digest_at(location: str, config: EngineConfig) -> str:
    """Returns the digest that an engine would find for the adapter, without starting one."""
    with adapter_folder(location, config) as folder:
        return full_digest(read_digest(folder, config.target), files_digest(folder))


def is_same_digest(stored: str | None, current: str | None) -> bool:
    """Compares a stored digest with a current one. Older resume states hold only the part before the first "+"."""
    return stored in (current, current and current.partition("+")[0])
