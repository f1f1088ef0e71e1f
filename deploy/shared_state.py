"""A mapping that all replicas see. It lives in the Ray head's key-value store, so it outlasts any replica."""

from collections.abc import Iterator, MutableMapping

from ray.experimental import internal_kv

_NAMESPACE = b"outrider"


class SharedState(MutableMapping[str, str]):
    def __init__(self, prefix: str) -> None:
        self._prefix = f"{prefix}/".encode()

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode(errors="surrogatepass")

    def __getitem__(self, name: str) -> str:
        value: bytes | None = internal_kv._internal_kv_get(self._key(name), namespace=_NAMESPACE)
        if value is None:
            raise KeyError(name)
        return value.decode()

    def __setitem__(self, name: str, value: str) -> None:
        internal_kv._internal_kv_put(self._key(name), value.encode(), namespace=_NAMESPACE)

    def __delitem__(self, name: str) -> None:
        internal_kv._internal_kv_del(self._key(name), namespace=_NAMESPACE)

    def __iter__(self) -> Iterator[str]:
        keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
        return (key.removeprefix(self._prefix).decode() for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)
