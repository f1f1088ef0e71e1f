"""A mapping that all replicas see. It lives in the Ray head's key-value store, so it outlasts any replica."""

from collections.abc import ItemsView, Iterator, MutableMapping

from ..cluster import ray_internals


class SharedState(MutableMapping[str, str]):
    """The entries of that store whose keys begin with one prefix. Deleting a missing name is not an error.

    Each call blocks for up to `ray_internals.KV_TIMEOUT_S`, so an event loop makes it through `TimedCalls`.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}/".encode()

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode(errors="surrogatepass")

    def _name(self, key: bytes) -> str:
        return key.removeprefix(self._prefix).decode(errors="surrogatepass")

    def __getitem__(self, name: str) -> str:
        value = ray_internals.kv_get(self._key(name))
        if value is None:
            raise KeyError(name)
        return value.decode()

    def __setitem__(self, name: str, value: str) -> None:
        ray_internals.kv_put(self._key(name), value.encode())

    def __delitem__(self, name: str) -> None:
        ray_internals.kv_delete(self._key(name))

    def setdefault(self, name: str, value: str, /) -> str:
        """Works as a dict's does. Of replicas that call it at the same time, all get the same value."""
        ray_internals.kv_put(self._key(name), value.encode(), overwrite=False)
        return self[name]

    def items(self) -> ItemsView[str, str]:
        """Returns a copy of the entries, in two calls to the head however many there are."""
        keys = ray_internals.kv_keys(self._prefix)
        found = ray_internals.kv_get_many(keys) if keys else {}
        return {self._name(key): value.decode() for key, value in found.items()}.items()

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __iter__(self) -> Iterator[str]:
        return map(self._name, ray_internals.kv_keys(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)
