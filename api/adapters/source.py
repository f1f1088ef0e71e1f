"""Where an adapter's files are: in a folder, under an S3 prefix, or on the hub."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...core.config import EngineConfig
from ...core.errors import AdapterError, AdapterNotFoundError, EngineError, ModelError
from ...model import hub
from ...model.adapters.files import WEIGHT_FILES
from ...model.adapters.reader import read_digest
from .. import storage
from ..inputs.tokenizer_info import TOKENIZER_INFO_FILES, files_digest

ADAPTER_FILES = (*WEIGHT_FILES, *TOKENIZER_INFO_FILES)  # all that is looked at
_DEFAULT_MAX_BYTES = 4 * 2**30
_MAX_TEXT_BYTES = 2**27  # of a config or a tokenizer, which take many times their size once parsed
_HUB = "hf://"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def locate(path: str) -> str:
    """A name is the hub's only if its first part is no folder here, so that a mistyped path is not looked up there."""
    is_on_hub = _HUB_NAME.fullmatch(path) and not os.path.isdir(path) and not os.path.isdir(path.partition("/")[0])
    return _HUB + path if is_on_hub else storage.absolute(path)


def _check_sizes(sizes: Mapping[str, int], config: EngineConfig) -> None:
    limit = config.options.max_adapter_bytes or max(_DEFAULT_MAX_BYTES, config.target.spec.weight_bytes("float32"))
    if (total := sum(sizes.values())) > limit:
        raise AdapterError(f"its files hold {total} bytes, more than max_adapter_bytes={limit}")
    for name, size in sizes.items():
        if size > _MAX_TEXT_BYTES and not name.endswith((".safetensors", ".bin")):
            raise AdapterError(f"its {name} has {size} bytes; the limit is {_MAX_TEXT_BYTES}")


@contextmanager
def adapter_folder(location: str, config: EngineConfig) -> Iterator[Path]:
    """The adapter's files in a local folder, for as long as the context lasts."""
    if storage.is_url(location) and not location.startswith(_HUB):
        with tempfile.TemporaryDirectory(prefix="outrider-adapter-") as copy:
            _copy(location, copy, config)
            yield Path(copy)
    else:
        folder = _download(location.removeprefix(_HUB)) if location.startswith(_HUB) else Path(location)
        _check_sizes({n: os.path.getsize(folder / n) for n in ADAPTER_FILES if os.path.isfile(folder / n)}, config)
        yield folder


def pinned(location: str, folder: Path) -> str:
    """Where to find the very files of `adapter_folder` again. A hub's snapshot is named after its commit."""
    return f"{location.partition('@')[0]}@{folder.name}" if location.startswith(_HUB) else location


def _download(name: str) -> Path:
    repository, _, revision = name.partition("@")
    try:
        return hub.snapshot(repository, revision or None, list(ADAPTER_FILES), "adapter")
    except ModelError as error:
        raise AdapterNotFoundError(str(error)) from None


def _copy(location: str, folder: str, config: EngineConfig) -> None:
    store, prefix = storage.open_store(location)
    with storage.explaining(f"read {location}", EngineError):  # a fault of the storage is not the request's
        try:
            listed = {entry["name"].rpartition("/")[2]: entry["size"] for entry in store.ls(prefix, detail=True)}
        except FileNotFoundError:
            listed = {}
        except PermissionError:  # it may be allowed to read, but not to list
            listed = {name: store.size(path) for name in ADAPTER_FILES if store.isfile(path := f"{prefix}/{name}")}
        sizes = {name: listed[name] for name in ADAPTER_FILES if listed.get(name)}
        if sizes.keys().isdisjoint(WEIGHT_FILES):
            raise AdapterNotFoundError(f"there is no adapter at {location}")
        _check_sizes(sizes, config)
        for name in sizes:
            store.get_file(f"{prefix}/{name}", f"{folder}/{name}")


def full_digest(of_weights: str, of_tokenizer: str) -> str:
    return f"{of_weights}+{of_tokenizer}"


def digest_at(location: str, config: EngineConfig) -> str:
    """As an engine would find it, but with no engine."""
    with adapter_folder(location, config) as folder:
        return full_digest(read_digest(folder, config.target), files_digest(folder))


def is_same_digest(stored: str | None, current: str | None) -> bool:
    """Older states hold only the first part, that of the LoRA matrices. Any other digest has a "+"."""
    return stored in (current, current and current.partition("+")[0])
