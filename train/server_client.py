"""Calls the routes of a running server by which a training run swaps its draft in."""

import http.client
import json
import os
import urllib.error
import urllib.request
import uuid
from typing import Any, NamedTuple

from ..api import storage
from ..core.errors import ConfigError, EngineError, first_line

_LOAD_ROUTE = "/v1/load_lora_adapter"
_TIMEOUT_S = 30
_LOAD_TIMEOUT_S = 600  # The server reads the adapter before it answers.


def _canonical(location: str) -> str:
    return location.rstrip("/") if storage.is_url(location) else os.path.realpath(location)


def _error_in(reply: Any) -> dict[str, Any]:
    """Returns the error object of a reply. It is empty if something other than the server, such as a proxy, replied."""
    error = reply.get("error") if isinstance(reply, dict) else None
    return error if isinstance(error, dict) else {}


class ServedAdapter(NamedTuple):
    """An adapter's paths, as the server spells them."""

    path: str
    draft_path: str | None  # It is None if the server runs no draft of the adapter's own.

    @property
    def has_draft_elsewhere(self) -> bool:
        """True if it was given a `draft_path`, which takes precedence over its `draft/` folder."""
        return self.draft_path is not None and _canonical(self.draft_path) != _canonical(f"{self.path}/draft")


class ServerClient:
    """A client for one server. It takes the API key from the variables that the server reads."""

    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"server_url must begin with http:// or https://, not {url!r}")
        self._url = url.rstrip("/").removesuffix("/v1")

    def _call(self, route: str, body: dict[str, Any] | None = None, timeout_s: float = _TIMEOUT_S) -> tuple[int, Any]:
        """Posts the body, or else sends a GET. It returns the status and the reply, which is None unless it is JSON."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self._url + route, data, {"Content-Type": "application/json"})
            if key := os.environ.get("OUTRIDER_API_KEY") or os.environ.get("VLLM_API_KEY"):
                request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
            try:
                response = urllib.request.urlopen(request, timeout=timeout_s)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                content = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise EngineError(f"cannot reach the server at {self._url}: {cause}") from None
        if response.status == 401:
            raise ConfigError(f"the server at {self._url} needs its API key in OUTRIDER_API_KEY")
        try:
            return response.status, json.loads(content)
        except ValueError:
            return response.status, None

    def _adapters(self) -> dict[str, ServedAdapter]:
        """Returns the loaded adapters, by name."""
        status, reply = self._call("/v1/models")
        try:
            cards = [card for card in reply["data"] if card["parent"] is not None]
            return {card["id"]: ServedAdapter(card["root"], card.get("draft_path")) for card in cards}
        except (KeyError, TypeError):
            error_type = EngineError if status >= 500 else ConfigError
            raise error_type(f"{self._url}/v1/models gave no list of Outrider's models (status {status})") from None

    def served_from(self, location: str) -> dict[str, ServedAdapter]:
        """Returns the adapters that are served from a location, by name."""
        adapters = self._adapters().items()
        return {name: adapter for name, adapter in adapters if _canonical(adapter.path) == _canonical(location)}

    def check_can_load(self, location: str) -> None:
        """Raises an error unless the server has the load route, and lets it read from the location."""
        path = next((adapter.path for adapter in self.served_from(location).values()), location)
        # There is no adapter at this path, so the call changes nothing, and its refusal tells how far it got.
        missing = f"probe-{uuid.uuid4().hex}"
        status, reply = self._call(_LOAD_ROUTE, {"lora_name": missing, "lora_path": f"{path}/{missing}"})
        error = _error_in(reply)
        if status >= 500:
            raise EngineError(f"the server at {self._url} cannot load adapters now: {error.get('message', status)}")
        if error.get("param") != "lora_path":
            raise ConfigError(
                f"the server at {self._url} has no {_LOAD_ROUTE}; start it with --allow-runtime-lora-updating"
            )
        if "outside lora_root" in str(error.get("message")):
            raise ConfigError(f"the server at {self._url} cannot load {location}, which is outside its lora_root")

    def load_in_place(self, name: str, path: str) -> None:
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        status, reply = self._call(_LOAD_ROUTE, body, _LOAD_TIMEOUT_S)
        if status != 200:
            cause = _error_in(reply).get("message", f"status {status}")
            raise EngineError(f"the server at {self._url} did not load {name!r} again: {cause}")
