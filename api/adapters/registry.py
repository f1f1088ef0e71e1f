"""The one mapping from adapters' names to their files."""

import json
from collections.abc import MutableMapping
from dataclasses import dataclass, field

TokenizerKey = tuple[str, int]
"""The digest of an adapter's tokenizer files and the size of its vocabulary. For the model's own it is ("", 0)."""

_SHARED_FIELDS = ("path", "digest", "on_first_use")
_UNLOADED = "null"  # This entry among the shared changes hides an adapter that every engine loads at start.


@dataclass(frozen=True, slots=True)
class Registration:
    """The version of an adapter that a name stands for."""

    path: str
    digest: str  # It covers the weights and the tokenizer files.
    on_first_use: bool = False  # True if nobody asked for this version, so that new files may replace it.

    # The remaining fields are not shared between engines.
    pinned_path: str | None = field(default=None, compare=False)  # For a hub adapter, it names the commit.
    tokenizer_key: TokenizerKey | None = field(default=None, compare=False)
    read_at: float = field(default=0.0, compare=False)  # This is `time.monotonic()` at the start of the read.


class AdapterRegistry:
    """Maps names to registrations. Any thread may use it. Once it is shared, each call may block on the network."""

    def __init__(self) -> None:
        self._local: dict[str, Registration] = {}
        self._shared: MutableMapping[str, str] | None = None

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def share_changes(self, shared: MutableMapping[str, str]) -> None:
        """Keeps all later changes in a mapping that other engines use too, so that they serve the same adapters."""
        self._shared = shared

    def get(self, name: str) -> Registration | None:
        if self._shared is None or (entry := self._shared.get(name)) is None:
            return self._local.get(name)
        return None if entry == _UNLOADED else Registration(**json.loads(entry))

    def all(self) -> dict[str, Registration]:
        names = dict.fromkeys([*self._local, *(() if self._shared is None else self._shared)])
        return {name: registration for name in names if (registration := self.get(name))}

    def add(self, name: str, registration: Registration) -> None:
        if self._shared is None:
            self._local[name] = registration
        else:
            self._shared[name] = json.dumps({key: getattr(registration, key) for key in _SHARED_FIELDS})

    def remove(self, name: str) -> None:
        if self._shared is None:
            del self._local[name]
        elif name in self._local:
            self._shared[name] = _UNLOADED
        else:
            self._shared.pop(name, None)
