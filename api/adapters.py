"""Adapters by name, over a bounded host cache. They are read in the calling process, since nodes share no disk."""

import asyncio
import os
import time
from collections import OrderedDict
from dataclasses import dataclass

from ..cluster.supervisor import Supervisor
from ..core.config import EngineConfig
from ..core.errors import AdapterError, ConfigError
from ..core.lora_request import LoRARequest
from ..core.requests import AdapterRef
from ..model.adapter import Adapter, read_adapter
from . import storage

_DEFAULT_HOST_CACHE = 8


@dataclass(frozen=True, slots=True)
class _Registration:
    path: str
    digest: str
    read_at: float


@dataclass(slots=True)
class _Cached:
    ref: AdapterRef
    users: int = 0


class AdapterStore:
    def __init__(self, config: EngineConfig, supervisor: Supervisor) -> None:
        self._config, self._supervisor = config, supervisor
        self._capacity = config.options.max_cpu_loras or max(_DEFAULT_HOST_CACHE, config.options.max_loras)
        self._names: dict[str, _Registration] = {}
        self._cache: OrderedDict[str, _Cached] = OrderedDict()  # by digest, least recently used first
        self._turn = asyncio.Lock()  # first come, first served: a stream on cached adapters cannot starve another
        self._reading = asyncio.Lock()  # so that requests which arrive together cause one read
        self._released = asyncio.Event()

    def names(self) -> dict[str, str]:
        return {name: registration.path for name, registration in self._names.items()}

    async def load(self, request: LoRARequest, digest: str | None = None) -> str:
        """Checks and registers the adapter, and returns its digest. Given a digest, it insists on those weights.

        It never waits for room: what is not cached is read again when it is used.
        """
        registration, adapter = await self._register(request, time.monotonic(), digest)
        if adapter is not None and adapter.digest not in self._cache and self._make_room():
            self._keep(adapter)
        return registration.digest

    def unload(self, name: str) -> None:
        """Requests that are under way keep their weights."""
        if name not in self._names:
            raise AdapterError(f"adapter {name!r} is not loaded")
        self._drop_if_unwanted(self._names.pop(name).digest)

    async def acquire(self, request: LoRARequest) -> AdapterRef:
        asked_at = time.monotonic()
        async with self._turn:
            registration, adapter = await self._register(request, asked_at)
            digest = registration.digest
            if digest not in self._cache:
                adapter = adapter or await self._read(request.lora_name, registration.path, digest)
                while digest not in self._cache:
                    if self._make_room():
                        self._keep(adapter)
                    else:
                        self._released.clear()
                        await self._released.wait()
            self._cache[digest].users += 1
            return self._cache[digest].ref

    def release(self, ref: AdapterRef) -> None:
        self._cache[ref.digest].users -= 1
        self._cache.move_to_end(ref.digest)
        self._drop_if_unwanted(ref.digest)
        self._released.set()

    async def _register(
        self, request: LoRARequest, asked_at: float, digest: str | None = None
    ) -> tuple[_Registration, Adapter | None]:
        """Also returns the weights, if they had to be read."""
        name = request.lora_name
        if not self._config.options.enable_lora:
            raise AdapterError(f"adapter {name!r} cannot be used: the engine was started without enable_lora")
        if not request.lora_path and name not in self._names:
            raise AdapterError(f"adapter {name!r} is not loaded, and the request gives no lora_path")
        path = storage.absolute(os.fspath(request.lora_path)) if request.lora_path else self._names[name].path

        def current() -> _Registration | None:
            if (known := self._names.get(name)) is None or known.path != path:
                return None
            if digest is not None:
                return known if known.digest == digest and digest in self._cache else None
            return known if not request.load_inplace or known.read_at > asked_at else None

        if known := current():
            return known, None
        async with self._reading:
            if known := current():
                return known, None
            read_at = time.monotonic()
            adapter = await self._read(name, path, digest)
            replaced = self._names.get(name)
            self._names[name] = _Registration(path, adapter.digest, read_at)
            if replaced is not None:
                self._drop_if_unwanted(replaced.digest)
            return self._names[name], adapter

    async def _read(self, name: str, path: str, digest: str | None) -> Adapter:
        def read() -> Adapter:
            with storage.adapter_folder(path) as folder:
                return read_adapter(folder, self._config.target)

        try:
            adapter = await asyncio.to_thread(read)
            if digest not in (None, adapter.digest):
                raise AdapterError(f"the files at {path} have changed since it was loaded; load_inplace replaces it")
            for table in adapter.tables:
                if not await self._supervisor.has_table(table):
                    raise AdapterError(f"it replaces the model's {table.module} table, which is not supported")
        except (AdapterError, ConfigError, OSError) as error:
            error_type = type(error) if isinstance(error, AdapterError) else AdapterError
            raise error_type(f"adapter {name!r}: {error}") from None
        return adapter

    def _keep(self, adapter: Adapter) -> None:
        self._cache[adapter.digest] = _Cached(AdapterRef(adapter.digest, self._supervisor.share(adapter)))

    def _make_room(self) -> bool:
        unused = next((digest for digest, cached in self._cache.items() if not cached.users), None)
        if len(self._cache) == self._capacity and unused is not None:
            del self._cache[unused]
        return len(self._cache) < self._capacity

    def _drop_if_unwanted(self, digest: str) -> None:
        cached = self._cache.get(digest)
        if cached and not cached.users and all(other.digest != digest for other in self._names.values()):
            del self._cache[digest]
