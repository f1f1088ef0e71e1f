"""The one mapping from adapters' names to the versions that they stand for."""

import json
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache

from ...core.errors import StorageError
from ...core.lora_request import LoRARequest
from .. import storage
from ..timed_calls import TimedCalls

TokenizerKey = tuple[str, int]
"""The digest of an adapter's tokenizer files and the size of its vocabulary. For the model's own it is ("", 0)."""

_SHARED_FIELDS = ("path", "digest", "pinned_path", "checksums")
_UNLOADED = "null"  # This entry among the changes hides an adapter that would otherwise load without being asked for.


@dataclass(frozen=True, slots=True)
class DraftSource:
    """Where an adapter's own draft is, and which version of it the name stands for."""

    path: str  # For a draft on the hub, it names the commit.
    given_path: str | None  # This is the `draft_path` that the user gave, or None for the adapter's `draft/` folder.
    root: str | None = None  # A client chose the path, so no link may lead out of this folder.
    version: str = ""  # An engine reads the files again when this changes. It is empty if they could not be seen.


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Registration:
    """The version of an adapter that a name stands for."""

    path: str  # It is empty for an adapter from memory.
    digest: str  # It covers the weights and the tokenizer files. For an adapter from memory, it is the `copy_id`.
    pinned_path: str | None = field(default=None, compare=False)  # For a hub adapter, it names the commit.
    checksums: Mapping[str, str] = field(default_factory=dict, compare=False)  # They tell which file has changed.
    draft: DraftSource | None = field(default=None, compare=False)

    # The remaining fields are not shared between engines.
    lora_int_id: int | None = field(default=None, compare=False)  # A request with another id asks for new files.
    stamp: object = field(default=None, compare=False)  # This is `source.stamp_at` before the read, if it was taken.
    tokenizer_key: TokenizerKey | None = field(default=None, compare=False)
    read_at: float = field(default=0.0, compare=False)  # This is `time.monotonic()` at the start of the read.
    # An adapter from memory is read again from this request's tensors, as any other is from its path.
    tensor_request: LoRARequest | None = field(default=None, compare=False)

    @property
    def origin(self) -> str | LoRARequest:
        """What the version is read from."""
        return self.tensor_request or self.path

    def has_files_from_before(self, moment: float) -> bool:
        """True if the version comes from files, which may have changed between its read and this moment."""
        return self.tensor_request is None and self.read_at <= moment


def _encode(registration: Registration) -> str:
    draft = {"draft": asdict(registration.draft)} if registration.draft else {}
    return json.dumps({key: getattr(registration, key) for key in _SHARED_FIELDS} | draft)


@lru_cache(4096)
def _decode(entry: str | None) -> Registration | None:
    if entry is None or entry == _UNLOADED:
        return None
    stored = json.loads(entry)  # Replicas of two releases overlap in a rollout, so keys may be missing or unknown.
    draft = None
    if "draft" in stored:
        draft = DraftSource(**{key: value for key, value in stored["draft"].items() if key in DraftSource.__slots__})
    return Registration(**{key: value for key, value in stored.items() if key in _SHARED_FIELDS}, draft=draft)


class LocalRegistry:
    """The names of one engine. Any thread or event loop may use it."""

    def __init__(self) -> None:
        self._registrations: dict[str, Registration] = {}

    def peek(self, name: str) -> Registration | None:
        """Returns what `get` would, or None if that has to be awaited."""
        return self._registrations.get(name)

    def last_seen(self, name: str) -> Registration | None:
        """Returns what the name stood for when the registry last answered, without waiting."""
        return self._registrations.get(name)

    async def get(self, name: str) -> Registration | None:
        return self._registrations.get(name)

    async def all(self) -> dict[str, Registration]:
        return dict(self._registrations)

    async def add(self, name: str, registration: Registration) -> None:
        self._registrations[name] = registration

    async def add_first(self, name: str, registration: Registration) -> Registration | None:
        """Registers the name unless it has a version or was unloaded, and returns what it then stands for."""
        return self._registrations.setdefault(name, registration)

    async def remove(self, name: str, hide: bool = False) -> None:
        """Unloads the name. With `hide`, a shared registry keeps `add_first` from bringing the name back."""
        self._registrations.pop(name, None)


