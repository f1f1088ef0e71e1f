"""A mapping that all replicas see. It lives in the Ray head's key-value store, so it outlasts any replica."""

from collections.abc import Iterator, MutableMapping

from ..cluster import ray_internals


class SharedState(MutableMapping[str, str]):
    """The entries of that store whose keys begin with one prefix. Deleting a missing name is not an error."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}/".encode()

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode(errors="surrogatepass")

    def __getitem__(self, name: str) -> str:
        value = ray_internals.kv_get(self._key(name))
        if value is None:
            raise KeyError(name)
        return value.decode()

    def __setitem__(self, name: str, value: str) -> None:
        ray_internals.kv_put(self._key(name), value.encode())

    def __delitem__(self, name: str) -> None:
        ray_internals.kv_delete(self._key(name))

    def __iter__(self) -> Iterator[str]:
        keys = ray_internals.kv_keys(self._prefix)
        return (key.removeprefix(self._prefix).decode() for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
