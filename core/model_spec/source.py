"""The location of a model's files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class HubAccess:
    """The caller's hub settings. Workers receive them so that each fetches the same commit in the same way."""

    commit: str
    cache_dir: str
    endpoint: str
    offline: bool
    token: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class ModelSource:
    """Where a model's files are."""

    name: str  # The name is a hub name, or the absolute path of a folder.
    hub: HubAccess | None = None
    is_dummy: bool = False  # True if random weights replace the model's own, which are then never fetched
    # A fine-tune's draft has no files on the worker's node. It brings its tensors, and `name` is only for messages.
    tensors: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    tensor_pattern: str | None = None  # If this is set, only the tensors that match it, and their shards, are needed.
