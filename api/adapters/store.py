"""Adapters by name, over a bounded host cache. They are read in the calling process, since nodes share no disk."""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from ...core.errors import AdapterError, ConfigError, OutriderError, first_line
from ...core.lora_request import LoRARequest
from ...core.requests import AdapterRef
from ...model.adapters.reader import read_adapter
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from ..inputs.tokenizer_info import TokenizerInfo, files_digest, read_language
from . import source as adapter_source

_DEFAULT_HOST_CACHE = 8
_MAX_READING = 4  # each holds an adapter that the cache does not count yet

_LanguageKey = tuple[str, int]  # the digest of its files, and its vocabulary's size


@dataclass(frozen=True, slots=True)
class Registration:
    path: str
    pinned_path: str
    digest: str
    language: _LanguageKey
    read_at: float


@dataclass(slots=True)
class _Cached:
    ref: AdapterRef
    language: TokenizerInfo
    users: int = 0


class AdapterStore:
    """It lives on the frontend's loop. A request on a cached adapter never waits for another one to be read."""

    def __init__(self, resolved: Resolved, language: TokenizerInfo, engine: Engine) -> None:
        self._resolved, self._options, self._engine = resolved, resolved.config.options, engine
        self._capacity = self._options.max_cpu_loras or max(_DEFAULT_HOST_CACHE, self._options.max_loras)
        self._names: dict[str, Registration] = {}
        self._cache: OrderedDict[str, _Cached] = OrderedDict()  # by digest, least recently used first
        # Adapters with the same tokenizer files share one, for as long as the cache or a request holds it.
        self._languages: WeakValueDictionary[_LanguageKey, TokenizerInfo] = WeakValueDictionary({("", 0): language})
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._reading, self._waiting_for_room = asyncio.Semaphore(_MAX_READING), asyncio.Semaphore(_MAX_READING)
        self._turn = asyncio.Lock()  # first come, first served: a stream on cached adapters cannot starve another
        self._released = asyncio.Event()

    def names(self) -> dict[str, str]:
        return {name: registration.path for name, registration in self._names.items()}

    async def load(self, request: LoRARequest, digest: str | None = None) -> str:
        """Checks and registers the adapter, and returns its digest. Given a digest, it insists on those weights.

        It never waits for room: what is not cached is read again when it is used.
        """
        return (await self._register(request, time.monotonic(), digest)).digest

    async def language(self, request: LoRARequest) -> TokenizerInfo:
        """It registers the adapter too, so `acquire` does not heed load_inplace again."""
        known = await self._register(request, time.monotonic())
        if (language := self._languages.get(known.language)) is None:
            async with self._alone(request.lora_name):
                language = self._languages.get(known.language) or await self._read_again(request.lora_name, known)
        return language

    def unload(self, name: str) -> None:
        """Requests that are under way keep their weights."""
        if name not in self._names:
            raise AdapterError(f"adapter {name!r} is not loaded")
        self._drop_if_unwanted(self._names.pop(name).digest)

    async def acquire(self, request: LoRARequest, language: TokenizerInfo) -> AdapterRef:
        name, request = request.lora_name, replace(request, load_inplace=False)
        while True:
            known = await self._register(request, 0.0)
            if self._languages.get(known.language) is not language:
                raise AdapterError(f"adapter {name!r} was replaced by one with other tokens while the request waited")
            async with self._turn:
                if (cached := self._cache.get(known.digest)) is not None:
                    cached.users += 1
                    return cached.ref
            async with self._alone(name):
                if known.digest not in self._cache and self._names.get(name) is known:
                    async with self._waiting_for_room:
                        return await self._take_in((await self._read(name, known.path, known))[1])

    def release(self, ref: AdapterRef) -> None:
        self._cache[ref.digest].users -= 1
        self._cache.move_to_end(ref.digest)
        self._drop_if_unwanted(ref.digest)
        self._released.set()

    async def _take_in(self, read: _Cached) -> AdapterRef:
        async with self._turn:
            while not self._keep(read):
                self._released.clear()
                await self._released.wait()
            self._cache[read.ref.digest].users += 1
            return self._cache[read.ref.digest].ref

    @asynccontextmanager
    async def _alone(self, name: str) -> AsyncIterator[None]:
        """So that requests which arrive together cause one read."""
        async with self._name_locks.setdefault(name, asyncio.Lock()):
            yield

    async def _register(self, request: LoRARequest, asked_at: float, digest: str | None = None) -> Registration:
        name = request.lora_name
        if not self._options.enable_lora:
            raise AdapterError(f"adapter {name!r} cannot be used: the engine was started without enable_lora")
        if not request.lora_path and name not in self._names:
            raise AdapterError(f"adapter {name!r} is not loaded, and the request gives no lora_path")
        path = adapter_source.locate(os.fspath(request.lora_path)) if request.lora_path else self._names[name].path

        def current() -> Registration | None:
            if (known := self._names.get(name)) is None or known.path != path:
                return None
            if digest is not None:
                return known if known.digest == digest and digest in self._cache else None
            return known if not request.load_inplace or known.read_at > asked_at else None

        if known := current():
            return known
        async with self._alone(name):
            if known := current():
                return known
            old = self._names.get(name)
            is_known = old is not None and (old.path, old.digest) == (path, digest)
            known, read = await self._read(name, path, old if is_known else None, digest)
            old, self._names[name] = self._names.get(name), known
            if old is not None:
                self._drop_if_unwanted(old.digest)
            self._keep(read)
            return known

    async def _read_again(self, name: str, known: Registration) -> TokenizerInfo:
        _, read = await self._read(name, known.path, known)
        self._keep(read)
        return read.language

    async def _read(
        self, name: str, path: str, known: Registration | None, digest: str | None = None
    ) -> tuple[Registration, _Cached]:
        read_at, target, wanted = time.monotonic(), self._resolved.config.target, known.digest if known else digest

        def read() -> tuple[Registration, _Cached]:
            with adapter_source.adapter_folder(known.pinned_path if known else path, self._resolved.config) as folder:
                adapter = read_adapter(folder, target, self._engine)
                key = files_digest(folder), adapter.vocab_size
                if wanted not in (None, found := adapter_source.full_digest(adapter.digest, key[0])):
                    raise AdapterError(
                        f"the files at {path} have changed since it was loaded; load_inplace replaces it"
                    )
                size = adapter.vocab_size or target.spec.vocab_size
                language = self._languages.get(key) or read_language(folder, size, self._resolved)
                ref = AdapterRef(found, self._engine.share(adapter), adapter.vocab_size)
                registration = Registration(path, adapter_source.pinned(path, folder), found, key, read_at)
                return registration, _Cached(ref, language)

        try:
            async with self._reading:
                registration, cached = await asyncio.to_thread(read)
        except (AdapterError, ConfigError, OSError) as error:
            error_type = type(error) if isinstance(error, AdapterError) else AdapterError
            raise error_type(f"adapter {name!r}: {error}") from None
        except OutriderError:
            raise
        except Exception as error:
            raise AdapterError(f"adapter {name!r} could not be read: {first_line(error)}") from error
        cached.language = self._languages.setdefault(registration.language, cached.language)
        return registration, cached

    def _keep(self, read: _Cached) -> bool:
        """Returns whether it is in the cache now."""
        if read.ref.digest not in self._cache:
            unused = next((digest for digest, cached in self._cache.items() if not cached.users), None)
            if len(self._cache) == self._capacity and unused is not None:
                del self._cache[unused]
            if len(self._cache) < self._capacity:
                self._cache[read.ref.digest] = read
        return read.ref.digest in self._cache

    def _drop_if_unwanted(self, digest: str) -> None:
        cached = self._cache.get(digest)
        if cached and not cached.users and all(other.digest != digest for other in self._names.values()):
            del self._cache[digest]
