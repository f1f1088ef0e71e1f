"""Looks adapters up and reads them. They are read in the calling process, because the nodes share no disk."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from ...core.errors import (
    AdapterError,
    AdapterNotFoundError,
    AdapterStorageError,
    EngineError,
    OutriderError,
    StorageError,
    first_line,
)
from ...core.lora_request import LoRARequest, without_tensors
from ...core.requests import AdapterRef, DraftRef
from ...core.storage_faults import explain
from ...model.adapters.reader import read_adapter
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from ..inputs.tokenizer_info import TokenizerInfo, files_digest, read_tokenizer_info
from . import source, tensors
from .cache import CachedAdapter, HostCache, share_adapter
from .checked_files import checked_files
from .draft_store import Draft, DraftStore
from .lease import AdapterLease
from .registry import LocalRegistry, Registration, SharedRegistry, TokenizerKey

logger = logging.getLogger(__name__)

_DEFAULT_HOST_CACHE = 8
_MAX_READING = 4  # Each read holds an adapter in memory that the cache does not count yet.


def _has_path(registration: Registration, request: LoRARequest) -> bool:
    return registration.path == source.locate(os.fspath(request.lora_path))


def _has_draft_path(registration: Registration, request: LoRARequest) -> bool:
    """False if the request names another draft than the registered one. Without a `draft_path`, it takes any."""
    if request.draft_path is None:
        return True
    given_path = registration.draft.given_path if registration.draft else None
    return given_path == source.locate(os.fspath(request.draft_path))


def _if_meant(registration: Registration | None, request: LoRARequest) -> Registration | None:
    """Returns the registration, unless the request asks for new files: by another path, or as in vLLM by another id."""
    if registration is None:
        return None
    has_same_id = registration.lora_int_id in (None, request.lora_int_id)
    if not request.lora_path:  # A name is enough for files, but each version from memory has its own id.
        return registration if has_same_id or registration.tensor_request is None else None
    return registration if has_same_id and _has_path(registration, request) else None


class AdapterStore:
    """Leases adapters to requests. A request never waits for a read if its own adapter is cached.

    `find` and `lease_from_memory` run on the caller's thread. All other methods run on the frontend's event loop.
    """

    def __init__(
        self,
        resolved: Resolved,
        model_tokenizer: TokenizerInfo,
        engine: Engine,
        set_draft: Callable[[Iterable[int], DraftRef | None], None],
    ) -> None:
        self._resolved = resolved
        self._options = resolved.config.options
        self._engine = engine
        self.registry: LocalRegistry | SharedRegistry = LocalRegistry()
        self.cache = HostCache(self._options.max_cpu_loras or max(_DEFAULT_HOST_CACHE, self._options.max_loras))
        self.drafts = DraftStore(resolved, engine, lambda name: self.registry.last_seen(name), set_draft)
        # Adapters with the same tokenizer files share one tokenizer, for as long as the cache or a lease holds it.
        self.tokenizers: WeakValueDictionary[TokenizerKey, TokenizerInfo] = WeakValueDictionary()
        self.tokenizers["", 0] = model_tokenizer
        # These versions from memory are held by a name, a lease or the cache. The key is the digest.
        self._tensor_versions: WeakValueDictionary[str, Registration] = WeakValueDictionary()
        self._expiring = tensors.ExpiringNames()
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._reading = asyncio.Semaphore(_MAX_READING)
        self._waiting_for_room = asyncio.Semaphore(_MAX_READING)

    def find(self, request: LoRARequest, verify: bool = False) -> AdapterLease | None:
        """Returns what `lease` would, or None if that needs a read or a shared registry."""
        if request.tensors is not None:
            return self._find_tensors(request, request.load_inplace)
        registration = None if request.load_inplace else _if_meant(self.registry.peek(request.lora_name), request)
        if registration is None or not _has_draft_path(registration, request):
            return None
        return self.lease_from_memory(request, registration, verify)

    async def add(self, request: LoRARequest, verify: bool = False, on_first_use: bool = False) -> None:
        """Reads an adapter ahead of its first request, and its draft too if the host cache has room for that."""
        if request.tensors is None:
            await self.lease(request, verify, on_first_use)
        else:
            await self._lease_tensors(request, is_forced=True)
        self._expiring.forget(request.lora_name)
        await self.drafts.wait_for(request.lora_name)

    async def load(self, name: str, path: str, draft_path: str | None, root: str, in_place: bool) -> None:
        """Registers a client's adapter once its whole draft has been read, so a bad draft changes nothing."""
        draft = await self.drafts.read_now(name, source.locate_draft(path, draft_path, root), in_place)
        async with self._name_lock(name):
            registration, adapter = await self._read(name, path)
            await self._register(name, registration, draft)
            await self._cache(name, adapter)

    async def lease(
        self, request: LoRARequest, verify: bool = False, on_first_use: bool = False, root: str | None = None
    ) -> AdapterLease:
        """Returns a lease on the request's adapter, which it reads and registers if it is new or to be replaced.

        With `verify`, an evicted adapter is read again now and not when it is pinned, so changed files are refused
        before an answer has begun. With `on_first_use`, a version that the name has got in the meantime is kept.
        With `root`, the links of a new adapter's draft must stay in that folder. This never waits for room in the
        cache, or for a draft's weights.
        """
        if request.tensors is not None:
            return await self._lease_tensors(request, request.load_inplace)
        name = request.lora_name
        asked_at = time.monotonic()
        self._check_enabled(name)
        on_arrival = None if request.load_inplace else await self._registered(request)
        is_unchanged = on_arrival is not None and _has_draft_path(on_arrival, request)
        if on_arrival and is_unchanged and (lease := self.lease_from_memory(request, on_arrival, verify)):
            return lease
        async with self._name_lock(name):
            stamp = await self._take_id_if_unchanged(request)
            # The name may have been unloaded while the request waited for the lock. It is served all the same.
            registration = await self._registered(request) or on_arrival
            if registration is None and not request.lora_path:
                raise _not_loaded(request, self.registry.peek(name), name in self._expiring.expired)
            if registration is None or (request.load_inplace and registration.has_files_from_before(asked_at)):
                registration, adapter = await self._read_new(request, registration, on_first_use, stamp, root)
            else:
                if not _has_draft_path(registration, request):
                    draft = await self._find_draft(request, registration)
                    registration = await self._register(name, registration, draft)
                if lease := self.lease_from_memory(request, registration, verify):
                    return lease
                _, adapter = await self._read(name, registration.origin, registration)
            await self._cache(name, adapter)
            return AdapterLease(request, registration, adapter.tokenizer_info)

    def _check_enabled(self, name: str) -> None:
        if not self._options.enable_lora:
            raise AdapterError(f"adapter {name!r} cannot be used: the engine was started without enable_lora")

    def _find_tensors(self, request: LoRARequest, is_forced: bool) -> AdapterLease | None:
        """Returns a lease on the request's own tensors, or None if they have yet to be read or to take the name."""
        known = self._tensor_versions.get(tensors.copy_id(request))
        if known is None or tensors.replaces(request, self.registry.peek(request.lora_name), is_forced):
            return None
        return self.lease_from_memory(without_tensors(request), known, verify=False)

    async def _lease_tensors(self, request: LoRARequest, is_forced: bool) -> AdapterLease:
        """Returns a lease on the request's own tensors. `tensors.replaces` says whether they take the name."""
        name = request.lora_name
        self._check_enabled(name)
        async with self._name_lock(name):
            if tensors.copy_id(request) not in self._tensor_versions:
                request = await asyncio.to_thread(tensors.first_made, request, list(self._tensor_versions.values()))
            if lease := self._find_tensors(request, is_forced):
                return lease
            registration, adapter = await self._read(name, request)
            draft = await self._find_draft(request, registration)
            if tensors.replaces(request, current := await self.registry.get(name), is_forced):
                registration = await self._register(name, registration, draft)
                self._expiring.on_version(name, is_new_name=current is None)
            else:  # An earlier version stays in the cache until the name's next update, at the longest.
                registration = replace(registration, draft=draft.source if draft else None)
            self._tensor_versions[registration.digest] = registration
            if cached := self.cache.add(name, adapter):
                cached.registration = registration
            cached_names = {own for cached in self.cache.adapters.values() for own in cached.names}
            for expired in self._expiring.expire(cached_names):
                await self._remove(expired)
            return AdapterLease(without_tensors(request), registration, adapter.tokenizer_info)

    async def _take_id_if_unchanged(self, request: LoRARequest) -> object:
        """Gives the name a request's new id if the files are untouched, so that ids which merely vary cause no reads.

        It returns the files' stamp, or None if the request has no new id. Only the first new id has none to compare.
        """
        name = request.lora_name
        earlier = self.registry.peek(name)
        if earlier is None or _if_meant(earlier, request) or not _has_path(earlier, request):
            return None
        stamp = await asyncio.to_thread(source.stamp_at, earlier.path, self._resolved.config)
        if stamp is not None and stamp == earlier.stamp and not request.load_inplace:
            renumbered = replace(earlier, lora_int_id=request.lora_int_id)
            await self._register(name, renumbered, await self._find_draft(request, earlier))
        return stamp

    async def _read_new(
        self, request: LoRARequest, earlier: Registration | None, on_first_use: bool, stamp: object, root: str | None
    ) -> tuple[Registration, CachedAdapter]:
        """Reads the request's files, and makes them the version of its name. Omitted paths are the earlier ones."""
        name = request.lora_name
        if earlier and earlier.draft and not request.lora_path and request.draft_path is None:
            request = replace(request, draft_path=earlier.draft.given_path)
        path = earlier.path if earlier else source.locate(os.fspath(request.lora_path))
        registration, adapter = await self._read(name, path)
        registration = replace(registration, lora_int_id=request.lora_int_id, stamp=stamp)
        draft = await self._find_draft(request, registration, root)
        registered = await self._register(name, registration, draft, on_first_use)
        if registered.digest != registration.digest:  # Another engine was first, and it read other files.
            return await self._read(name, registered.path, registered)
        return registered, adapter

    async def _find_draft(
        self, request: LoRARequest, registration: Registration, root: str | None = None
    ) -> Draft | None:
        if registration.tensor_request is not None and request.draft_path is None:
            return None
        location = registration.pinned_path or registration.path
        return await self.drafts.find(request.lora_name, source.locate_draft(location, request.draft_path, root))

    async def _register(
        self, name: str, registration: Registration, draft: Draft | None, on_first_use: bool = False
    ) -> Registration:
        """Makes the name stand for this adapter and draft, and returns what it stands for. See `lease` on first use."""
        registration = replace(registration, draft=draft.source if draft else None)
        if registration.tensor_request is None:
            self._expiring.forget(name)
        if not on_first_use:
            await self.registry.add(name, registration)
        elif (first := await self.registry.add_first(name, registration)) is None:
            raise AdapterNotFoundError(f"adapter {name!r} has been unloaded")
        elif first.digest != registration.digest:
            registration = first
        self.cache.remove_name(name, except_digest=registration.digest)
        self.drafts.follow(name)
        return registration

    async def _cache(self, name: str, adapter: CachedAdapter) -> None:
        self.cache.add(name, adapter)
        await self._remove_name_if_stale(name)

    async def pin(self, lease: AdapterLease) -> AdapterRef:
        """Returns the leased weights, and keeps them in the host cache until `unpin`. It may wait for room there."""
        cached = await self.cache.pin(lease.registration.digest) or await self._pin_uncached(lease)
        if cached.tokenizer_info is not lease.tokenizer_info:
            self.unpin(cached.ref)
            name = lease.lora_request.lora_name
            raise AdapterError(f"adapter {name!r} was replaced by one with other tokens while the request waited")
        return cached.ref

    def unpin(self, ref: AdapterRef) -> None:
        self.cache.unpin(ref.digest)

    async def unload(self, name: str, hide: bool = False) -> None:
        """Removes the name from the registry, which describes `hide`. Requests that hold a lease still run."""
        if await self.registry.get(name) is None and name not in self._expiring.expired:
            raise AdapterError(f"adapter {name!r} is not loaded")
        self._expiring.forget(name)
        await self._remove(name, hide)

    async def _remove(self, name: str, hide: bool = False) -> None:
        await self.registry.remove(name, hide)
        self.cache.remove_name(name)
        self.drafts.follow(name)

    async def paths(self) -> dict[str, str]:
        """Returns the path of each registered adapter, by name."""
        return {name: registration.path for name, registration in (await self.registry.all()).items()}

    def _name_lock(self, name: str) -> asyncio.Lock:
        """Returns the lock that is held during a read, so that requests which arrive together cause only one."""
        return self._name_locks.setdefault(name, asyncio.Lock())

    async def _registered(self, request: LoRARequest) -> Registration | None:
        return _if_meant(await self.registry.get(request.lora_name), request)

    def lease_from_memory(self, request: LoRARequest, registration: Registration, verify: bool) -> AdapterLease | None:
        """Returns a lease on this version, or None if that needs a read."""
        if (cached := self.cache.adapters.get(registration.digest)) is not None:
            return AdapterLease(request, registration, cached.tokenizer_info)
        if verify or registration.tokenizer_key is None:
            return None
        tokenizer_info = self.tokenizers.get(registration.tokenizer_key)
        return AdapterLease(request, registration, tokenizer_info) if tokenizer_info else None

    async def _remove_name_if_stale(self, name: str) -> None:
        """Takes the name from weights that were just cached, if it was unloaded or replaced before that."""
        latest = await self.registry.get(name)
        self.cache.remove_name(name, except_digest=latest.digest if latest else None)

    async def _pin_uncached(self, lease: AdapterLease) -> CachedAdapter:
        name = lease.lora_request.lora_name
        async with self._name_lock(name):
            # After load_inplace the leased files may be gone, so the request gets those that replaced them.
            latest = await self.registry.get(name)
            path = lease.registration.path
            registration = latest if path and latest and latest.path == path else lease.registration
            if cached := await self.cache.pin(registration.digest):
                return cached
            async with self._waiting_for_room:
                _, adapter = await self._read(name, registration.origin, registration)
                cached = await self.cache.add_and_pin(name, adapter)
            try:
                await self._remove_name_if_stale(name)
            except BaseException:  # An abort cancels this task, and then nobody else knows of the pin.
                self.unpin(cached.ref)
                raise
            return cached

    async def _read(
        self, name: str, origin: str | LoRARequest, expected: Registration | None = None
    ) -> tuple[Registration, CachedAdapter]:
        """Reads a path or a request's tensors in a thread. It refuses files that differ from those of `expected`."""
        try:
            async with self._reading:
                if isinstance(origin, str):
                    read = partial(self._read_files, origin, expected)
                else:
                    read = partial(tensors.read_tensors, origin, self._resolved, self._engine)
                key, registration, adapter = await asyncio.to_thread(read)
        except Exception as error:
            is_path = isinstance(origin, str)
            failure = _explain(error, name, str(origin) if is_path else "its tensors", expected if is_path else None)
            if isinstance(failure, StorageError):  # The caller may be a client, who cannot mend it.
                logger.error("%s", failure)
            raise failure from (error.__cause__ if isinstance(error, OutriderError) else error)
        adapter.tokenizer_info = self.tokenizers.setdefault(key, adapter.tokenizer_info)
        return registration, adapter

    def _read_files(self, path: str, expected: Registration | None) -> tuple[TokenizerKey, Registration, CachedAdapter]:
        read_at = time.monotonic()
        config = self._resolved.config
        with (
            source.adapter_folder((expected and expected.pinned_path) or path, config) as folder,
            checked_files(folder, expected) as checksums,
        ):
            weights = read_adapter(folder, config.target, self._engine)
            tokenizer_digest = files_digest(folder)
            digest = source.full_digest(weights.digest, tokenizer_digest)
            if expected is not None and digest != expected.digest:
                raise AdapterError("they give other weights or tokens")
            key = (tokenizer_digest, weights.vocab_size)
            vocab_size = weights.vocab_size or config.target.spec.vocab_size
            tokenizer_info = self.tokenizers.get(key) or read_tokenizer_info(folder, vocab_size, self._resolved)
            pinned_path = source.pinned(path, folder)
        ref = share_adapter(self._engine, weights, digest)
        registration = Registration(path, digest, pinned_path, checksums, tokenizer_key=key, read_at=read_at)
        return key, registration, CachedAdapter(ref, tokenizer_info)