class SharedRegistry:
    """The names of engines that serve the same adapters. It has the methods of `LocalRegistry`.

    `first_versions` holds the version that each name had when an engine first read it, and an entry there never
    changes. `changes` holds what users have loaded or unloaded since, and takes precedence. Both may block on the
    network. While they do not answer, a name stands for what it did when they last answered.
    """

    def __init__(
        self,
        changes: MutableMapping[str, str],
        first_versions: MutableMapping[str, str],
        own_paths: Mapping[str, str],
        own_draft_paths: Mapping[str, str],
    ) -> None:
        """The own paths say where this engine finds the files of `lora_modules`, since nodes may differ in that."""
        self._changes = changes
        self._first_versions = first_versions
        # If the two mappings are one, any entry may be a change, so none is remembered as a first version.
        self._is_separate = first_versions is not changes
        self._own_paths = own_paths
        self._own_draft_paths = own_draft_paths
        self._calls = TimedCalls("the list of adapters")
        self._known_changes: dict[str, str] = {}
        self._known_first_versions: dict[str, str] = {}

    def peek(self, name: str) -> Registration | None:
        return None

    def last_seen(self, name: str) -> Registration | None:
        return self._resolve(name, self._known_changes.get(name))

    async def get(self, name: str) -> Registration | None:
        return self._resolve(name, await self._change_of(name))

    async def is_unloaded(self, name: str) -> bool:
        return await self._change_of(name) == _UNLOADED

    async def has_change(self, name: str) -> bool:
        """True if a user has loaded or unloaded the name. If the two mappings are one, only an unload shows."""
        change = await self._change_of(name)
        return change == _UNLOADED or (change is not None and self._is_separate)

    async def all(self) -> dict[str, Registration]:
        try:
            return await self._calls.optional(self.read_all)
        except StorageError:
            return self._resolve_all(self._known_changes.copy())

    def read_all(self) -> dict[str, Registration]:
        """Returns all names. It blocks until the mappings have answered."""
        if self._is_separate:
            self._known_first_versions |= self._first_versions.items()
        return self._resolve_all(self._read_changes())

    async def follow_changes(self) -> None:
        """Reads the other engines' changes, so that they are known if the mappings stop answering."""
        with suppress(StorageError):
            await self._calls.optional(self._read_changes)

    async def add(self, name: str, registration: Registration) -> None:
        await self._calls.required(self._write_change, name, _encode(registration))

    async def add_first(self, name: str, registration: Registration) -> Registration | None:
        await self._calls.required(self._first_versions.setdefault, name, _encode(registration))
        return await self.get(name)

    async def remove(self, name: str, hide: bool = False) -> None:
        hide = hide or name in self._own_paths or await self._calls.required(self._has_first_version, name)
        await self._calls.required(self._write_change, name, _UNLOADED if hide else None)

    async def _change_of(self, name: str) -> str | None:
        """Returns the name's entry among the changes. Without one, its first version is known afterwards."""
        if name not in self._known_changes and name not in self._known_first_versions:
            return await self._calls.required(self._read, name)
        try:
            return await self._calls.optional(self._read, name)
        except StorageError:
            return self._known_changes.get(name)

    def _read(self, name: str) -> str | None:
        if (change := self._changes.get(name)) is None:
            self._has_first_version(name)
        self._remember(name, change)
        return change

    def _has_first_version(self, name: str) -> bool:
        if self._is_separate and name not in self._known_first_versions and (entry := self._first_versions.get(name)):
            self._known_first_versions[name] = entry
        return name in self._known_first_versions

    def _read_changes(self) -> dict[str, str]:
        changes = dict(self._changes.items())
        self._known_changes = changes.copy()
        return changes

    def _write_change(self, name: str, change: str | None) -> None:
        if change is None:
            self._changes.pop(name, None)
        else:
            self._changes[name] = change
        self._remember(name, change)

    def _remember(self, name: str, change: str | None) -> None:
        if change is None:
            self._known_changes.pop(name, None)
        else:
            self._known_changes[name] = change

    def _resolve_all(self, changes: dict[str, str]) -> dict[str, Registration]:
        names = self._known_first_versions | changes
        return {name: found for name in names if (found := self._resolve(name, changes.get(name)))}

    def _resolve(self, name: str, change: str | None) -> Registration | None:
        if change is not None:
            return _decode(change)
        first = _decode(self._known_first_versions.get(name))
        if first is None or name not in self._own_paths:
            return first
        draft = first.draft and replace(first.draft, path=_own_if_local(first.draft.path, self._own_draft_paths[name]))
        return replace(first, path=_own_if_local(first.path, self._own_paths[name]), draft=draft)


def _own_if_local(first_path: str, own_path: str) -> str:
    return first_path if storage.is_url(first_path) or storage.is_url(own_path) else own_path
