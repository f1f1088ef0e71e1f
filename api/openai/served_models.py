"""Resolves a request's `model`, which names the base model or an adapter."""

import asyncio
import logging
import os
import posixpath
import unicodedata
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.errors import AdapterError, AdapterNotFoundError, ConfigError, OutriderError, StorageError
from ...core.files import find_files
from ...core.lora_request import LoRARequest
from ...core.service_options import ServiceOptions
from ...core.storage_faults import is_folder
from .. import storage
from ..adapters.lease import AdapterLease
from ..adapters.registry import Registration, SharedRegistry
from ..adapters.source import ADAPTER_FILES, has_config, locate, locate_draft, may_exist
from ..engine.frontend import Frontend
from ..inputs.prompts import RequestBuilder
from .errors import ApiError

logger = logging.getLogger(__name__)

_FOLLOW_EVERY_S = 1.0


def under_root(root: str, path: str, field: str = "lora_path") -> str:
    """Resolves `path` against `root`. It raises AdapterError if `..` or a link would lead out of the root.

    The links in a draft are checked whenever it is read, because a bad one must not keep its adapter from being served.
    """
    root = storage.absolute(root)
    if "\0" not in path and storage.is_url(root):
        location = storage.absolute(path if storage.is_url(path) else f"{root}/{path}")
        key = location.partition("://")[2]
        if location.startswith(f"{root}/") and posixpath.normpath(key) == key:
            return location
    elif "\0" not in path and not storage.is_url(path):
        folder = Path(root, path)
        inside = os.path.realpath(root)
        if Path(os.path.realpath(folder)).is_relative_to(inside):
            for name in (*ADAPTER_FILES, *find_files(folder, ADAPTER_FILES)):
                if not Path(os.path.realpath(folder / name)).is_relative_to(inside):
                    raise AdapterError(f"the {name} of {path!r} is a link to outside lora_root", field)
            return os.path.realpath(folder)
    raise AdapterError(f"{path!r} is outside lora_root", field)


def _check_root(root: str, error_type: type[OutriderError]) -> None:
    """Raises `error_type` if a local root is missing, as it is when its disk is not mounted."""
    _, path = storage.open_store(root)
    if not storage.is_url(root) and not is_folder(Path(path), error_type):
        raise error_type(f"lora_root={root!r} is not a folder")


@contextmanager
def _logged_if(is_tolerated: bool, subject: str) -> Iterator[None]:
    """Logs an error in reading adapters instead of raising it, if it `is_tolerated`."""
    try:
        yield
    except OutriderError as error:
        if not is_tolerated:
            raise
        logger.error("%s not served until the files can be read again: %s", subject, error)


def _is_text(name: str) -> bool:
    """False for a name with a control character or a lone surrogate. Joiners and spaces of any script are text."""
    return not any(unicodedata.category(character) in ("Cc", "Cs") for character in name)


def _is_folder_name(name: str) -> bool:
    """True if a `model` may name a folder under lora_root. Each folder has one such name, and hidden ones have none."""
    return _is_text(name) and all(part and not part.startswith(".") for part in name.split("/"))