def _not_loaded(request: LoRARequest, current: Registration | None, has_expired: bool) -> AdapterError:
    name = request.lora_name
    if has_expired:
        return AdapterError(
            f"adapter {name!r} has been unloaded to make room for newer names. Pass the LoRARequest that has its "
            "tensors, or keep a name loaded with add_lora"
        )
    if current is None:
        return AdapterError(f"adapter {name!r} is not loaded, and the request gives no lora_path or tensors")
    return AdapterError(
        f"adapter {name!r} holds the tensors of lora_int_id={current.lora_int_id}, not of {request.lora_int_id}. "
        "To run another version, pass the LoRARequest that has its tensors"
    )


def _explain(error: Exception, name: str, path: str, expected: Registration | None) -> OutriderError:
    """Returns the error for a read that failed. If the name already had a version, it is never the request's fault."""
    if isinstance(error, OSError):
        error = explain(f"read {path}", error, AdapterError)
    if isinstance(error, StorageError):
        return AdapterStorageError(f"adapter {name!r}: {error}")
    if isinstance(error, EngineError):
        return error
    cause = str(error) if isinstance(error, OutriderError) else f"it could not be read: {first_line(error)}"
    if expected is not None:
        return AdapterStorageError(
            f"adapter {name!r}: the files at {path} have changed since it was loaded ({cause}). "
            "Restore them, or load it again with load_inplace"
        )
    return (type(error) if isinstance(error, AdapterError) else AdapterError)(f"adapter {name!r}: {cause}")
