"""Keeps the newest responses where all replicas see them, within a limit on their number and one on their bytes."""

import json
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from ..openai.errors import ApiError
from ..timed_calls import TimedCalls
from .errors import failure, quoted
from .items import Json

FORMAT_VERSION = 1
SERVER_STOPPED = ApiError(503, "the replica that had this response stopped; send the request again")

_LOST_AFTER_S = 30.0  # A replica that has not reported for this long has lost its background responses.
_HEAD_START_NS = 3600 * 10**9  # A running response counts as this much newer, so that ended ones are evicted first.


@dataclass(frozen=True, slots=True)
class StoredResponse:
    response: Json
    items: list[Json]  # This is the whole input, with that of earlier responses, so that those may be evicted.
    replica: str

    @property
    def id(self) -> str:
        return str(self.response["id"])

    @property
    def is_running(self) -> bool:
        return bool(self.response["status"] == "in_progress")

    def ended(self, status: str, error: ApiError | None = None) -> Self:
        return replace(self, response=self.response | {"status": status, "error": error and failure(error)})

    def encode(self) -> str:
        fields = {"response": self.response, "items": self.items, "replica": self.replica}
        return json.dumps({"version": FORMAT_VERSION, **fields})


def _remove(mapping: MutableMapping[str, str], name: str) -> None:
    with suppress(KeyError):  # `pop` would first fetch the value from Ray's head.
        del mapping[name]


def _indexed_id(entry: str) -> str:
    return entry.split(" ", 2)[2]


class ResponseStore:
    """One replica's access to the stored responses. `shared_state` returns the replicas' mapping for a topic.

    Each method raises StorageError if Ray's head does not answer.
    """

    def __init__(
        self, shared_state: Callable[[str], MutableMapping[str, str]], replica: str, max_count: int, max_bytes: int
    ) -> None:
        self.replica = replica
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._running = shared_state("responses/running")
        # An entry here is written once, so of a cancellation and a completion that cross, the first one stands.
        self._ended = shared_state("responses/ended")
        # Its names are "TIME BYTES ID" and its values are empty, so one listing finds what to evict.
        self._index = shared_state("responses/index")
        self._reported_at = shared_state("responses/replicas")
        self._calls = TimedCalls("the stored responses")

    def _evict(self, entry: str) -> None:
        _remove(self._running, _indexed_id(entry))
        _remove(self._ended, _indexed_id(entry))
        _remove(self._index, entry)

    def _add_to_index(self, stored: StoredResponse, size: int) -> bool:
        """Lists the response, evicts the oldest ones that exceed a limit, and returns whether it is still there."""
        new_entry = f"{time.time_ns() + stored.is_running * _HEAD_START_NS:020} {size} {stored.id}"
        self._index[new_entry] = ""
        is_kept = True
        count = 0
        num_bytes = 0
        for entry in sorted(self._index, reverse=True):
            _, entry_size, response_id = entry.split(" ", 2)
            if response_id == stored.id and entry != new_entry:
                _remove(self._index, entry)
                continue
            count += 1
            num_bytes += int(entry_size)
            if count > self._max_count or num_bytes > self._max_bytes:
                self._evict(entry)
                is_kept = is_kept and entry != new_entry
        return is_kept

    def _put(self, stored: StoredResponse) -> bool:
        if len(text := stored.encode()) > self._max_bytes:  # The text is ASCII.
            return False
        if stored.is_running:
            self._reported_at[self.replica] = str(time.time())
            self._running[stored.id] = text
        elif stored.response["background"] and stored.id not in self._running:
            return False  # It has been cancelled, deleted or evicted.
        elif self._ended.setdefault(stored.id, text) != text:
            return False
        elif stored.response["background"]:
            _remove(self._running, stored.id)
        return self._add_to_index(stored, len(text))

    async def put(self, stored: StoredResponse) -> bool:
        """Stores a response, and returns True. It returns False if there is no room for it, or it has ended before."""
        return await self._calls.required(self._put, stored)

    def _read(self, response_id: str) -> Json | None:
        # A response is written to `_ended` before it leaves `_running`, so this order cannot miss it.
        running = self._running.get(response_id)
        text = self._ended.get(response_id) or running
        return None if text is None else dict(json.loads(text))

    async def find(self, response_id: str) -> StoredResponse | None:
        if (record := await self._calls.required(self._read, response_id)) is None:
            return None
        if record["version"] != FORMAT_VERSION:
            versions = f"has the format version {record['version']}, and this release reads {FORMAT_VERSION}"
            raise ApiError(409, f"the stored response {quoted(response_id)} {versions}")
        stored = StoredResponse(record["response"], record["items"], record["replica"])
        if stored.is_running:
            reported_at = await self._calls.required(self._reported_at.get, stored.replica)
            if time.time() - float(reported_at or 0) > _LOST_AFTER_S:
                return stored.ended("failed", SERVER_STOPPED)
        return stored

    async def get(self, response_id: str, field: str = "response_id") -> StoredResponse:
        if (stored := await self.find(response_id)) is None:
            causes = "it was never stored, or has been deleted or evicted"
            raise ApiError(404, f"the response {quoted(response_id)} was not found: {causes}", field)
        return stored

    async def delete(self, response_id: str) -> None:
        def delete() -> None:
            for entry in list(self._index):
                if _indexed_id(entry) == response_id:
                    self._evict(entry)

        await self._calls.required(delete)

    async def report(self) -> set[str]:
        """Notes that this replica is alive, and returns the ids of the background responses that are still wanted."""

        def report() -> set[str]:
            self._reported_at[self.replica] = str(time.time())
            return set(self._running)

        return await self._calls.optional(report)
