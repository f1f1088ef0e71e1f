"""Finds a model's files, in a folder or on the hub."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

from ..core.errors import ModelError, ModelStorageError, OutriderError, StorageError, first_line
from ..core.files import read_json
from ..core.model_spec import HubAccess, ModelSource
from ..core.storage_faults import is_folder, readable_size
from .download_log import DownloadLog

logger = logging.getLogger(__name__)

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CONFIG_FILES = {"model": "config.json", "adapter": "adapter_config.json", "tokenizer": "tokenizer_config.json"}
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]


@contextmanager
def _hub_errors(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    """Turns the errors of the hub's client into a ModelError that says what to do.

    It is a StorageError too, unless the hub has answered that the files do not exist, or offline mode is on.
    """
    try:
        yield
    except errors.GatedRepoError:
        raise ModelStorageError(f"{kind} {name!r} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{kind} {name!r} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"{kind} {name!r} is neither a folder nor on the hub; a private one needs HF_TOKEN") from None
    except errors.HFValidationError:
        raise ModelError(f"{kind} {name!r} is neither a folder nor a valid hub name") from None
    except errors.LocalEntryNotFoundError as error:
        why = "offline mode is on" if constants.HF_HUB_OFFLINE else first_line(error.__cause__ or error)
        error_type = ModelError if constants.HF_HUB_OFFLINE else ModelStorageError
        raise error_type(f"{kind} {name!r} is not a folder, is not cached, and cannot be fetched: {why}") from None
    except OutriderError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and the disk each have their own error types.
        raise ModelStorageError(f"cannot fetch {kind} {name!r}: {first_line(error)}") from error


def snapshot(name: str, revision: str | None, patterns: list[str], kind: str = "model", subfolder: str = "") -> Path:
    """Downloads the matching files of one commit, and returns their folder in the hub's cache, named after the commit.

    As in transformers, the commit is the one from which the config is served. A mirror's listing of a branch may name
    another, whose files it does not have. The config and the patterns are looked for in `subfolder`.
    """
    config = PurePosixPath(subfolder, _CONFIG_FILES[kind])
    patterns = [str(PurePosixPath(subfolder, pattern)) for pattern in patterns]
    with _hub_errors(name, revision, kind), disable_progress_bars():
        try:
            config_path = Path(huggingface_hub.hf_hub_download(name, str(config), revision=revision))
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"{kind} {name!r} has no {config}") from None
        folder = config_path.parents[len(config.parts) - 1]
        if constants.HF_HUB_OFFLINE:  # The cache may hold only some of the files.
            return folder
        try:
            _download_listed(name, folder.name, patterns)
        except Exception as error:
            # transformers fills the cache without a listing, and runs a model from it while the hub is down.
            if kind != "model" or _is_listed(name, folder.name) or [*folder.iterdir()] == [config_path]:
                raise
            logger.warning("The hub did not list the files of %s, so its cached ones are used: %s", name, error)
        return folder


def _is_listed(name: str, commit: str) -> bool:
    """True if the hub's cache holds the list of a commit's files."""
    try:
        huggingface_hub.get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _download_listed(name: str, commit: str, patterns: list[str]) -> None:
    """Downloads all matching files, or raises the reason why it could not."""
    huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns)
    if not _is_listed(name, commit):  # If the listing fails, `snapshot_download` returns what is cached in silence.
        hub_api = huggingface_hub.HfApi()
        for filename in filter_repo_objects(hub_api.list_repo_files(name, revision=commit), allow_patterns=patterns):
            huggingface_hub.hf_hub_download(name, filename, revision=commit)


def _is_read(filename: str) -> bool:
    """False for the small files that trainers leave beside a model, which may be unreadable without harm."""
    configs = ("config.", "generation_config.", "hf_quant_config.", "quantize_config.")
    return filename.startswith((*configs, "tokenizer", "chat_template.", "special_tokens_map."))


def resolve(name: str, revision: str | None = None) -> tuple[ModelSource, Path]:
    """Pins a model to one commit, and returns a local folder with its configuration and tokenizer."""
    folder = Path(os.path.expanduser(name))
    if is_folder(folder):
        if revision is not None:
            raise ModelError(f"revision={revision!r} applies to hub names, but {name} is a folder")
        for path in (path for pattern in _SMALL_FILES for path in folder.glob(pattern) if _is_read(path.name)):
            readable_size(path)
        return ModelSource(str(folder.absolute())), folder.absolute()
    folder = snapshot(name, revision, _SMALL_FILES)
    access = HubAccess(
        commit=folder.name,
        cache_dir=os.path.abspath(constants.HF_HUB_CACHE),
        endpoint=constants.ENDPOINT,
        offline=constants.HF_HUB_OFFLINE,
        token=huggingface_hub.get_token(),
    )
    return ModelSource(name, access), folder


def _find_file(source: ModelSource, filename: str) -> Path | None:
    """Returns the local path of a model's file, downloading it if necessary, or None if there is no such file."""
    hub = source.hub
    if hub is None:
        path = Path(source.name, filename)
        return None if readable_size(path) is None else path
    with _hub_errors(source.name, hub.commit):
        try:
            # The hub's client locks each file, so the workers on a node download it once between them.
            return Path(
                huggingface_hub.hf_hub_download(
                    source.name,
                    filename,
                    revision=hub.commit,
                    cache_dir=hub.cache_dir if os.path.isdir(hub.cache_dir) else None,
                    endpoint=hub.endpoint,
                    token=hub.token,
                    local_files_only=hub.offline,
                    tqdm_class=None if sys.stderr.isatty() else DownloadLog,
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:  # Unless the hub is offline on purpose, it has failed to answer.
            if hub.offline:
                return None
            raise


def has_file(source: ModelSource, filename: str) -> bool:
    return _find_file(source, filename) is not None


def fetch_weights(source: ModelSource) -> list[Path]:
    """Returns the paths of the weight files on this node, downloading them if necessary."""
    if source.is_dummy:
        return []
    try:
        return _find_weights(source)
    except StorageError as failure:
        if source.hub is None:
            raise
        try:  # The hub may have failed to say that it lacks a file which comes before the cached ones.
            return _find_weights(replace(source, hub=replace(source.hub, offline=True)))
        except ModelError:
            raise failure from None


def _auto_gptq_files(source: ModelSource) -> Iterator[str]:
    """Yields the names that AutoGPTQ may have given the weight file, such as gptq_model-4bit-128g.safetensors."""
    if (path := _find_file(source, "quantize_config.json")) is not None:
        config = read_json(path)
        usual = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
        stem = Path(str(config.get("model_file_base_name") or usual)).name
        yield from (f"{stem}.safetensors", f"{stem}.bin")


def read_weight_map(index: Path) -> dict[str, str]:
    """Returns the name of the shard that holds each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise ModelError(f"{index} has no weight_map from tensors to files")
    return weight_map


def _find_shards(source: ModelSource, weight_map: dict[str, str], where: str) -> list[Path]:
    wanted = re.compile(source.tensor_pattern or "")
    paths = []
    for shard in sorted({shard for tensor, shard in weight_map.items() if wanted.search(tensor)}):
        if (path := _find_file(source, shard)) is None:
            raise ModelError(f"{where} lacks {shard}, which its index names")
        paths.append(path)
    return paths


def _find_weights(source: ModelSource) -> list[Path]:
    if source.hub is None and not is_folder(Path(source.name)):
        raise ModelError(f"the model folder {source.name} does not exist here; every worker's node needs it")
    where = source.name if source.hub is None else f"{source.name} (as far as the cache and the hub can provide it)"
    config = _find_file(source, _CONFIG_FILES["model"])
    named = read_json(config).get("transformers_weights") if config else None  # transformers then tries no other file.
    if named is not None and (os.path.isabs(named := str(named)) or ".." in Path(named).parts):
        raise ModelError(f"transformers_weights={named!r} in {config} is not a file inside the model's folder")
    candidates = WEIGHT_FILES if named is None else (named,)
    for filename in chain(candidates, _auto_gptq_files(source)):
        if (path := _find_file(source, filename)) is None:
            continue
        if filename.endswith(".index.json"):
            return _find_shards(source, read_weight_map(path), where)
        # Tools that put an MTP head beside a single file write an index of the two, which the model itself can ignore.
        index = _find_file(source, f"{filename}.index.json") if source.tensor_pattern else None
        weight_map = read_weight_map(index) if index else {}
        return _find_shards(source, weight_map, where) if filename in weight_map.values() else [path]
    raise ModelError(f"{where} has no weights: looked for {', '.join(candidates)}")
