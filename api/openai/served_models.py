"""The names that a request's `model` may hold: the base model's, and the adapters'."""

import asyncio
import json
import os
import posixpath
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ...core.errors import AdapterError, AdapterNotFoundError, ConfigError
from ...core.lora_request import LoRARequest
from ...core.service_options import ServiceOptions
from .. import storage
from ..adapters.source import ADAPTER_FILES, locate
from ..engine.frontend import Frontend
from .errors import ApiError

_UNLOADED = "null"  # stands in for an adapter that was loaded at start


@dataclass(frozen=True, slots=True)
class Listing:
    path: str
    digest: str
    on_first_use: bool = False  # nobody asked for these very weights, so new files may replace them


def under_root(root: str, path: str) -> str:
    """Where `path` leads from `root`. Neither `..` nor a link may lead out of it."""
    root = storage.absolute(root)
    if "\0" not in path and storage.is_url(root):
        location = storage.absolute(path if storage.is_url(path) else f"{root}/{path}")
        key = location.partition("://")[2]
        if location.startswith(f"{root}/") and posixpath.normpath(key) == key:
            return location
    elif "\0" not in path and not storage.is_url(path):
        folder, inside = Path(root, path), os.path.realpath(root)
        if Path(os.path.realpath(folder)).is_relative_to(inside):
            for name in ADAPTER_FILES:
                if not Path(os.path.realpath(folder / name)).is_relative_to(inside):
                    raise AdapterError(f"the {name} of {path!r} is a link to outside lora_root", "lora_path")
            return os.path.realpath(folder)
    raise AdapterError(f"{path!r} is outside lora_root", "lora_path")


class ServedModels:
    """`changes` holds what was loaded or unloaded after start. Engines that share it serve the same list."""

    def __init__(self, frontend: Frontend, options: ServiceOptions, changes: MutableMapping[str, str]) -> None:
        self._frontend, self._options, self._changes = frontend, options, changes
        self._initial: dict[str, Listing] = {}

    async def load_initial(self) -> None:
        if (root := self._options.lora_root) is not None:
            store, path = storage.open_store(root)
            if not storage.is_url(root) and not store.isdir(path):
                raise ConfigError(f"lora_root={root!r} is not a folder")
        for module in self._options.lora_modules:
            self._initial[module.name] = await self._read(module.name, locate(module.path))

    def _find(self, name: str) -> Listing | None:
        if (entry := self._changes.get(name)) is None:
            return self._initial.get(name)
        return None if entry == _UNLOADED else Listing(**json.loads(entry))

    def adapters(self) -> dict[str, Listing]:
        return {name: listing for name in sorted({*self._initial, *self._changes}) if (listing := self._find(name))}

    async def _read(self, name: str, path: str, digest: str | None = None) -> Listing:
        request = LoRARequest(name, 1, path, load_inplace=True)
        return Listing(path, await self._frontend.ask(self._frontend.adapters.load(request, digest)))

    async def _load_from_root(self, name: str, path: str, on_first_use: bool = False) -> Listing:
        assert self._options.lora_root is not None
        listing = await self._read(name, await asyncio.to_thread(under_root, self._options.lora_root, path))
        self._changes[name] = json.dumps(asdict(listing) | {"on_first_use": on_first_use})
        return listing

    async def resolve(self, model: str | None) -> LoRARequest | None:
        """None for the base model. An adapter is ready for use when this returns."""
        if not model or model in self._options.base_names:
            return None
        try:
            listing = await self._ready(model)
        except AdapterError as error:
            error.param = "model"
            raise
        if listing is None:
            raise ApiError(404, f"the model {model!r} does not exist", "model")
        return LoRARequest(model, 1, listing.path)

    async def _ready(self, name: str) -> Listing | None:
        if (listing := self._find(name)) is not None:
            try:
                return await self._read(name, listing.path, listing.digest)
            except AdapterError:
                if not listing.on_first_use:
                    raise
                self._changes.pop(name, None)
        if self._options.lora_root is None or not name.isprintable() or "/" in name or name.startswith("."):
            return None
        try:
            return await self._load_from_root(name, name, on_first_use=True)
        except AdapterNotFoundError:
            return None

    async def load(self, name: str, path: str, in_place: bool) -> None:
        for field, value in (("lora_name", name), ("lora_path", path)):
            if not value or not value.isprintable():
                raise ApiError(400, f"{field} must be printable text, and not empty", field, "InvalidUserInput")
        if name in self._options.base_names or (self._find(name) and not in_place):
            hint = "" if name in self._options.base_names else "; load_inplace=true replaces that adapter"
            raise ApiError(400, f"the name {name!r} is in use{hint}", "lora_name", "InvalidUserInput")
        try:
            await self._load_from_root(name, path)
        except AdapterError as error:
            error.param = "lora_path"
            raise

    async def unload(self, name: str) -> None:
        if not name:
            raise ApiError(400, "lora_name must not be empty", "lora_name", "InvalidUserInput")
        if self._find(name) is None:
            raise ApiError(404, f"the adapter {name!r} is not loaded", "lora_name")
        if name in self._initial:
            self._changes[name] = _UNLOADED
        else:
            self._changes.pop(name, None)

        async def forget() -> None:
            if name in self._frontend.adapters.names():  # another engine may have done the loading
                self._frontend.adapters.unload(name)

        await self._frontend.ask(forget())