class ServedModels:
    """Applies the server's rules on names and paths to the frontend's adapter registry.

    `changes` receives what is loaded or unloaded after `load_initial`. Engines that share it serve the same adapters.
    """

    def __init__(self, frontend: Frontend, options: ServiceOptions, changes: MutableMapping[str, str]) -> None:
        self._frontend = frontend
        self._store = frontend.adapters
        self._options = options
        self._changes = changes
        self._own_paths = {module.name: locate(module.path) for module in options.lora_modules}
        self._own_draft_paths = {
            module.name: locate_draft(self._own_paths[module.name], module.draft_path).path
            for module in options.lora_modules
        }
        self._registry = SharedRegistry(changes, changes, self._own_paths, self._own_draft_paths)

    async def load_initial(self, first_versions: MutableMapping[str, str] | None = None, joins: bool = False) -> None:
        """Checks lora_root, and loads the adapters of `lora_modules`. It is called once, before the first request.

        `first_versions` keeps the versions of all these adapters, and defaults to `changes`. An engine that `joins`
        a running server only logs what it cannot read, and serves the rest. Drafts are read as far as they fit.
        """
        if first_versions is not None:
            self._registry = SharedRegistry(self._changes, first_versions, self._own_paths, self._own_draft_paths)
        self._store.registry = self._registry
        if (root := self._options.lora_root) is not None:
            with _logged_if(joins, "The adapters under lora_root are"):
                await asyncio.to_thread(_check_root, root, ConfigError)
        for module in self._options.lora_modules:
            if not await self._registry.has_change(module.name):
                request = LoRARequest(module.name, 1)
                if await self._registry.get(module.name) is None:
                    request = LoRARequest(module.name, 1, module.path, draft_path=module.draft_path)
                with _logged_if(joins, f"The adapter {module.name!r} is"):
                    await self._frontend.ask(self._store.add(request, verify=True, on_first_use=True))

    def adapters(self) -> dict[str, Registration]:
        """Returns the loaded adapters, sorted by name. It blocks if the mapping does, so the server uses `listed`."""
        return dict(sorted(self._registry.read_all().items()))

    async def listed(self) -> dict[str, Registration]:
        """Returns the loaded adapters, sorted by name."""
        return dict(sorted((await self._registry.all()).items()))

    def last_seen(self, name: str) -> Registration | None:
        """Returns what the name stood for when this replica last looked, without waiting."""
        return self._registry.last_seen(name)

    async def has_files(self, name: str) -> bool:
        """True if storage says that an adapter of this name lies under lora_root, whether or not it can be loaded."""
        if self._options.lora_root is not None and _is_folder_name(name):
            with suppress(AdapterError, StorageError):
                return await asyncio.to_thread(has_config, await self._under_root(name))
        return False

    async def follow_changes(self) -> None:
        """Keeps up with the other replicas' loads and unloads, until it is cancelled."""
        while self._options.enable_lora:
            await self._registry.follow_changes()
            await asyncio.sleep(_FOLLOW_EVERY_S)

    async def builder_for(self, model: str | None) -> RequestBuilder:
        """Returns the request builder for a body's `model`. An adapter under lora_root is loaded on first use."""
        if not model or model in self._options.base_names:
            return self._frontend.builder
        try:
            lease = await self._lease_loaded(model) or await self._lease_on_first_use(model)
        except AdapterError as error:
            error.param = "model"
            raise
        if lease is None:
            raise ApiError(404, f"the model {model!r} does not exist", "model")
        return self._frontend.builder.for_adapter(lease)

    async def _lease_loaded(self, name: str) -> AdapterLease | None:
        if (registration := await self._registry.get(name)) is None:
            return None
        request = LoRARequest(name, 1)
        if lease := self._store.lease_from_memory(request, registration, verify=True):
            return lease
        try:
            return await self._frontend.ask(self._store.lease(request, verify=True))
        except AdapterError:
            if await self._registry.get(name) is None:  # It was unloaded before the request got its lease.
                return None
            raise

    async def _lease_on_first_use(self, name: str) -> AdapterLease | None:
        if self._options.lora_root is None or not _is_folder_name(name) or await self._registry.is_unloaded(name):
            return None
        try:
            request = LoRARequest(name, 1, await self._under_root(name))
            return await self._frontend.ask(self._store.lease(request, verify=True, on_first_use=True, root=self._root))
        except AdapterNotFoundError:
            await asyncio.to_thread(_check_root, self._options.lora_root, StorageError)
            return None

    async def load(self, name: str, path: str, in_place: bool, draft_path: str | None = None) -> None:
        """Serves /v1/load_lora_adapter. The paths are relative to lora_root."""
        for field, value in (("lora_name", name), ("lora_path", path), ("draft_path", draft_path)):
            if value is not None and not (value and _is_text(value)):
                raise ApiError(400, f"{field} must be printable text, and not empty", field, "InvalidUserInput")
        if name in self._options.base_names or (not in_place and await self._registry.get(name)):
            hint = "" if name in self._options.base_names else "; load_inplace=true replaces that adapter"
            raise ApiError(400, f"the name {name!r} is in use{hint}", "lora_name", "InvalidUserInput")
        try:
            location = await self._under_root(path)
            draft_location = None if draft_path is None else await self._under_root(draft_path, "draft_path")
            await self._frontend.ask(self._store.load(name, location, draft_location, self._root, in_place))
        except AdapterError as error:
            error.param = "draft_path" if error.param == "draft_path" else "lora_path"
            raise

    async def unload(self, name: str) -> None:
        """Serves /v1/unload_lora_adapter. A name that lies under lora_root then stays unloaded until `load`."""
        if not name:
            raise ApiError(400, "lora_name must not be empty", "lora_name", "InvalidUserInput")
        if await self._registry.get(name) is None:
            raise ApiError(404, f"the adapter {name!r} is not loaded", "lora_name")
        hide = await self._would_load_on_first_use(name)
        with suppress(AdapterError):  # Another request or replica may have unloaded it first.
            await self._frontend.ask(self._store.unload(name, hide))

    async def _would_load_on_first_use(self, name: str) -> bool:
        if self._options.lora_root is not None and _is_folder_name(name):
            with suppress(AdapterError):
                return await asyncio.to_thread(may_exist, await self._under_root(name))
        return False

    @property
    def _root(self) -> str:
        assert self._options.lora_root is not None
        return storage.absolute(self._options.lora_root)

    async def _under_root(self, path: str, field: str = "lora_path") -> str:
        return await asyncio.to_thread(under_root, self._root, path, field)
