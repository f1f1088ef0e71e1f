"""Finds a model's files, in a folder or on the hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from ..core.errors import ModelError, OutriderError, first_line
from ..core.files import read_json
from ..core.model_spec import HubAccess, ModelSource

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CONFIG_FILES = {"model": "config.json", "adapter": "adapter_config.json"}
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]


@contextmanager
def _hub_errors(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    """Turns the errors of the hub's client into a ModelError that says what to do."""
    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{kind} {name!r} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{kind} {name!r} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(f"{kind} {name!r} is neither a folder nor on the hub; a private one needs HF_TOKEN") from None
    except errors.HFValidationError:
        raise ModelError(f"{kind} {name!r} is neither a folder nor a valid hub name") from None
    except errors.LocalEntryNotFoundError as error:
        why = "offline mode is on" if constants.HF_HUB_OFFLINE else first_line(error.__cause__ or error)
        raise ModelError(f"{kind} {name!r} is not a folder, is not cached, and cannot be fetched: {why}") from None
    except OutriderError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and the disk each have their own error types.
        raise ModelError(f"cannot fetch {kind} {name!r}: {first_line(error)}") from error


def snapshot(name: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Downloads the matching files of one commit, and returns their folder in the hub's cache, named after the commit.

    As in transformers, the commit is the one from which the config is served. A mirror's listing of a branch may name
    another, whose files it does not have.
    """
    with _hub_errors(name, revision, kind), disable_progress_bars():
        try:
            commit = Path(huggingface_hub.hf_hub_download(name, _CONFIG_FILES[kind], revision=revision)).parent.name
        except errors.RemoteEntryNotFoundError:
            raise ModelError(f"{kind} {name!r} has no {_CONFIG_FILES[kind]}") from None
        try:
            return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns))
        except errors.IncompleteSnapshotError as error:  # Offline, the cache may hold only some of the files.
            return Path(error.snapshot_path)


def resolve(name: str, revision: str | None = None) -> tuple[ModelSource, Path]:
    """Pins a model to one commit, and returns a local folder with its configuration and tokenizer."""
    folder = Path(os.path.expanduser(name))
    if os.path.isdir(folder):
        if revision is not None:
            raise ModelError(f"revision={revision!r} applies to hub names, but {name} is a folder")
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
        return path if path.is_file() else None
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
                )
            )
        except errors.EntryNotFoundError:  # The hub lacks the file, or the hub is offline and the cache lacks it.
            return None


def fetch_weights(source: ModelSource) -> list[Path]:
    """Returns the paths of the weight files on this node, downloading them if necessary."""
    if source.is_dummy:
        return []
    if source.hub is None and not os.path.isdir(source.name):
        raise ModelError(f"the model folder {source.name} does not exist here; every worker's node needs it")
    where = source.name if source.hub is None else f"{source.name} (as far as the cache and the hub can provide it)"
    for filename in _WEIGHT_FILES:
        if (path := _find_file(source, filename)) is None:
            continue
        if not filename.endswith(".index.json"):
            return [path]
        weight_map = read_json(path).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise ModelError(f"{path} has no weight_map from tensors to files")
        paths = []
        for shard in sorted(set(weight_map.values())):
            if (path := _find_file(source, shard)) is None:
                raise ModelError(f"{where} lacks {shard}, which its index names")
            paths.append(path)
        return paths
    raise ModelError(f"{where} has no weights: looked for {', '.join(_WEIGHT_FILES)}")
