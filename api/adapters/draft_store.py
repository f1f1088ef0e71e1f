"""Gives each request its adapter's own draft. Weights are read in the background, so no request waits for them."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from ...core.errors import AdapterError, AdapterStorageError, OutriderError, StorageError, first_line
from ...core.options import METHODS_WITHOUT_DRAFT
from ...core.requests import DraftRef, Request
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from .draft_cache import DraftCache
from .draft_files import UnfitDraftError, with_version
from .draft_reader import DraftReader
from .lease import AdapterLease
from .registry import DraftSource, Registration

logger = logging.getLogger(__name__)

_MIN_HOST_CACHE = 8
_HOST_CACHE_BYTES = 2**30
_MAX_READING = 2  # Each read holds a draft in memory that the cache does not count yet.
_REFRESH_EVERY_S = 0.5
_CHECK_TIMEOUT_S = 5.0  # A request waits no longer for the small files. They are then checked with the weights.
_NAMED_CHECK_TIMEOUT_S = 120.0  # An unfit `draft_path` is an error, even if the hub is slow or the processor is busy.
# A draft that was dropped is read again only in place of one that has been idle for this long. Otherwise more drafts
# than fit would keep displacing each other.
_DISPLACE_AFTER_S = 60.0
_FIRST_RETRY_S = 30.0  # The wait after a failed read doubles each time.
_LAST_RETRY_S = 600.0


@dataclass(slots=True, weakref_slot=True, eq=False)
class Draft:
    """What is known about one version of a draft. It is forgotten when no adapter has that version."""

    source: DraftSource
    digest: str | None = None  # It stays set when the weights are dropped from the cache.
    reading: asyncio.Task[None] | None = None
    failure: str | None = None  # This is why the last read failed.
    engine_failure: str | None = None  # This is why the draft actor does not run weights that were read.
    retry_after_s: float = 0.0
    retry_at: float = 0.0


@dataclass(slots=True, eq=False)
class _FineTune:
    """One version of an adapter under one name. All of its open requests use the same draft."""

    name: str
    adapter_digest: str
    draft: Draft | None = None  # It is meant to have this draft.
    serving: str | None = None  # Its requests have the draft with this digest, which during a swap is the old one.
    request_ids: set[int] = field(default_factory=set)


class DraftStore:
    """Keeps the requests' drafts in step with the registry. All methods run on the frontend's event loop."""

    def __init__(
        self,
        resolved: Resolved,
        engine: Engine,
        registered: Callable[[str], Registration | None],
        set_draft: Callable[[Iterable[int], DraftRef | None], None],
    ) -> None:
        """`registered` says without waiting what a name stands for. `set_draft` passes a change on to open requests."""
        self._config = resolved.config
        self._is_on = resolved.config.max_drafts > 0 and resolved.config.options.enable_lora
        self._reader = DraftReader(resolved, engine)
        self._registered = registered
        self._set_draft = set_draft
        self.cache = DraftCache(max(_MIN_HOST_CACHE, resolved.config.max_drafts), _HOST_CACHE_BYTES)
        self.num_failures = 0
        self._drafts: WeakValueDictionary[DraftSource, Draft] = WeakValueDictionary()
        self._fine_tunes: dict[str, dict[str, _FineTune]] = {}  # The keys are the name and the adapter's digest.
        self._active: dict[_FineTune, None] = {}  # These have open requests. The one that had them first comes first.
        self._of_request: dict[int, _FineTune] = {}
        self._reads: set[asyncio.Task[None]] = set()
        self._reading = asyncio.Semaphore(_MAX_READING)
        self._has_said_is_off = False

    async def find(self, name: str, source: DraftSource) -> Draft | None:
        """Returns the draft for a new registration, or None if the adapter has none. It reads only the small files.

        It raises AdapterError if the user has named a draft that does not fit. Any other fault is logged and counted.
        The caller keeps the result until it has called `follow`.
        """
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_S if source.given_path is None else _NAMED_CHECK_TIMEOUT_S):
                if (found := await asyncio.to_thread(with_version, source)) is None:
                    return None
                source = found
                known = self._drafts.get(source)
                if self._is_on and (known is None or known.digest is None):
                    await asyncio.to_thread(self._reader.check, source)
        except TimeoutError:
            source = replace(source, version=source.version or uuid.uuid4().hex)
        except Exception as error:
            if self._is_on and source.given_path is not None and isinstance(error, UnfitDraftError):
                raise _refusal(name, source, error) from None
            self._fail(name, draft := self._draft_at(source), error)
            return draft
        return self._draft_at(source)

    async def read_now(self, name: str, source: DraftSource, in_place: bool) -> Draft | None:
        """Works like `find`, but reads the weights too, and raises for any fault. The load route uses it.

        The one exception is a damaged `draft/` without `in_place`, since a refusal would leave the adapter unserved.
        """
        if not self._is_on:
            return await self.find(name, source)
        # With a version of its own, each load makes every replica read the files, whatever it has seen of them before.
        version = uuid.uuid4().hex
        try:
            if await asyncio.to_thread(with_version, source) is None:
                return None
            async with self._reading:
                ref, num_bytes = await asyncio.to_thread(self._reader.read, source)
        except Exception as error:
            if in_place or source.given_path is not None or isinstance(error, UnfitDraftError):
                raise _refusal(name, source, error) from None
            self._fail(name, draft := self._draft_at(replace(source, version=version)), error)
        else:
            self._add(draft := self._draft_at(replace(source, version=version)), ref, num_bytes)
        return draft

    def follow(self, name: str) -> None:
        """Takes up what the name now stands for, and begins to read its draft if the cache has room."""
        if (latest := self._registered(name)) is not None and self._tracks(name, latest.draft):
            self._fine_tune(name, latest.digest)
        if self._is_on:
            self._refresh([name])

    async def wait_for(self, name: str) -> str | None:
        """Waits for any read of the name's draft. Returns its digest, or None if it has failed or has found no room."""
        self.follow(name)
        latest = self._registered(name)
        if latest is None or latest.draft is None or (draft := self._drafts.get(latest.draft)) is None:
            return None
        if draft.reading is not None:
            await asyncio.wait([draft.reading])
        return draft.digest if draft.digest in self.cache.drafts else None

    async def run(self) -> None:
        """Takes up other replicas' swaps, and starts the reads that were put off, until it is cancelled."""
        while self._is_on:
            await asyncio.sleep(_REFRESH_EVERY_S)
            self._refresh(list(self._fine_tunes))

    def open(self, request: Request, lease: AdapterLease) -> DraftRef | None:
        """Returns the draft that a request starts with. Until `close`, any later one comes through `set_draft`.

        The name's present draft takes precedence over the lease's, unless it now stands for other weights.
        """
        leased = lease.registration.draft
        if request.adapter is None or not self._tracks(request.adapter_name, leased):
            return None
        fine_tune = self._fine_tune(request.adapter_name, request.adapter.digest)
        was_idle = not fine_tune.request_ids
        if was_idle and not self._is_registered(fine_tune):
            fine_tune.draft = self._draft_at(leased) if leased else None
        has_changed = self._take_registered(fine_tune)
        self._active[fine_tune] = None
        if was_idle or has_changed:
            self._start_reads([fine_tune])
        ref = self._serve(fine_tune)
        fine_tune.request_ids.add(request.request_id)
        self._of_request[request.request_id] = fine_tune
        return ref

    def report(self, request_id: int, cause: str) -> None:
        """Logs, once for each draft, that the engine has given up a request's draft. The engine counts that itself."""
        fine_tune = self._of_request.get(request_id)
        if fine_tune is not None and fine_tune.draft is not None and fine_tune.draft.engine_failure != cause:
            fine_tune.draft.engine_failure = cause
            _warn(fine_tune.name, fine_tune.draft, cause)

    def close(self, request_id: int) -> None:
        if (fine_tune := self._of_request.pop(request_id, None)) is not None:
            fine_tune.request_ids.remove(request_id)
            self.cache.touch(fine_tune.serving)
            if not fine_tune.request_ids:
                del self._active[fine_tune]

    def _tracks(self, name: str, source: DraftSource | None) -> bool:
        """True if the engine runs own drafts. If not, the first adapter with one is logged, unless max_drafts is 0."""
        was_turned_off = self._config.options.speculation.max_drafts == 0
        if source is not None and not (self._is_on or was_turned_off or self._has_said_is_off):
            self._has_said_is_off = True
            method = self._config.options.speculation.method
            remove = f' and remove "method": "{method}"' if method in METHODS_WITHOUT_DRAFT else ""
            logger.warning(
                "The adapter %r has a draft of its own, which this engine does not run. To use it, set max_drafts to 1 "
                "or more%s",
                *(name, remove),
            )
        return self._is_on

    def _draft_at(self, source: DraftSource) -> Draft:
        return self._drafts.setdefault(source, Draft(source))

    def _fine_tune(self, name: str, adapter_digest: str) -> _FineTune:
        return self._fine_tunes.setdefault(name, {}).setdefault(adapter_digest, _FineTune(name, adapter_digest))

    def _is_registered(self, fine_tune: _FineTune) -> bool:
        latest = self._registered(fine_tune.name)
        return latest is not None and latest.digest == fine_tune.adapter_digest

    def _take_registered(self, fine_tune: _FineTune) -> bool:
        """Gives the fine-tune the draft that the registry has for it, and returns True if that is a change."""
        latest = self._registered(fine_tune.name)
        if latest is None or latest.digest != fine_tune.adapter_digest:
            return False
        if latest.draft == (fine_tune.draft.source if fine_tune.draft else None):
            return False
        fine_tune.draft = self._draft_at(latest.draft) if latest.draft else None
        return True

    def _refresh(self, names: Iterable[str]) -> None:
        """Brings these names up to date with the registry, and all requests up to date with the cache."""
        changed = []
        for name in names:
            versions = self._fine_tunes.get(name, {})
            for fine_tune in list(versions.values()):
                if self._take_registered(fine_tune):
                    changed.append(fine_tune)
                elif not fine_tune.request_ids and not self._is_registered(fine_tune):
                    del versions[fine_tune.adapter_digest]
                    fine_tune.draft = None
                self._serve(fine_tune)
            if not versions:
                self._fine_tunes.pop(name, None)
        for fine_tune in self._active:
            self._serve(fine_tune)
        if self.cache.drafts:
            serving = {each.serving for versions in self._fine_tunes.values() for each in versions.values()}
            self.cache.keep_only(self._digests()[0] | serving)
        self._start_reads([*self._active, *changed])

    def _serve(self, fine_tune: _FineTune) -> DraftRef | None:
        """Returns the best draft at hand for the fine-tune, and passes it to the open requests if it is new."""
        draft = fine_tune.draft
        ref = self.cache.get(draft.digest) if draft else None
        if ref is None and draft is not None and draft.failure is None:
            ref = self.cache.get(fine_tune.serving)
        if (digest := ref.digest if ref else None) != fine_tune.serving:
            fine_tune.serving = digest
            self._set_draft(fine_tune.request_ids, ref)
        return ref

    def _digests(self) -> tuple[set[str | None], set[str | None]]:
        """Returns the `current` and `in_use` of `DraftCache`."""
        current = {draft.digest for draft in self._drafts.values()}
        return current, {fine_tune.draft.digest for fine_tune in self._active if fine_tune.draft}

    def _start_reads(self, fine_tunes: Collection[_FineTune]) -> None:
        """Begins to read the drafts that are not cached, as far as the cache will have room for them."""
        now = time.monotonic()
        room: dict[float, int] = {}
        for fine_tune in fine_tunes:
            draft = fine_tune.draft
            if draft is None or draft.reading or draft.digest in self.cache.drafts or now < draft.retry_at:
                continue
            # A draft that no request needs yet displaces no other.
            idle_s = math.inf if fine_tune not in self._active else _DISPLACE_AFTER_S if draft.digest else 0
            if idle_s not in room:
                room[idle_s] = self.cache.room(*self._digests(), idle_s)
            if room[idle_s] > len(self._reads):
                draft.reading = asyncio.create_task(self._read(fine_tune.name, draft))
                self._reads.add(draft.reading)

    async def _read(self, name: str, draft: Draft) -> None:
        try:
            async with self._reading:
                self._add(draft, *await asyncio.to_thread(self._reader.read, draft.source))
        except Exception as error:
            self._fail(name, draft, error)
        finally:
            self._reads.discard(draft.reading)
            draft.reading = None
        self._refresh([name])

    def _add(self, draft: Draft, ref: DraftRef, num_bytes: int) -> None:
        draft.digest = ref.digest
        draft.failure = None
        draft.retry_after_s = 0.0
        self.cache.add(ref, num_bytes, *self._digests())
        for fine_tune in self._active:  # A replaced draft may have been dropped while it still served.
            self._serve(fine_tune)

    def _fail(self, name: str, draft: Draft, error: Exception) -> None:
        """Puts off the next read. A failure is logged and counted once, however often the reads after it fail."""
        if self._is_on and draft.failure is None:
            self.num_failures += 1
            _warn(name, draft, _cause(error))
        draft.failure = _cause(error)
        draft.retry_after_s = min(_LAST_RETRY_S, 2 * draft.retry_after_s or _FIRST_RETRY_S)
        draft.retry_at = time.monotonic() + draft.retry_after_s


def _warn(name: str, draft: Draft, cause: str) -> None:
    logger.warning("The adapter %r is served without its own draft at %r: %s", name, draft.source.path, cause)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, OutriderError) else f"it could not be read: {first_line(error)}"


def _refusal(name: str, source: DraftSource, error: Exception) -> AdapterError:
    error_type = AdapterStorageError if isinstance(error, StorageError) else AdapterError
    param = "lora_path" if source.given_path is None else "draft_path"
    return error_type(f"adapter {name!r}: the draft at {source.path} cannot be used: {_cause(error)}", param)
